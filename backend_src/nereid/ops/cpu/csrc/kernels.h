/* All kernels, compiled once for each instruction set by an isa_*.c file, which defines:
 *   KERNELS         the name under which call.h declares the set
 *   TARGET          the function attribute that enables the instructions
 *   LANES           floats in a vector
 *   TILE_ROWS       the most rows in a tile, and TILE_STRIPS(rows) the strips that then fit in registers
 *   FMA, MAX        a * b + c, and the larger of two vectors
 *   ACCUMULATE      optional: sum += a * b, in the sum's own register
 *   DOT_PAIRS       optional: sums plus the dot products of bfloat16 pairs
 *   DOT_BYTES       optional: sums plus the dot products of four unsigned and four signed bytes
 *   FULL_BYTE_LIFT  with that: 0 if its first bytes are signed too
 *   BYTE_PAIRS      in its place: 16-bit dot products of two unsigned and two signed bytes. ADD_DOTS adds
 *                   them to a sum, and SUM_PAIRS adds neighbours into 32 bits
 *   STREAMS_TILES   optional: streamed_bytes.h takes a tile or two of rows, not only one row
 *   ADD_SHORTS      optional, without DOT_PAIRS: sum += the dot products of 16-bit integer pairs
 *   STORE_SHORTS    with that: narrows a vector of integers, and orders each four as 0, 2, 1, 3
 *   SHUFFLE_BYTES   optional: as x86 does it
 *   FROM_BYTES      optional: loads a vector of integers from signed bytes
 *   FROM_FLOAT16    optional: loads a vector from float16 */
#include "pool.h"
#include "vector.h"

#include "product.h"
#include "rowwise.h"

#include "encoding.h"
#include "rounding.h"

#include "bytes.h"
#include "codes.h"
#include "experts.h"
#include "matrix.h"

#include "linear.h"
#include "low_rank.h"

#include "attention.h"
#include "recurrence.h"

KERNEL void run_call(const Call *c) {
    if (!c->rows) return;
    switch ((Op)c->op) {
    case LOOKUP: each_row(lookup_row, c, c->rows); break;
    case SELECT: each_row(select_row, c, c->rows); break;
    case NORM: each_row(norm_part, c, c->rows * c->parts); break;
    case LINEAR: linear(c, NULL); break;
    case ACTIVATE: each_row(activate_part, c, c->rows * c->parts); break;
    case STORE: each_row(store_row, c, c->rows); break;
    case ATTEND: attend(c); break;
    case MOVE: pool_run(move_in_layer, c, c->width); break;
    case ROUTE: each_row(route_row, c, c->rows); break;
    case COMBINE: each_row(combine_row, c, c->rows); break;
    case COLUMNS: each_row(columns_row, c, c->rows); break;
    case SCALE: each_row(scale_row, c, c->rows); break;
    case GATE: each_row(gate_row, c, c->rows); break;
    case CONVOLVE: pool_run(convolve_channels, c, c->rows * ceil_div(c->width, CHANNELS_PER_TASK)); break;
    case RECUR: pool_run(recur_head, c, c->rows * c->heads); break;
    case LOW_RANK: add_low_rank(c); break;
    }
}

const Kernels KERNELS = {run_call, HAS_SHORTS};
