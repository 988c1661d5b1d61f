/* What Python hands to the kernels. calls.py mirrors these declarations. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* Matrices are stored in strips of 16 columns. A KV page is 16 tokens, so its keys are a strip. */
#define STRIP 16
#define PAGE STRIP

typedef enum { LOOKUP, SELECT, NORM, LINEAR, ACTIVATE, STORE, ATTEND, MOVE, ROUTE, COMBINE } Op;
typedef enum { FLOAT32, BFLOAT16, INT8, INT16 } Type;
typedef enum { SILU, GELU_TANH, GELU } Activation;

/* One sequence's share of a step. Its slots from `trunk` on are the nodes of a tree. */
typedef struct {
    int32_t first_row, rows, cached, first_page, trunk, first_parent;
} Span;

/* As in ops/quantized.py. With no bits, a weight is of the call's type. */
typedef struct {
    int32_t bits, group, has_offsets, wide_scales;
} Format;

/* Activations are dense float32 rows. A field that an op does not use is zero. */
typedef struct {
    const float *x, *residual, *bias;
    float *out;
    const void *weight;
    const int32_t *indices;
    int32_t *choices;

    void *keys, *values;
    float *latents;
    const float *rotary, *query_norm, *key_norm, *slopes;
    const int32_t *slots, *pages, *parents;
    const Span *spans;

    int32_t op, type, rows, width, out_width, centered, activation;
    /* A row may be several parts side by side: heads, or what each of its experts takes or gives. */
    int32_t parts, part_step;
    int32_t matrices, outputs, inputs, int8_activations;
    Format format;
    int32_t sigmoid, groups, chosen_groups, group_top, normalized;
    int32_t heads, kv_heads, head_dim, page_count, window, latent, rotated;
    float eps, scale, softcap;
} Call;

typedef void Kernels(const Call *call);
Kernels run_avx512bf16, run_avx2, run_portable;
