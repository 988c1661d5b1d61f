/* The three AVX-512 intrinsics that the kernels use, in plain C after Intel's descriptions. With
 * these, the AVX-512 kernels' layouts and rounding are tested on processors that lack the set. */
#include <math.h>
#include <stdint.h>

#define target(extensions)

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
#define EMULATED static __attribute__((noinline))

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    for (int i = 0; i < 16; i++) c[i] = (double)a[i] * b[i] + c[i];
    return c;
}

EMULATED __m512 _mm512_max_ps(__m512 a, __m512 b) {
    for (int i = 0; i < 16; i++) b[i] = a[i] > b[i] ? a[i] : b[i];
    return b;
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
