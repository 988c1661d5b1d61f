/* The one matrix product, under linear layers and both halves of attention.
 *
 * A strip holds 16 columns as lines of sixteen 32-bit words: one line for each float32 row, or for
 * each pair of bfloat16 rows. Every output is one running sum over the depth, in order, whatever
 * the tile's shape. That is why a row's bits do not depend on the rows beside it. */

#define MAX_STRIPS 4
#define LINE_BYTES 64
/* How far ahead a strip that is read only once is fetched. A longer lead is wasted at a share's end. */
#define LEAD_BYTES 1536
#define STRIP_VECTORS (STRIP / LANES)

typedef struct {
    Type type; /* of the strips, or of `x` if they are codes */
    int rows, strip_count, depth;
    const char *x; /* rows of operand_type(type) */
    size_t x_stride;
    const char *strips[MAX_STRIPS];
    /* When set, each 16 rows of depth lie in the next of these pages. */
    const int32_t *pages;
    size_t page_bytes;
    /* What will be read next: `strip_bytes` for each strip. It is fetched during the arithmetic. */
    const char *ahead;
    size_t ahead_stride, strip_bytes;
    float *out;
    size_t out_stride;
    /* Only for codes. A segment of 0 is the whole depth. Summaries have the stride of `x`. */
    Format format;
    int segment;
    const char *scales[MAX_STRIPS], *summaries;
} Product;

#ifdef DOT_PAIRS
INLINE Type operand_type(Type type) { return type; }
#else
INLINE Type operand_type(Type type) { return (void)type, FLOAT32; }
#endif

/* Where element (row, column) of a strip lies, counted in elements. */
INLINE size_t strip_index(Type type, int row, int column) {
    const unsigned shift = type == FLOAT32 ? 0 : type == INT8 ? 2 : 1;
    return (((row >> shift) * STRIP + column) << shift) + (row & ((1 << shift) - 1));
}

#define EACH_ROW UNROLL for (int r = 0; r < R; r++)
#define EACH_VECTOR UNROLL for (int v = 0; v < S * STRIP_VECTORS; v++)

/* A full tile needs nearly every register. This emits no instruction, but stops the compiler from
 * keeping values derived from a variable, which would make it spill the sums. */
#define OPAQUE(scalar) __asm__ volatile("" : "+r"(scalar))
/* One row needs it soon, so in the nearest cache. */
#define FETCH_AHEAD() UNROLL for (int s = 0; s < S; s++) __builtin_prefetch(ahead + s * ahead_stride, 0, R == 1 ? 3 : 2)
#ifndef ACCUMULATE
#define ACCUMULATE(sum, a, b) (sum = FMA(a, b, sum))
#endif

/* R rows by S strips, with the sums in registers. R, S and type are constants at each call. */
INLINE void tile(const Product *p, int row, int strip, const char *ahead, size_t ahead_step,
                 const int R, const int S, const Type type) {
    Floats sums[TILE_ROWS][MAX_STRIPS * STRIP_VECTORS], weights[MAX_STRIPS * STRIP_VECTORS];
    EACH_ROW EACH_VECTOR sums[r][v] = splat(0);

    const int rows_per_line = 4 / type_bytes(type), lines = ceil_div(p->depth, rows_per_line);
    const int run = p->pages ? PAGE / rows_per_line : lines;
    const size_t ahead_stride = p->ahead_stride, x_stride = p->x_stride, x_step = rows_per_line * type_bytes(operand_type(type));
    const char *x = p->x + row * x_stride, *x3 = x + 3 * x_stride, *strips[MAX_STRIPS];
    UNROLL for (int s = 0; s < S; s++) strips[s] = p->strips[strip + s];
#define X(r) (((r) < 3 ? x : x3) + (r) % 3 * x_stride)
#define WORDS(v) load(strips[(v) / STRIP_VECTORS] + at + (v) % STRIP_VECTORS * 4 * LANES)
#define ADD_PRODUCTS(k, WEIGHTS) { \
        if (R > 1) EACH_VECTOR weights[v] = WEIGHTS; \
        EACH_ROW { \
            Floats value = splat(((const float *)X(r))[k]); \
            EACH_VECTOR ACCUMULATE(sums[r][v], value, R > 1 ? weights[v] : WEIGHTS); \
        } \
    }
    for (int first = 0, page = 0; first < lines; first += run, page++) {
        size_t at = p->pages ? p->pages[page] * p->page_bytes : 0;
        const size_t end = at + (size_t)min(run, lines - first) * LINE_BYTES;
        for (; at < end; at += LINE_BYTES, x += x_step, x3 += x_step, ahead += ahead_step) {
            FETCH_AHEAD();
            OPAQUE(x);
            OPAQUE(x3);
            if (type == FLOAT32) {
                ADD_PRODUCTS(0, WORDS(v))
                continue;
            }
#ifdef DOT_PAIRS
            EACH_VECTOR weights[v] = WORDS(v);
            EACH_ROW {
                uint32_t pair;
                memcpy(&pair, X(r), sizeof pair);
                EACH_VECTOR sums[r][v] = DOT_PAIRS(sums[r][v], pair + (Words){0}, weights[v]);
            }
#else
            /* A bfloat16 is the upper half of a float32. */
            ADD_PRODUCTS(0, (Floats)((Words)WORDS(v) << 16))
            /* The mask and the line are read again each time: no register is free for them. */
            static const uint32_t upper_halves[LANES] = {[0 ... LANES - 1] = 0xffff0000};
            const uint32_t *mask = upper_halves;
            OPAQUE(mask);
            OPAQUE(at);
            const Words upper = (Words)load(mask);
            ADD_PRODUCTS(1, (Floats)((Words)WORDS(v) & upper))
#endif
        }
    }
    float *out = p->out + row * p->out_stride + strip * STRIP;
    EACH_ROW EACH_VECTOR store(out + r * p->out_stride + v * LANES, sums[r][v]);
}

