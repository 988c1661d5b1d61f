/* AMD Zen 4 and later, Intel Cooper Lake, Sapphire Rapids and later. */
#ifdef __x86_64__
#include "avx512.h"
#include "call.h"

#define KERNELS avx512bf16_kernels
#define TARGET __attribute__((target(AVX512 ",avx512bf16,avx512vnni")))
#define STREAMS_TILES
#define DOT_PAIRS(sums, a, b) _mm512_dpbf16_ps(sums, (__m512bh)(a), (__m512bh)(b))
#define DOT_BYTES(sums, codes, x) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(codes), (__m512i)(x))
#include "kernels.h"

/* The AMX set is these kernels with other linear products, so they are compiled once for both. */
#ifdef BUILDS_AMX
#include "amx.h"
#endif
#endif
