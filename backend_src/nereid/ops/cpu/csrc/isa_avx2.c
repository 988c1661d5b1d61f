/* Intel Haswell and AMD Zen, and later. bfloat16 is widened to float32 as it is read. */
#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS avx2_kernels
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
#define FROM_BYTES(from) _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(from)))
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
