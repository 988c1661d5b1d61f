/* Arm with dot products: Graviton 2, Ampere Altra and later. bfloat16 is widened to float32 as it is
 * read, since a product of 16-bit integers has no more lanes here than one of floats. */
#include "call.h"
#ifdef BUILDS_NEON
#include <arm_neon.h>

#define KERNELS neon_kernels
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#define LANES 4
/* A strip is four of the 32 registers. */
#define TILE_ROWS 6
#define TILE_STRIPS(rows) ((rows) == 1 ? 4 : (rows) == 2 ? 2 : 1)
#define FMA(a, b, c) vfmaq_f32(c, a, b)
#define MAX vmaxq_f32
#define SHUFFLE_BYTES(bytes, order) vqtbl1q_u8((uint8x16_t)(bytes), (uint8x16_t)(order))
#define FROM_FLOAT16(from) vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)(from))))
#define FROM_BYTES(from) vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)splat_word(from)))))
#define DOT_BYTES(sums, codes, x) vdotq_s32((int32x4_t)(sums), (int8x16_t)(codes), (int8x16_t)(x))
#define FULL_BYTE_LIFT 0
#include "kernels.h"
#endif
