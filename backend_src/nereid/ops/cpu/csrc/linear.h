/* out = x * weight + bias + residual.
 *
 * Each part of a row is multiplied by one of a stack of matrices: the one that `choices` names, or
 * else the one at its own place. Parts are sorted by matrix, so that each matrix streams once. */

/* A block of parts stays in the level 2 cache while the weights stream past it. */
#define BLOCK_ROWS 72
/* A matrix unit would outrun memory with so few. Its blocks are as tall as fit in these bytes. */
#define UNIT_BLOCK_BYTES (1 << 20)
#define UNIT_BLOCK_ROWS 256
#define UNIT_ROW_STEP 32

/* A product on a matrix unit, such as AMX. It takes the blocks that have at least `fewest_rows`. */
typedef struct {
    void (*multiply)(const Product *p);
    int fewest_rows;
    void (*stage)(const Call *c, const Layout *l, char *operand, const float *x); /* if not the usual way */
} MatrixUnit;

typedef struct {
    int matrix, first, rows, panels, first_task;
} Block;

typedef struct {
    const Call *call;
    const MatrixUnit *unit;
    char *operand;
    Layout layout;
    int *order, block_count; /* the parts, sorted */
    Block *blocks;
} LinearJob;

INLINE int matrix_of(const Call *c, int part) { return c->choices ? c->choices[part] : part % c->parts; }

KERNEL void stage_part(const void *job, int place) {
    const LinearJob *j = job;
    const Call *c = j->call;
    const int part = j->order[place], out_step = c->out_width / c->parts;
    const float *x = c->x + (size_t)(part / c->parts) * c->width + part % c->parts * c->part_step;
    /* What a part has beyond the matrix's inputs passes through. */
    if (c->part_step > c->inputs)
        memcpy(c->out + (size_t)part * out_step + c->outputs, x + c->inputs, (c->part_step - c->inputs) * sizeof(float));
    if (c->indices) { /* each matrix's order of inputs */
        const int32_t *order = c->indices + (size_t)matrix_of(c, part) * c->inputs;
        float *reordered = scratch(FOR_TASK, c->inputs * sizeof(float));
        for (int i = 0; i < c->inputs; i++) reordered[i] = x[order[i]];
        x = reordered;
    }
    char *operand = j->operand + place * j->layout.operand_stride;
    if (j->unit && j->unit->stage) j->unit->stage(c, &j->layout, operand, x);
    else stage(c, &j->layout, operand, x);
}

INLINE const Block *block_of(const LinearJob *j, int task) {
    const Block *block = j->blocks;
    for (int left = j->block_count; left > 1; left -= left / 2)
        if (block[left / 2].first_task <= task) block += left / 2;
    return block;
}

/* A panel's strips lie far apart, and the next panel's follow each of them. So a thread reads several
 * long streams, which memory serves faster than one. */
