/* Intel Haswell and AMD Zen, and later. bfloat16 is widened to float32 as it is read. */
#ifdef __x86_64__
#include <immintrin.h>

#define RUN run_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TILE_ROWS 6
#define TILE_STRIPS(rows) ((rows) <= 2 ? 2 : 1)
#define FMA _mm256_fmadd_ps
#define MAX _mm256_max_ps
#include "kernels.h"
#endif
