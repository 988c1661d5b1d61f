/* What Python hands to the kernels. calls.py mirrors the enums, and asks module.c for the fields. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Matrices are stored in strips of 16 columns. A KV page is 16 tokens, so its keys are a strip. */
#define STRIP 16
#define PAGE STRIP

/* A recurrent head's state is stored in blocks of this many columns, so a block fits in the nearest cache. */
#define STATE_BLOCK 32

typedef enum {
    LOOKUP, SELECT, NORM, LINEAR, ACTIVATE, STORE, ATTEND, MOVE, ROUTE, COMBINE, COLUMNS, SCALE, GATE, CONVOLVE, RECUR,
    LOW_RANK
} Op;
typedef enum { FLOAT32, BFLOAT16, INT8, INT16, FLOAT16 } Type;
typedef enum { NO_STEPS, INT8_STEPS, E4M3_STEPS } Steps;
typedef enum { SILU, GELU_TANH, GELU, RELU2, SIGMOID, IDENTITY, CLAMPED_SWIGLU } Activation;

/* One sequence's share of a step. Its slots from `trunk` on are the nodes of a tree. */
typedef struct {
    int32_t first_row, rows, cached, first_page, trunk, first_parent;
} Span;

/* Where a row's recurrent state comes from and goes to, as in ops/state_slots.py. */
enum { NO_SLOT = -1, ZERO_STATE = -2 };
typedef struct {
    int32_t read, write;
} StateSlots;

/* As in ops/quantized.py. With no bits, a weight is of the call's type. */
typedef struct {
    const int8_t *levels;
    int32_t bits, group, has_offsets, scale_type, is_float, steps, zero_points;
    int32_t value_bits; /* that a code's signed value takes: more than `bits` with levels */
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
    const float *rotary, *query_norm, *key_norm, *value_norm, *slopes, *sinks, *query_scales;
    const int32_t *slots, *pages, *parents, *ahead;
    const Span *spans;

    float *states;
    const StateSlots *state_slots;
    const float *gates, *rates, *skip, *expert_scales;

    const void *up; /* an adapter's second matrix; `weight` is its first */
    const int32_t *ranks;

    Format format;
    size_t layer_stride, head_stride, page_stride; /* of the KV cache, in bytes */
    size_t down_stride, up_stride; /* between adapters' slots, likewise */

    int32_t op, type, rows, width, out_width, centered, activation;
    /* A row may be several parts side by side: heads, or what each of its experts takes or gives. */
    int32_t parts, part_step;
    int32_t matrices, outputs, inputs, int8_activations;
    int32_t sigmoid, groups, chosen_groups, group_top, normalized;
    int32_t heads, kv_heads, head_dim, window, latent, rotated, shares_kv;
    int32_t first_column, gate_width, taps, value_dim;
    float eps, scale, softcap, alpha, limit;
} Call;

/* The kernels, as compiled for one instruction set. */
typedef struct {
    void (*run)(const Call *call);
    bool has_shorts; /* it wants bfloat16 weights as 16-bit integers */
} Kernels;

extern const Kernels amx_kernels, avx512bf16_kernels, avx512vnni_kernels, avx512_kernels, avxvnni_kernels, avx2_kernels,
    neon_kernels, portable_kernels;

/* An older compiler builds the sets that it knows. */
#if defined(__x86_64__) && defined(__linux__) && (__has_include(<amxtileintrin.h>) || __has_include(<amxintrin.h>))
#define BUILDS_AMX
#endif
#if defined(__x86_64__) && __has_include(<avxvnniintrin.h>)
#define BUILDS_AVXVNNI
#endif
#if defined(__aarch64__) && defined(__linux__) && (!defined(__clang__) || __clang_major__ >= 16)
#define BUILDS_NEON
#endif
