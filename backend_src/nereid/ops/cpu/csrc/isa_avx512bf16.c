/* AMD Zen 4 and later, Intel Cooper Lake, Sapphire Rapids and later. */
#ifdef __x86_64__
#include <immintrin.h>

#define RUN run_avx512bf16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni")))
#define LANES 16
#define TILE_ROWS 6
#define TILE_STRIPS(rows) 4
#define FMA _mm512_fmadd_ps
#define MAX _mm512_max_ps
#define DOT_PAIRS(sums, a, b) _mm512_dpbf16_ps(sums, (__m512bh)(a), (__m512bh)(b))
#define SHUFFLE_BYTES(bytes, order) _mm512_shuffle_epi8((__m512i)(bytes), (__m512i)(order))
#define FROM_FLOAT16(from) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(from)))
#define FROM_BYTES(from) _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(from)))
#define DOT_BYTES(sums, codes, x) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(codes), (__m512i)(x))
#include "kernels.h"
#endif
