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

INLINE float sum_of_squares(const float *x, int width) {
    Floats squares = {0};
    for (int i = 0; i < width; i += LANES) {
        Floats value = load_upto(x + i, width - i);
        squares = FMA(value, value, squares);
    }
    return sum_lanes(squares);
}

INLINE void rms_norm(float *out, const float *x, const float *gain, const float *bias, int width,
                     float eps) {
    float factor = 1 / sqrtf(sum_of_squares(x, width) / width + eps);
    for (int i = 0; i < width; i += LANES) {
        Floats value = load_upto(x + i, width - i) * factor * load_upto(gain + i, width - i);
        store_upto(out + i, bias ? value + load_upto(bias + i, width - i) : value, width - i);
    }
}

KERNEL void norm_row(const void *call, int row) {
    const Call *c = call;
    const int width = c->width;
    const float *x = c->x + (size_t)row * width;
    float *out = c->out + (size_t)row * width;
    if (c->centered) {
        Floats sum = {0};
        for (int i = 0; i < width; i += LANES) sum += load_upto(x + i, width - i);
        float mean = sum_lanes(sum) / width;
        for (int i = 0; i < width; i += LANES)
            store_upto(out + i, load_upto(x + i, width - i) - mean, width - i);
        x = out;
    }
    rms_norm(out, x, c->weight, c->bias, width, c->eps);
    if (!c->residual) return;
    const float *residual = c->residual + (size_t)row * width;
    for (int i = 0; i < width; i += LANES)
        store_upto(out + i, load_upto(out + i, width - i) + load_upto(residual + i, width - i), width - i);
}

INLINE Floats activation(Activation kind, Floats x) {
    if (kind == GELU) {
        for (int lane = 0; lane < LANES; lane++) x[lane] *= (1 + erff(x[lane] * (float)M_SQRT1_2)) / 2;
        return x;
    }
    /* (1 + tanh(y)) / 2 is the logistic function of 2y. */
    Floats logit = kind == SILU ? x : (x + 0.044715f * x * x * x) * (float)(M_2_SQRTPI * M_SQRT2);
    return x / (1 + exponential(-logit));
}

/* A part twice as wide as the output is a gate followed by what it scales. */
KERNEL void activate_part(const void *call, int part) {
    const Call *c = call;
    const int width = c->out_width / c->parts;
    const float *x = c->x + (size_t)part * (c->width / c->parts);
    for (int i = 0; i < width; i += LANES) {
        Floats value = activation(c->activation, load_upto(x + i, width - i));
        if (c->width > c->out_width) value *= load_upto(x + width + i, width - i);
        store_upto(c->out + (size_t)part * width + i, value, width - i);
    }
}
