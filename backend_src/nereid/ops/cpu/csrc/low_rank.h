/* out += x * down * up, where each row takes the two matrices of the adapter in its slot.
 *
 * Both are in strips, as other matrices of floats are, and only as large as the adapter's rank. Rows are grouped by
 * slot, and a task takes a few through both products, so that threads never wait for each other in between. */

#define ADAPTED_ROWS 4
#define ADAPTER_LEAD_BYTES 1024

typedef struct {
    int slot, count, rows[ADAPTED_ROWS];
} AdaptedRows;

typedef struct {
    const Call *call;
    const AdaptedRows *groups;
} LowRankJob;

INLINE size_t float_strip_bytes(Type type, int depth) { return (size_t)round_up(depth, 2) * STRIP * type_bytes(type); }

/* Adds the depth `at + odd` of a strip to each row's sums. A pair of depths is two lines of float32, or one of bfloat16. */
INLINE void add_depth(Type type, int R, const float *const *x, const char *strip, size_t at, int odd,
                      Floats sums[][STRIP_VECTORS]) {
    const char *line = strip + (type == FLOAT32 ? at + odd : at / 2) * LINE_BYTES;
    if (type == FLOAT32 || !odd) __builtin_prefetch(line + ADAPTER_LEAD_BYTES);
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        const Words words = (Words)load(line + v * sizeof(Floats));
        const Floats weights = (Floats)(type == FLOAT32 ? words : odd ? words & 0xffff0000 : words << 16);
        UNROLL for (int r = 0; r < R; r++) sums[r][v] = FMA(splat(x[r][at + odd]), weights, sums[r][v]);
    }
}

/* Each row's sums over one strip. Even and odd depths are summed apart, so that few rows keep the processor busy too.
 * If both sums do not fit in registers they take a pass each, which gives the same bits. */
INLINE void strip_product(Type type, int R, const float *const *x, const char *strip, size_t depth,
                          Floats sums[][STRIP_VECTORS]) {
    const bool is_one_pass = 2 * R * STRIP_VECTORS <= 8;
    Floats odd_sums[ADAPTED_ROWS][STRIP_VECTORS];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < STRIP_VECTORS; v++) sums[r][v] = odd_sums[r][v] = splat(0);
    for (size_t at = 0; at + 1 < depth; at += 2) {
        add_depth(type, R, x, strip, at, 0, sums);
        if (is_one_pass) add_depth(type, R, x, strip, at, 1, odd_sums);
    }
    if (depth % 2) add_depth(type, R, x, strip, depth - 1, 0, sums);
    for (size_t at = 0; !is_one_pass && at + 1 < depth; at += 2) add_depth(type, R, x, strip, at, 1, odd_sums);
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < STRIP_VECTORS; v++) sums[r][v] += odd_sums[r][v];
}

INLINE void adapt_rows(const Call *c, const AdaptedRows *group, Type type, int R) {
    const int rank = c->ranks[group->slot], padded = round_up(rank, STRIP), outputs = c->outputs;
    const char *down = (const char *)c->weight + group->slot * c->down_stride;
    const char *up = (const char *)c->up + group->slot * c->up_stride;
    float *narrow = scratch(FOR_TASK, R * padded * sizeof(float)), *out[ADAPTED_ROWS];
    const float *x[ADAPTED_ROWS];
    Floats sums[ADAPTED_ROWS][STRIP_VECTORS];

    UNROLL for (int r = 0; r < R; r++) x[r] = c->x + (size_t)group->rows[r] * c->width;
    for (int start = 0; start < rank; start += STRIP, down += float_strip_bytes(type, c->width)) {
        strip_product(type, R, x, down, c->width, sums);
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++) store(narrow + r * padded + start + v * LANES, sums[r][v]);
    }

    UNROLL for (int r = 0; r < R; r++) {
        x[r] = narrow + r * padded;
        out[r] = c->out + (size_t)group->rows[r] * c->out_width + c->first_column;
    }
    for (int start = 0; start < outputs; start += STRIP, up += float_strip_bytes(type, rank)) {
        strip_product(type, R, x, up, rank, sums);
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            const int column = start + v * LANES, left = outputs - column;
            if (left >= LANES)
                UNROLL for (int r = 0; r < R; r++) store(out[r] + column, load(out[r] + column) + sums[r][v]);
            else if (left > 0)
                UNROLL for (int r = 0; r < R; r++) store_upto(out[r] + column, load_upto(out[r] + column, left) + sums[r][v], left);
        }
    }
}

KERNEL void adapt_group(const void *job, int index) {
    const Call *c = ((const LowRankJob *)job)->call;
    const AdaptedRows *group = ((const LowRankJob *)job)->groups + index;
#define WITH_ROWS(R) \
    case R: \
        if (c->type == FLOAT32) adapt_rows(c, group, FLOAT32, R); \
        else adapt_rows(c, group, BFLOAT16, R); \
        break;
    switch (group->count) { WITH_ROWS(1) WITH_ROWS(2) WITH_ROWS(3) WITH_ROWS(4) }
#undef WITH_ROWS
}

KERNEL void add_low_rank(const Call *c) {
    AdaptedRows *groups = scratch(FOR_JOB, c->rows * sizeof(AdaptedRows)), *unfilled[c->matrices];
    int count = 0;
    memset(unfilled, 0, sizeof unfilled);
    for (int row = 0; row < c->rows; row++) {
        const int slot = c->slots[row];
        if (slot < 0 || !c->ranks[slot]) continue;
        if (!unfilled[slot] || unfilled[slot]->count == ADAPTED_ROWS) *(unfilled[slot] = groups + count++) = (AdaptedRows){slot};
        unfilled[slot]->rows[unfilled[slot]->count++] = row;
    }
    pool_run(adapt_group, &(LowRankJob){c, groups}, count);
}