/* A function for each shape, so that each has the registers to itself. */
typedef void Tile(const Product *p, int row, int strip, const char *ahead, size_t ahead_step);
#define TILE(name, R, S, type) \
    KERNEL void name(const Product *p, int row, int strip, const char *ahead, size_t step) { \
        tile(p, row, strip, ahead, step, min(R, TILE_ROWS), S, type); \
    }
#define DEFINE_TILES(R, unused) \
    TILE(float_##R, R, 1, FLOAT32) TILE(wide_float_##R, R, TILE_STRIPS(R), FLOAT32) \
    TILE(bfloat_##R, R, 1, BFLOAT16) TILE(wide_bfloat_##R, R, TILE_STRIPS(R), BFLOAT16)
#define NAME_TILES(R, unused) [R] = {{float_##R, wide_float_##R}, {bfloat_##R, wide_bfloat_##R}},
#define EACH_HEIGHT(apply, a) apply(1, a) apply(2, a) apply(3, a) apply(4, a) apply(5, a) apply(6, a)
EACH_HEIGHT(DEFINE_TILES, )
/* Those of one height, by type, and then by whether they are wide. */
typedef Tile *const Tiles[4][2];
#define NAME_PAIR(name) {name, wide_##name}
static Tiles FLOAT_TILES[] = {EACH_HEIGHT(NAME_TILES, )};

/* Rows are spread evenly over tiles, because a tile with few rows wastes the multipliers. */
INLINE int tile_count(int rows) { return ceil_div(rows, TILE_ROWS); }
/* TILE_STRIPS must give one width to all the tiles of an even spread, or 1 to the tallest. */
INLINE int strips_at_once(int rows) { return TILE_STRIPS(ceil_div(rows, tile_count(rows))); }

/* Covers the product with tiles, each of which fetches its share of what lies ahead. */
KERNEL void cover(const Product *p, Tiles *shapes, size_t lines) {
    const int tiles = tile_count(p->rows), wide = strips_at_once(p->rows);
    const size_t step = p->ahead ? ceil_div(p->strip_bytes, tiles * lines) : 0;
    for (int strip = 0, strips; strip < p->strip_count; strip += strips) {
        strips = strip + wide <= p->strip_count ? wide : 1;
        const char *ahead = p->ahead ? p->ahead + strip * p->ahead_stride : p->x;
        for (int t = 0, row = 0, rows; t < tiles; t++, row += rows, ahead += step * lines) {
            rows = p->rows / tiles + (t < p->rows % tiles);
            shapes[rows][p->type][strips > 1](p, row, strip, ahead, step);
        }
    }
}

INLINE void multiply_floats(const Product *p) {
    cover(p, FLOAT_TILES, ceil_div(p->depth * type_bytes(p->type), 4));
}
