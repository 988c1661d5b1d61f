/* Intel Haswell and AMD Zen, and later. bfloat16 is widened to float32 as it is read. */
#ifdef __x86_64__
#include <immintrin.h>

#define RUN run_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define TILE_ROWS 6
#define TILE_STRIPS(rows) ((rows) <= 2 ? 4 - (rows) : 1)
#define FMA _mm256_fmadd_ps
/* Given the choice, GCC moves sums between registers, and with only 16 it then spills them. */
#define ACCUMULATE(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#define MAX _mm256_max_ps
#define SHUFFLE_BYTES(bytes, order) _mm256_shuffle_epi8((__m256i)(bytes), (__m256i)(order))
#define FROM_FLOAT16(from) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from)))
/* The codes' signs move to x. Then no sum of two products passes 2 * 128 * 127, and none saturates. */
#define CODE_BIAS 0
#define DOT_BYTES(sums, codes, x) ({ \
    const __m256i sizes = _mm256_abs_epi8((__m256i)(codes)); \
    const __m256i pairs = _mm256_maddubs_epi16(sizes, _mm256_sign_epi8((__m256i)(x), (__m256i)(codes))); \
    Ints total = sums; \
    __asm__ volatile("vpaddd %1, %0, %0" : "+x"(total) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))); \
    total; \
})
#include "kernels.h"
#endif
