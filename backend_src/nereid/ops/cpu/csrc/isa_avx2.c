/* Intel Haswell and AMD Zen, and later. bfloat16 is widened to float32 as it is read. */
#ifdef __x86_64__
#include <immintrin.h>

#define RUN run_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TILE_ROWS 6
#define TILE_STRIPS(rows) ((rows) <= 2 ? 2 : 1)
#define FMA _mm256_fmadd_ps
/* Given the choice, GCC moves sums between registers, and with only 16 it then spills them. */
#define ACCUMULATE(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#define MAX _mm256_max_ps
#include "kernels.h"
#endif
