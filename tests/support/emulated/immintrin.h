/* The intrinsics beyond AVX2 that the kernels use, in plain C after Intel's descriptions. With these,
 * each x86 set's layouts and rounding are tested on processors that lack it. */
#pragma once
#include_next <immintrin.h>
#include <math.h>
#include <stdint.h>

#define target(extensions)
#define EMULATED static __attribute__((noinline, optimize("O3")))

typedef int16_t Signed16 __attribute__((vector_size(64)));
typedef uint32_t Unsigned32 __attribute__((vector_size(64)));
typedef union {
    __m512i whole;
    __m256i halves[2];
    __m512 floats;
    __m256 float_halves[2];
} Split;

/* Most AVX-512 instructions do to each half what AVX2's do to a register. */
#define BY_HALVES(name, half) \
    EMULATED __m512i name(__m512i first, __m512i second) { \
        Split a = {first}, b = {second}; \
        return (Split){.halves = {half(a.halves[0], b.halves[0]), half(a.halves[1], b.halves[1])}}.whole; \
    }
BY_HALVES(shuffle_epi8, _mm256_shuffle_epi8)
BY_HALVES(maddubs_epi16, _mm256_maddubs_epi16)
BY_HALVES(madd_epi16, _mm256_madd_epi16)

EMULATED __m512 fmadd_ps(__m512 first, __m512 second, __m512 third) {
    Split a = {.floats = first}, b = {.floats = second}, c = {.floats = third};
    for (int i = 0; i < 2; i++) c.float_halves[i] = _mm256_fmadd_ps(a.float_halves[i], b.float_halves[i], c.float_halves[i]);
    return c.floats;
}

EMULATED __m512 max_ps(__m512 a, __m512 b) {
    for (int i = 0; i < 16; i++) b[i] = a[i] > b[i] ? a[i] : b[i];
    return b;
}

EMULATED __m512i shuffle_epi32(__m512i words, int order) {
    Unsigned32 shuffled;
    for (int i = 0; i < 16; i++) shuffled[i] = ((Unsigned32)words)[(i & 12) + (order >> 2 * (i & 3) & 3)];
    return (__m512i)shuffled;
}

EMULATED __m512 cvtph_ps(__m256i halves) {
    const __m128i low = _mm256_castsi256_si128(halves), high = _mm256_extracti128_si256(halves, 1);
    return (Split){.float_halves = {_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)}}.floats;
}

/* Sums wrap, and nothing saturates. */
static inline __m256i dpwssd_half(__m256i sums, __m256i a, __m256i b) { return _mm256_add_epi32(sums, _mm256_madd_epi16(a, b)); }

/* The bytes of `a` are unsigned, and those of `b` signed. */
EMULATED __m256i dpbusd_half(__m256i sums, __m256i a, __m256i b) {
    sums = dpwssd_half(sums, _mm256_and_si256(a, _mm256_set1_epi16(255)), _mm256_srai_epi16(_mm256_slli_epi16(b, 8), 8));
    return dpwssd_half(sums, _mm256_srli_epi16(a, 8), _mm256_srai_epi16(b, 8));
}

EMULATED __m512i dpbusd_epi32(__m512i sums, __m512i first, __m512i second) {
    Split c = {sums}, a = {first}, b = {second};
    for (int i = 0; i < 2; i++) c.halves[i] = dpbusd_half(c.halves[i], a.halves[i], b.halves[i]);
    return c.whole;
}

#define EVEN_BFLOATS(pairs) (__m512)((Unsigned32)(pairs) << 16)
#define ODD_BFLOATS(pairs) (__m512)((Unsigned32)(pairs) & 0xffff0000)

/* The odd element is added first, and each addition is rounded. */
EMULATED __m512 dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
    return fmadd_ps(EVEN_BFLOATS(a), EVEN_BFLOATS(b), fmadd_ps(ODD_BFLOATS(a), ODD_BFLOATS(b), sums));
}

#undef _mm512_shuffle_epi32
#define _mm512_shuffle_epi32 shuffle_epi32
#define _mm512_shuffle_epi8 shuffle_epi8
#define _mm512_maddubs_epi16 maddubs_epi16
#define _mm512_madd_epi16 madd_epi16
#define _mm512_fmadd_ps fmadd_ps
#define _mm512_max_ps max_ps
#define _mm512_cvtph_ps cvtph_ps
#define _mm512_cvtepi8_epi32(bytes) __builtin_convertvector((int8_t __attribute__((vector_size(16))))(bytes), Ints)
#define _mm512_set1_epi16(value) (__m512i)((Signed16){0} + (value))
#define _mm512_dpbusd_epi32 dpbusd_epi32
#define _mm512_dpbf16_ps dpbf16_ps
#define _mm256_dpwssd_avx_epi32 dpwssd_half
#define _mm256_dpbusd_avx_epi32 dpbusd_half

/* In place of avx512.h's assembly. */
#define vpmaddubsw maddubs_epi16
#define vpmaddwd madd_epi16
#define vpaddw(a, b) ((Signed16)(a) + (Signed16)(b))
#define vpaddd(a, b) ((Unsigned32)(a) + (Unsigned32)(b))
#define vpdpwssd(sum, a, b) vpaddd(sum, vpmaddwd(a, b))
#define ADD_BY_ONE(instruction, sum, a, b) (sum = (__typeof__(sum))instruction(sum, (__m512i)(a), (__m512i)(b)))
#define ADD_BY_TWO(multiply, add, sum, a, b) (sum = (__typeof__(sum))add(sum, multiply((__m512i)(a), (__m512i)(b))))

#include "tiles.h"
