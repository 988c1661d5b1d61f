/* out = x * weight + bias + residual, and row look-up in the same packed weight. */

/* A block of rows stays in the level 2 cache while the weights stream past it. */
#define BLOCK_ROWS 72

typedef struct {
    const Call *call;
    char *operand;
    size_t operand_stride;
    int block_rows, panel_strips, panels;
} LinearJob;

INLINE size_t strip_bytes(Type type, int depth) {
    return (size_t)round_up(depth, 2) * STRIP * type_bytes(type);
}

KERNEL void stage_row(const void *job, int row) {
    const LinearJob *j = job;
    const Call *c = j->call;
    convert_row(operand_type(c->type), j->operand + row * j->operand_stride,
                c->x + (size_t)row * c->width, c->width);
}

KERNEL void linear_panel(const void *job, int index) {
    const LinearJob *j = job;
    const Call *c = j->call;
    int row = index / j->panels * j->block_rows, strip = index % j->panels * j->panel_strips;
    int column = strip * STRIP, columns = min(j->panel_strips * STRIP, c->out_width - column);
    size_t bytes = strip_bytes(c->type, c->width);
    _Alignas(64) float sums[BLOCK_ROWS * MAX_STRIPS * STRIP];
    Product p = {
        .type = c->type, .rows = min(j->block_rows, c->rows - row),
        .strip_count = ceil_div(columns, STRIP), .depth = c->width,
        .x = j->operand + row * j->operand_stride, .x_stride = j->operand_stride,
        .ahead = (const char *)c->weight + (strip + j->panel_strips) * bytes,
        .out = sums, .out_stride = j->panel_strips * STRIP,
    };
    for (int s = 0; s < p.strip_count; s++) p.strips[s] = (const char *)c->weight + (strip + s) * bytes;
    /* Output rows lie too far apart for the processor to foresee. */
    for (int r = 0; r < p.rows; r++)
        for (int i = 0; i < columns; i += STRIP) {
            size_t at = (size_t)(row + r) * c->out_width + column + i;
            __builtin_prefetch(c->out + at, 1, 2);
            if (c->residual) __builtin_prefetch(c->residual + at, 0, 2);
        }
    multiply(&p);

    for (int r = 0; r < p.rows; r++)
        for (int i = 0; i < columns; i += LANES) {
            size_t at = (size_t)(row + r) * c->out_width + column + i;
            Floats value = load(sums + r * p.out_stride + i);
            if (c->bias) value += load_upto(c->bias + column + i, columns - i);
            if (c->residual) value += load_upto(c->residual + at, columns - i);
            store_upto(c->out + at, value, columns - i);
        }
}

KERNEL void linear(const Call *c) {
    int blocks = ceil_div(c->rows, BLOCK_ROWS);
    LinearJob job = {.call = c, .block_rows = ceil_div(c->rows, blocks)};
    if (blocks > 1) job.block_rows = round_up(job.block_rows, TILE_ROWS);
    /* The spare line keeps rows of a power-of-two width out of each other's cache sets. */
    job.operand_stride = round_up(c->width * type_bytes(operand_type(c->type)), LINE_BYTES) | LINE_BYTES;
    job.operand = scratch(FOR_JOB, c->rows * job.operand_stride);
    job.panel_strips = strips_at_once(job.block_rows);
    job.panels = ceil_div(c->out_width, job.panel_strips * STRIP);
    each_row(stage_row, &job, c->rows);
    pool_run(linear_panel, &job, ceil_div(c->rows, job.block_rows) * job.panels);
}

/* Reading embeddings from the packed form lets a tied output layer share their memory. */
KERNEL void lookup_row(const void *call, int row) {
    const Call *c = call;
    int id = c->indices[row];
    const void *strip = (const char *)c->weight + id / STRIP * strip_bytes(c->type, c->out_width);
    for (int i = 0; i < c->out_width; i++) {
        size_t from = strip_index(c->type, i, id % STRIP), to = (size_t)row * c->out_width + i;
        union { uint32_t bits; float value; } element = {
            c->type == FLOAT32 ? ((const uint32_t *)strip)[from]
                               : (uint32_t)((const uint16_t *)strip)[from] << 16};
        c->out[to] = c->residual ? element.value + c->residual[to] : element.value;
    }
}
