/* Vector arithmetic in the compiler's own vector types. The including file gives LANES, TARGET
 * and FMA. Every function treats all lanes alike, so a value does not depend on where it sits. */
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "call.h"

#define KERNEL static TARGET
#define INLINE static inline __attribute__((always_inline)) TARGET
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return ceil_div(a, b) * b; }
INLINE size_t type_bytes(Type type) { return type == FLOAT32 ? 4 : type == INT8 ? 1 : 2; }

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Words splat_word(const char *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (Words){0};
}

INLINE Floats load(const void *from) {
    Floats value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(void *to, Floats value) { memcpy(to, &value, sizeof value); }

/* For the end of a row: `left` values remain, and lanes past them read as zero. */
INLINE Floats load_upto(const float *from, int left) {
    if (left >= LANES) return load(from);
    Floats value = {0};
    for (int lane = 0; lane < left; lane++) value[lane] = from[lane];
    return value;
}

INLINE void store_upto(float *to, Floats value, int left) {
    if (left >= LANES) store(to, value);
    else for (int lane = 0; lane < left; lane++) to[lane] = value[lane];
}

INLINE Floats choose(Ints condition, Floats yes, Floats no) {
    return (Floats)((condition & (Ints)yes) | (~condition & (Ints)no));
}

INLINE float sum_lanes(Floats value) {
    float sum = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) sum += value[lane];
    return sum;
}

/* Stores a whole vector as `type`, rounding bfloat16 to the nearest even. */
INLINE void store_as(Type type, void *row, int index, Floats value) {
    if (type == FLOAT32) {
        store((float *)row + index, value);
        return;
    }
    Words bits = (Words)value;
    Halves rounded = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves);
    memcpy((uint16_t *)row + index, &rounded, sizeof rounded);
}

/* Copies a row as `type`, with zeros up to a whole number of vectors. */
INLINE void convert_row(Type type, void *to, const float *from, int width) {
    for (int i = 0; i < width; i += LANES) store_as(type, to, i, load_upto(from + i, width - i));
}

/* e^x = 2^n * e^r, with r small enough for seven terms of the series. Below -60 it gives zero,
 * which keeps slow denormal numbers out of the products that follow. */
INLINE Floats exponential(Floats x) {
    const float to_integer = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    x = choose(x > 88.0f, splat(88.0f), x);
    Floats shifted = FMA(x, splat((float)M_LOG2E), splat(to_integer)), n = shifted - to_integer;
    Floats r = FMA(n, splat(-ln2_low), FMA(n, splat(-ln2_high), x));
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    Floats series = splat(1.0f / 720);
    UNROLL for (int i = 0; i < 6; i++) series = FMA(series, r, splat(terms[i]));
    Floats power = (Floats)(((Words)shifted + 127) << 23);
    return choose(x < -60.0f, splat(0), series * power);
}
