/* Intel Haswell and AMD Zen, and later. bfloat16 is widened to float32 as it is read. */
#ifdef __x86_64__
#include "avx2.h"

#define KERNELS avx2_kernels
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define STREAMS_TILES
#define BYTE_PAIRS(codes, x) ({ \
    __m256i pairs; \
    __asm__ volatile("vpmaddubsw %2, %1, %0" : "=x"(pairs) : "x"(codes), "x"(x)); \
    pairs; \
})
#define ADD_DOTS(dots, codes, x) ({ \
    __m256i pairs; \
    __asm__ volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(dots), "=&x"(pairs) : "x"(codes), "x"(x)); \
})
#define SUM_PAIRS(dots) _mm256_madd_epi16((__m256i)(dots), _mm256_set1_epi16(1))
/* Twice the products of an FMA in the same time. Full bytes would overflow BYTE_PAIRS. */
#define ADD_SHORTS(sum, a, b) ({ \
    __m256i pairs; \
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(a), "x"(b)); \
})
#define STORE_SHORTS(to, ints) _mm_storeu_si128((__m128i *)(to), _mm_shuffle_epi8( \
    _mm_packs_epi32(_mm256_castsi256_si128((__m256i)(ints)), _mm256_extracti128_si256((__m256i)(ints), 1)), \
    _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15)))
#include "kernels.h"
#endif
