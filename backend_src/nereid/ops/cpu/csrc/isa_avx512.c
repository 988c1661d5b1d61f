/* Intel Skylake's servers: AVX2's products, twice as wide. */
#ifdef __x86_64__
#include "avx512.h"

#define KERNELS avx512_kernels
#define TARGET __attribute__((target(AVX512)))
#define BYTE_PAIRS(codes, x) _mm512_maddubs_epi16((__m512i)(codes), (__m512i)(x))
#define ADD_DOTS(dots, codes, x) ADD_BY_TWO(vpmaddubsw, vpaddw, dots, codes, x)
#define SUM_PAIRS(dots) _mm512_madd_epi16((__m512i)(dots), _mm512_set1_epi16(1))
#define ADD_SHORTS(sum, a, b) ADD_BY_TWO(vpmaddwd, vpaddd, sum, a, b)
#include "kernels.h"
#endif
