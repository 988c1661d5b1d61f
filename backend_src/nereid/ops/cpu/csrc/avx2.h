/* What the sets with 16 registers of 256 bits have in common. */
#include <immintrin.h>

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
