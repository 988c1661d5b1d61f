/* out = x * weight + bias + residual.
 *
 * Each part of a row is multiplied by one of a stack of matrices: the one that `choices` names, or
 * else the one at its own place. Parts are sorted by matrix, so that each matrix streams once. */

/* A block of parts stays in the level 2 cache while the weights stream past it. */
#define BLOCK_ROWS 72

typedef struct {
    int matrix, first, rows, panel_strips, first_task;
} Block;

typedef struct {
    const Call *call;
    char *operand;
    Layout layout;
    int *order, block_count; /* the parts, sorted */
    Block *blocks;
} LinearJob;

KERNEL void stage_part(const void *job, int place) {
    const LinearJob *j = job;
    const Call *c = j->call;
    const int part = j->order[place], out_step = c->out_width / c->parts;
    const float *x = c->x + (size_t)(part / c->parts) * c->width + part % c->parts * c->part_step;
    stage(c, &j->layout, j->operand + place * j->layout.operand_stride, x);
    /* What a part has beyond the matrix's inputs passes through. */
    memcpy(c->out + (size_t)part * out_step + c->outputs, x + c->inputs, (out_step - c->outputs) * sizeof(float));
}

INLINE const Block *block_of(const LinearJob *j, int task) {
    const Block *block = j->blocks;
    for (int left = j->block_count; left > 1; left -= left / 2)
        if (block[left / 2].first_task <= task) block += left / 2;
    return block;
}

KERNEL void linear_panel(const void *job, int task) {
    const LinearJob *j = job;
    const Call *c = j->call;
    const Layout *l = &j->layout;
    const Block *b = block_of(j, task);
    const int strip = (task - b->first_task) * b->panel_strips, *parts = j->order + b->first;
    const int column = strip * STRIP, columns = min(b->panel_strips * STRIP, c->outputs - column);
    const size_t bytes = l->strip_bytes, out_step = c->out_width / c->parts;
    const char *panel = (const char *)c->weight + ((size_t)b->matrix * ceil_div(c->outputs, STRIP) + strip) * bytes;
    _Alignas(64) float sums[BLOCK_ROWS * MAX_STRIPS * STRIP];
    Product p = {
        .type = c->format.bits ? l->operand : (Type)c->type, .rows = b->rows, .strip_count = ceil_div(columns, STRIP),
        .depth = l->depth, .x = j->operand + b->first * l->operand_stride, .x_stride = l->operand_stride,
        .ahead = panel + b->panel_strips * bytes, .strip_bytes = bytes,
        .out = sums, .out_stride = b->panel_strips * STRIP, .format = c->format, .segment = l->segment,
    };
    p.summaries = p.x + l->value_bytes;
    for (int s = 0; s < p.strip_count; s++) {
        p.strips[s] = panel + s * bytes;
        p.scales[s] = p.strips[s] + l->code_bytes;
    }
    /* Output rows lie too far apart for the processor to foresee. */
    for (int r = 0; r < p.rows; r++)
        for (int i = 0; i < columns; i += STRIP) {
            size_t at = parts[r] * out_step + column + i;
            __builtin_prefetch(c->out + at, 1, 2);
            if (c->residual) __builtin_prefetch(c->residual + at, 0, 2);
        }
    if (c->format.bits) multiply_codes(&p);
    else multiply_floats(&p);
    for (int r = 0; r < p.rows; r++)
        for (int i = 0; i < columns; i += LANES) {
            size_t at = parts[r] * out_step + column + i;
            Floats value = load(sums + r * p.out_stride + i);
            if (c->bias) value += load_upto(c->bias + column + i, columns - i);
            if (c->residual) value += load_upto(c->residual + at, columns - i);
            store_upto(c->out + at, value, columns - i);
        }
}

INLINE int matrix_of(const Call *c, int part) { return c->choices ? c->choices[part] : part % c->parts; }

/* Sorts the parts, cuts them into blocks, and gives the number of tasks. */
INLINE int plan(LinearJob *j) {
    const Call *c = j->call;
    int places[c->matrices], tasks = 0;
    memset(places, 0, sizeof places);
    for (int part = 0; part < c->rows * c->parts; part++) places[matrix_of(c, part)]++;
    for (int matrix = 0, first = 0, count; matrix < c->matrices; matrix++, first += count) {
        count = places[matrix];
        places[matrix] = first;
        const int blocks = ceil_div(count, BLOCK_ROWS);
        const int height = blocks > 1 ? round_up(ceil_div(count, blocks), TILE_ROWS) : count;
        for (int done = 0; done < count; done += height) {
            const int rows = min(height, count - done), strips = strips_at_once(rows);
            j->blocks[j->block_count++] = (Block){matrix, first + done, rows, strips, tasks};
            tasks += ceil_div(c->outputs, strips * STRIP);
        }
    }
    for (int part = 0; part < c->rows * c->parts; part++) j->order[places[matrix_of(c, part)]++] = part;
    return tasks;
}

KERNEL void linear(const Call *c) {
    const int parts = c->rows * c->parts;
    LinearJob job = {.call = c, .layout = layout_of(c)};
    job.operand = scratch(FOR_JOB, parts * (job.layout.operand_stride + sizeof(int) + sizeof(Block)));
    job.order = (int *)(job.operand + parts * job.layout.operand_stride);
    job.blocks = (Block *)(job.order + parts);
    const int tasks = plan(&job);
    each_row(stage_part, &job, parts);
    pool_run(linear_panel, &job, tasks);
}
