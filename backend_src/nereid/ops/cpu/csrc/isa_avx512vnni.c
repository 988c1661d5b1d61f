/* Intel Cascade Lake and Ice Lake. */
#ifdef __x86_64__
#include "avx512.h"

#define KERNELS avx512vnni_kernels
#define TARGET __attribute__((target(AVX512 ",avx512vnni")))
#define DOT_BYTES(sums, codes, x) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(codes), (__m512i)(x))
#define ADD_SHORTS(sum, a, b) ADD_BY_ONE(vpdpwssd, sum, a, b)
#include "kernels.h"
#endif
