/* AMD Zen 4 and later, Intel Cooper Lake, Sapphire Rapids and later. */
#ifdef __x86_64__
#include <immintrin.h>

#define RUN run_avx512bf16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")))
#define LANES 16
#define TILE_ROWS 6
#define TILE_STRIPS(rows) 4
#define FMA _mm512_fmadd_ps
#define MAX _mm512_max_ps
#define DOT_PAIRS(sums, a, b) _mm512_dpbf16_ps(sums, (__m512bh)(a), (__m512bh)(b))
#include "kernels.h"
#endif
