/* What the AVX-512 sets have in common. Of 32 registers, a full tile's sums take 24 and its weights 4. */
#include <immintrin.h>

#define AVX512 "avx512f,avx512bw,avx512dq,avx512vl"
#define LANES 16
#define TILE_ROWS 6
#define TILE_STRIPS(rows) 4
#define FMA _mm512_fmadd_ps
#define MAX _mm512_max_ps
#define SHUFFLE_BYTES(bytes, order) _mm512_shuffle_epi8((__m512i)(bytes), (__m512i)(order))
#define FROM_FLOAT16(from) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(from)))
#define FROM_BYTES(from) _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(from)))
#define STORE_SHORTS(to, ints) ({ \
    const Halves narrowed = __builtin_convertvector((Ints)_mm512_shuffle_epi32((__m512i)(ints), _MM_PERM_DBCA), Halves); \
    memcpy(to, &narrowed, sizeof narrowed); \
})

/* sum += products, in the sum's own register. With intrinsics, GCC moves integer sums about and spills them. */
#ifndef ADD_BY_ONE
#define ADD_BY_ONE(instruction, sum, a, b) __asm__ volatile(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define ADD_BY_TWO(multiply, add, sum, a, b) ({ \
    __m512i products; \
    __asm__ volatile(#multiply " %3, %2, %1; " #add " %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b)); \
})
#endif
