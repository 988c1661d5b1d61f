/* What Python hands to the kernels. calls.py mirrors these declarations. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* Matrices are stored in strips of 16 columns. A KV page is 16 tokens, so its keys are a strip. */
#define STRIP 16
#define PAGE STRIP

typedef enum { LOOKUP, SELECT, NORM, LINEAR, ACTIVATE, STORE, ATTEND, MOVE } Op;
typedef enum { FLOAT32, BFLOAT16 } Type;
typedef enum { SILU, GELU_TANH, GELU } Activation;

/* One sequence's share of a step. Its slots from `trunk` on are the nodes of a tree. */
typedef struct {
    int32_t first_row, rows, cached, first_page, trunk, first_parent;
} Span;

/* Activations are dense float32 rows. A field that an op does not use is zero. */
typedef struct {
    const float *x, *residual, *bias;
    float *out;
    const void *weight;
    const int32_t *indices;

    void *keys, *values;
    const float *rotary, *query_norm, *key_norm;
    const int32_t *slots, *pages, *parents;
    const Span *spans;

    int32_t op, type, rows, width, out_width, centered, activation;
    int32_t heads, kv_heads, head_dim, page_count, window;
    float eps, scale;
} Call;

typedef void Kernels(const Call *call);
Kernels run_avx512bf16, run_avx2, run_portable;
