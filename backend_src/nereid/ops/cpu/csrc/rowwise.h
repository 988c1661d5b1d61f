/* Ops that take one row at a time. */

typedef struct {
    Task *task;
    const void *job;
    int rows;
} RowJob;

/* Fewer rows than this are done sooner than another thread can be told about them. */
#define ROWS_PER_TASK 8

KERNEL void some_rows(const void *job, int index) {
    const RowJob *j = job;
    for (int row = index * ROWS_PER_TASK; row < min((index + 1) * ROWS_PER_TASK, j->rows); row++)
        j->task(j->job, row);
}

KERNEL void each_row(Task *task, const void *job, int rows) {
    pool_run(some_rows, &(RowJob){task, job, rows}, ceil_div(rows, ROWS_PER_TASK));
}

KERNEL void select_row(const void *call, int row) {
    const Call *c = call;
    memcpy(c->out + (size_t)row * c->width, c->x + (size_t)c->indices[row] * c->width,
           c->width * sizeof(float));
}

KERNEL void columns_row(const void *call, int row) {
    const Call *c = call;
    const int start = c->first_column, first = start < 0 ? 0 : start, end = min(start + c->out_width, c->width);
    float *out = c->out + (size_t)row * c->out_width;
    memset(out, 0, c->out_width * sizeof(float));
    memcpy(out + first - start, c->x + (size_t)row * c->width + first, (end - first) * sizeof(float));
}

KERNEL void scale_row(const void *call, int row) {
    const Call *c = call;
    for (size_t at = (size_t)row * c->width, end = at + c->width; at < end; at += LANES) {
        const Floats value = load_upto(c->x + at, end - at) * *(const float *)c->weight;
        store_upto(c->out + at, c->residual ? value + load_upto(c->residual + at, end - at) : value, end - at);
    }
}

INLINE float dot(const float *x, const float *y, int width) {
    Floats sums = {0};
    for (int i = 0; i < width; i += LANES) sums = FMA(load_upto(x + i, width - i), load_upto(y + i, width - i), sums);
    return sum_lanes(sums);
}

INLINE float sum_of_squares(const float *x, int width) { return dot(x, x, width); }

INLINE void rms_norm(float *out, const float *x, const float *gain, const float *bias, int width,
                     float eps) {
    float factor = 1 / sqrtf(sum_of_squares(x, width) / width + eps);
    for (int i = 0; i < width; i += LANES) {
        Floats value = load_upto(x + i, width - i) * factor * load_upto(gain + i, width - i);
        store_upto(out + i, bias ? value + load_upto(bias + i, width - i) : value, width - i);
    }
}

/* Each of a row's parts is normed alone, with its own stretch of the gain. */
KERNEL void norm_part(const void *call, int part) {
    const Call *c = call;
    const int width = c->width / c->parts;
    const float *x = c->x + (size_t)part * width;
    float *out = c->out + (size_t)part * width;
    if (c->centered) {
        Floats sum = {0};
        for (int i = 0; i < width; i += LANES) sum += load_upto(x + i, width - i);
        float mean = sum_lanes(sum) / width;
        for (int i = 0; i < width; i += LANES)
            store_upto(out + i, load_upto(x + i, width - i) - mean, width - i);
        x = out;
    }
    rms_norm(out, x, (const float *)c->weight + part % c->parts * width, c->bias, width, c->eps);
    if (!c->residual) return;
    const float *residual = c->residual + (size_t)part * width;
    for (int i = 0; i < width; i += LANES)
        store_upto(out + i, load_upto(out + i, width - i) + load_upto(residual + i, width - i), width - i);
}

INLINE Floats activation(Activation kind, Floats x) {
    if (kind == IDENTITY) return x;
    if (kind == RELU2) return choose(x < 0, splat(0), x * x);
    if (kind == SIGMOID) return 1 / (1 + exponential(-x));
    if (kind == GELU) {
        for (int lane = 0; lane < LANES; lane++) x[lane] *= (1 + erff(x[lane] * (float)M_SQRT1_2)) / 2;
        return x;
    }
    /* (1 + tanh(y)) / 2 is the logistic function of 2y. */
    Floats logit = kind == SILU ? x : (x + 0.044715f * x * x * x) * (float)(M_2_SQRTPI * M_SQRT2);
    return x / (1 + exponential(-logit));
}

INLINE Floats clamped_swiglu(const Call *c, Floats gate, Floats up) {
    const Floats limit = splat(c->limit);
    gate = choose(gate > limit, limit, gate);
    up = choose(up > limit, limit, choose(up < -limit, -limit, up));
    return (up + 1) * gate * activation(SIGMOID, gate * c->alpha);
}

KERNEL void gate_row(const void *call, int row) {
    const Call *c = call;
    const float *x = c->x + (size_t)row * c->width, *gates = c->gates + (size_t)row * c->gate_width;
    for (int i = 0, left = c->width; left > 0; i += LANES, left -= LANES) {
        const Floats gate = c->gate_width == 1 ? splat(*gates) : load_upto(gates + i, left);
        store_upto(c->out + (size_t)row * c->width + i, load_upto(x + i, left) * activation(c->activation, gate), left);
    }
}

/* A part twice as wide as the output is a gate followed by what it scales. */
KERNEL void activate_part(const void *call, int part) {
    const Call *c = call;
    const int width = c->out_width / c->parts;
    const float *x = c->x + (size_t)part * (c->width / c->parts);
    for (int i = 0; i < width; i += LANES) {
        Floats value = load_upto(x + i, width - i);
        if (c->activation == CLAMPED_SWIGLU) value = clamped_swiglu(c, value, load_upto(x + width + i, width - i));
        else if (c->width > c->out_width) value = activation(c->activation, value) * load_upto(x + width + i, width - i);
        else value = activation(c->activation, value);
        store_upto(c->out + (size_t)part * width + i, value, width - i);
    }
}
