/* Any processor: the compiler maps 128-bit vectors to whatever it has. */
#define KERNELS portable_kernels
#define TARGET
#define LANES 4
#define TILE_ROWS 2
#define TILE_STRIPS(rows) 1
#define FMA(a, b, c) ((a) * (b) + (c))
#define MAX(a, b) choose((a) > (b), a, b)
#include "kernels.h"
