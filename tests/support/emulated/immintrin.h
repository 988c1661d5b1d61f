/* The AVX-512 intrinsics that the kernels use, in plain C after Intel's descriptions. With
 * these, the AVX-512 kernels' layouts and rounding are tested on processors that lack the set. */
#include <math.h>
#include <stdint.h>

#define target(extensions)

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint8_t Unsigned8 __attribute__((vector_size(64)));
typedef int8_t Signed8 __attribute__((vector_size(64)));
#define _mm256_loadu_si256(from) (*(from))
typedef int8_t __m128i __attribute__((vector_size(16), aligned(1), may_alias));
#define _mm_loadu_si128(from) (*(from))
#define _mm512_cvtepi8_epi32(bytes) __builtin_convertvector(bytes, __m512i)
#define EMULATED static __attribute__((noinline))

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    for (int i = 0; i < 16; i++) c[i] = (double)a[i] * b[i] + c[i];
    return c;
}

EMULATED __m512 _mm512_max_ps(__m512 a, __m512 b) {
    for (int i = 0; i < 16; i++) b[i] = a[i] > b[i] ? a[i] : b[i];
    return b;
}

EMULATED __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
    Unsigned8 from = (Unsigned8)a, order = (Unsigned8)b;
    for (int i = 0; i < 64; i++) order[i] = order[i] & 128 ? 0 : from[(i & 48) + (order[i] & 15)];
    return (__m512i)order;
}

EMULATED __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
    for (int i = 0; i < 64; i++) sums[i / 4] += ((Unsigned8)a)[i] * ((Signed8)b)[i];
    return sums;
}

/* For finite numbers. */
EMULATED __m512 _mm512_cvtph_ps(__m256i halves) {
    __m512 floats;
    for (int i = 0; i < 16; i++) {
        int exponent = halves[i] >> 10 & 31, fraction = halves[i] & 1023;
        float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
        floats[i] = halves[i] >> 15 ? -size : size;
    }
    return floats;
}

static inline float widened(uint16_t half) {
    union { uint32_t bits; float value; } number = {(uint32_t)half << 16};
    return number.value;
}

/* The odd element is added first, and each addition is rounded. */
EMULATED __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
    for (int i = 0; i < 16; i++) {
        sums[i] += widened(a[2 * i + 1]) * widened(b[2 * i + 1]);
        sums[i] += widened(a[2 * i]) * widened(b[2 * i]);
    }
    return sums;
}
