/* Intel Alder Lake, Sierra Forest and later: dot products without AVX-512. */
#include "call.h"
#ifdef BUILDS_AVXVNNI
#include "avx2.h"

#define KERNELS avxvnni_kernels
#define TARGET __attribute__((target("avx2,fma,f16c,avxvnni")))
#define DOT_BYTES(sums, codes, x) _mm256_dpbusd_avx_epi32((__m256i)(sums), (__m256i)(codes), (__m256i)(x))
#define ADD_SHORTS(sum, a, b) ({ \
    sum = (Floats)_mm256_dpwssd_avx_epi32((__m256i)(sum), (__m256i)(a), (__m256i)(b)); \
    __asm__ volatile("" : "+x"(sum)); /* keeps the products in order, so that none is spilled */ \
})
#define STORE_SHORTS(to, ints) ({ \
    const __m256i ordered = _mm256_shuffle_epi32((__m256i)(ints), _MM_SHUFFLE(3, 1, 2, 0)); \
    _mm_storeu_si128((__m128i *)(to), _mm_packs_epi32(_mm256_castsi256_si128(ordered), _mm256_extracti128_si256(ordered, 1))); \
})
#include "kernels.h"
#endif