KERNEL void linear_panel(const void *job, int task) {
    const LinearJob *j = job;
    const Call *c = j->call;
    const Layout *l = &j->layout;
    const Block *b = block_of(j, task);
    const int first = task - b->first_task, strips = ceil_div(c->outputs, STRIP), *parts = j->order + b->first;
    const size_t out_step = c->out_width / c->parts;
    _Alignas(64) float sums[UNIT_BLOCK_ROWS * MAX_STRIPS * STRIP];
    Product p = {
        .type = c->format.bits ? l->operand : (Type)c->type, .rows = b->rows,
        .strip_count = ceil_div(strips - first, b->panels), .depth = l->depth,
        .x = j->operand + b->first * l->operand_stride, .x_stride = l->operand_stride,
        .ahead_stride = b->panels * l->strip_bytes, .strip_bytes = l->strip_bytes,
        .out = sums, .format = c->format, .segment = l->segment,
    };
    p.summaries = p.x + l->value_bytes;
    p.out_stride = p.strip_count * STRIP;
    for (int s = 0; s < p.strip_count; s++) {
        p.scales[s] = (const char *)c->weight + ((size_t)b->matrix * strips + first) * l->strip_bytes + s * p.ahead_stride;
        p.strips[s] = p.scales[s] + l->scale_bytes;
    }
    p.ahead = p.scales[0] + l->strip_bytes;
    const bool is_for_unit = j->unit && p.rows >= j->unit->fewest_rows;
    if (!is_for_unit && p.rows <= TILE_ROWS && l->operand != INT8 && reads_in_place(&c->format, p.rows)) {
        /* The one tile fetches a line for each line of weights, so the scales' share is fetched here. */
        p.ahead = p.strips[0] + LEAD_BYTES;
        p.strip_bytes -= l->scale_bytes;
        for (int s = 0; s < p.strip_count; s++)
            for (size_t at = 0; at < l->scale_bytes; at += LINE_BYTES) __builtin_prefetch(p.scales[s] + LEAD_BYTES + at);
    }
    const int rows = p.rows, strip_count = p.strip_count, strip_step = b->panels * STRIP;
#define EACH_ROW_OF_EACH_STRIP \
    for (int s = 0, start = first * STRIP; s < strip_count; s++, start += strip_step) \
        for (int r = 0; r < rows; r++)
    /* Output rows lie too far apart for the processor to foresee. */
    EACH_ROW_OF_EACH_STRIP {
        __builtin_prefetch(c->out + parts[r] * out_step + start, 1, 2);
        if (c->residual) __builtin_prefetch(c->residual + parts[r] * out_step + start, 0, 2);
    }
    if (is_for_unit) j->unit->multiply(&p);
    else if (l->operand == INT8) multiply_bytes(&p);
    else if (c->format.bits) multiply_codes(&p);
    else multiply_floats(&p);
    /* In variables, since the compiler must assume that each store changes the call. */
    float *const out = c->out;
    const float *const residual = c->residual, *const bias = c->bias ? c->bias + (size_t)b->matrix * c->outputs : NULL;
    const int outputs = c->outputs;
    EACH_ROW_OF_EACH_STRIP EACH_STRIP_VECTOR {
        const size_t at = parts[r] * out_step + start + v;
        const int left = outputs - start - v;
        Floats value = load(sums + (r * strip_count + s) * STRIP + v);
        if (bias) value += load_upto(bias + start + v, left);
        if (residual) value += load_upto(residual + at, left);
        store_upto(out + at, value, left);
    }
}

INLINE int block_rows(const LinearJob *j) {
    if (!j->unit) return BLOCK_ROWS;
    const int fitting = UNIT_BLOCK_BYTES / j->layout.operand_stride;
    return min(round_up(fitting > BLOCK_ROWS ? fitting : BLOCK_ROWS, UNIT_ROW_STEP), UNIT_BLOCK_ROWS);
}

/* Sorts the parts, cuts them into blocks, and gives the number of tasks. */
INLINE int plan(LinearJob *j) {
    const Call *c = j->call;
    int places[c->matrices], tasks = 0;
    memset(places, 0, sizeof places);
    for (int part = 0; part < c->rows * c->parts; part++) places[matrix_of(c, part)]++;
    for (int matrix = 0, first = 0, count; matrix < c->matrices; matrix++, first += count) {
        count = places[matrix];
        places[matrix] = first;
        const int blocks = ceil_div(count, block_rows(j));
        const int height = blocks > 1 ? round_up(ceil_div(count, blocks), j->unit ? UNIT_ROW_STEP : TILE_ROWS) : count;
        for (int done = 0; done < count; done += height) {
            const int rows = min(height, count - done), panels = ceil_div(c->outputs, strips_at_once(rows) * STRIP);
            j->blocks[j->block_count++] = (Block){matrix, first + done, rows, panels, tasks};
            tasks += panels;
        }
    }
    for (int part = 0; part < c->rows * c->parts; part++) j->order[places[matrix_of(c, part)]++] = part;
    return tasks;
}

KERNEL void linear(const Call *c, const MatrixUnit *unit) {
    const int parts = c->rows * c->parts;
    LinearJob job = {.call = c, .unit = unit, .layout = layout_of(c)};
    job.operand = scratch(FOR_JOB, parts * (job.layout.operand_stride + sizeof(int) + sizeof(Block)));
    job.order = (int *)(job.operand + parts * job.layout.operand_stride);
    job.blocks = (Block *)(job.order + parts);
    const int tasks = plan(&job);
    each_row(stage_part, &job, parts);
    pool_run(linear_panel, &job, tasks);
}
