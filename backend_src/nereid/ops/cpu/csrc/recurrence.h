/* Recurrent layers, as ops/interface.py defines them. A sequence's rows are taken in order, by the
 * same code for prefill and decoding, so a state has the same bits however its tokens were chunked.
 * In both ops `rows` counts spans. */

#define CHANNELS_PER_TASK 512
#define BLOCK_VECTORS (STATE_BLOCK / LANES)
#define UNIT_LENGTH_EPS 1e-6f

/* A task's part of the states: where it lies in slot 0, and room for a state that no slot wants. */
typedef struct {
    float *first, *spare;
    size_t slot_floats, floats;
    const float *from;
    float *to;
} StatePart;

/* Points `from` and `to` at the states before and after a row. They may be the same. */
INLINE void follow(StatePart *part, StateSlots slots) {
    if (slots.read == ZERO_STATE) part->from = memset(part->spare, 0, part->floats * sizeof(float));
    else part->from = slots.read == NO_SLOT ? part->to : part->first + slots.read * part->slot_floats;
    part->to = slots.write == NO_SLOT ? part->spare : part->first + slots.write * part->slot_floats;
}

/* A slot is [task][tap][channel], with the oldest input first. */
KERNEL void convolve_channels(const void *call, int task) {
    const Call *c = call;
    const int blocks = ceil_div(c->width, CHANNELS_PER_TASK), block = task % blocks, kept = c->taps - 1;
    const int first = block * CHANNELS_PER_TASK, channels = min(CHANNELS_PER_TASK, c->width - first);
    const Span *span = c->spans + task / blocks;
    const size_t floats = kept * CHANNELS_PER_TASK;
    StatePart state = {c->states + block * floats, scratch(FOR_TASK, floats * sizeof(float)), blocks * floats, floats};
    for (size_t row = span->first_row; row < (size_t)span->first_row + span->rows; row++) {
        follow(&state, c->state_slots[row]);
        const float *x = c->x + row * c->width + first, *weight = (const float *)c->weight + first;
        float *out = c->out + row * c->width + first;
        for (int i = 0, left = channels; left > 0; i += LANES, left -= LANES) {
            /* The next row lies too far away for the processor to foresee. */
            __builtin_prefetch(x + c->width + i);
            __builtin_prefetch(out + c->width + i, 1);
            Floats sum = c->bias ? load_upto(c->bias + first + i, left) : splat(0);
            for (int tap = 0; tap <= kept; tap++) {
                const Floats input = tap < kept ? load(state.from + tap * CHANNELS_PER_TASK + i) : load_upto(x + i, left);
                sum = FMA(input, load_upto(weight + (size_t)tap * c->width + i, left), sum);
                if (tap) store(state.to + (tap - 1) * CHANNELS_PER_TASK + i, input);
            }
            store_upto(out + i, activation(c->activation, sum), left);
        }
    }
}

/* A row's numbers for one head. Queries and keys are left as they are, and these scale them. */
typedef struct {
    float decay, strength, query_scale, key_scale, query_dot_key;
} RowFactors;

INLINE RowFactors row_factors(const Call *c, size_t row, int head, const float *query, const float *key) {
    const float *steps = c->gates + row * c->gate_width, step = steps[head] + c->bias[head];
    const float dt = step > 20 ? step : log1pf(expf(step));
    RowFactors f = {exponential(splat(c->rates[head] * dt))[0], dt, 1, 1, dot(query, key, c->head_dim)};
    if (c->skip) return f;
    f.strength = 1 / (1 + expf(-steps[c->heads + head]));
    f.query_scale = 1 / sqrtf((sum_of_squares(query, c->head_dim) + UNIT_LENGTH_EPS) * c->head_dim);
    f.key_scale = 1 / sqrtf(sum_of_squares(key, c->head_dim) + UNIT_LENGTH_EPS);
    return f;
}

#define EACH_BLOCK_VECTOR UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)

/* One row, on one block of a head's state, of which `left` columns are real. The output is taken
 * from the old state and the row's own addition, so one pass serves both the query and the key. */
INLINE void recur_block(const StatePart *state, int depth, const RowFactors *f, const float *query, const float *key,
                        const float *value, float *out, int left, const float *skip) {
    Floats by_query[BLOCK_VECTORS] = {0}, by_key[BLOCK_VECTORS] = {0}, news[BLOCK_VECTORS];
    const float *from = state->from;
    for (int i = 0; i < depth; i++) {
        const Floats q = splat(query[i]), k = splat(key[i]);
        EACH_BLOCK_VECTOR {
            const Floats old = load(from + i * STATE_BLOCK + v * LANES);
            ACCUMULATE(by_query[v], q, old);
            if (!skip) ACCUMULATE(by_key[v], k, old);
        }
    }
    EACH_BLOCK_VECTOR {
        const Floats x = load_upto(value + v * LANES, left - v * LANES);
        news[v] = (skip ? x : x - by_key[v] * (f->decay * f->key_scale)) * (f->strength * f->key_scale);
        const Floats result = (by_query[v] * f->decay + news[v] * f->query_dot_key) * f->query_scale;
        store_upto(out + v * LANES, skip ? result + x * *skip : result, left - v * LANES);
    }
    const Floats decay = splat(f->decay);
    float *to = state->to;
    for (int i = 0; i < depth; i++) {
        const Floats k = splat(key[i]);
        /* When decoding, the next block comes from memory while this one is being written. */
        UNROLL for (int at = 0; at < STATE_BLOCK; at += LINE_BYTES / sizeof(float))
            __builtin_prefetch(from + (depth + i) * STATE_BLOCK + at, 0, 2);
        EACH_BLOCK_VECTOR store(to + i * STATE_BLOCK + v * LANES, FMA(k, news[v], load(from + i * STATE_BLOCK + v * LANES) * decay));
    }
}

/* A slot is [head][block of columns][key_dim][STATE_BLOCK]. `head_dim` is the keys' width. */
KERNEL void recur_head(const void *call, int task) {
    const Call *c = call;
    const Span *span = c->spans + task / c->heads;
    const int head = task % c->heads, depth = c->head_dim, blocks = ceil_div(c->value_dim, STATE_BLOCK);
    const size_t floats = depth * STATE_BLOCK, first_row = span->first_row, keys_at = c->kv_heads * depth;
    float *spare = scratch(FOR_TASK, floats * sizeof(float) + span->rows * sizeof(RowFactors));
    RowFactors *factors = (RowFactors *)(spare + floats);
    const float *queries = c->x + first_row * c->width + head / (c->heads / c->kv_heads) * depth;
    const float *values = c->x + first_row * c->width + 2 * keys_at + head * c->value_dim;
    for (int block = 0, column = 0; block < blocks; block++, column += STATE_BLOCK) {
        StatePart state = {c->states + (head * blocks + block) * floats, spare, c->heads * blocks * floats, floats};
        for (size_t row = 0; row < (size_t)span->rows; row++) {
            const float *query = queries + row * c->width, *key = query + keys_at, *value = values + row * c->width + column;
            float *out = c->out + (first_row + row) * c->out_width + head * c->value_dim + column;
            /* The next row lies too far away for the processor to foresee. */
            for (int i = 0; i < depth; i += LINE_BYTES / sizeof(float)) {
                __builtin_prefetch(query + c->width + i);
                __builtin_prefetch(key + c->width + i);
                if (i < STATE_BLOCK) __builtin_prefetch(value + c->width + i), __builtin_prefetch(out + c->out_width + i, 1);
            }
            if (!block) factors[row] = row_factors(c, first_row + row, head, query, key);
            follow(&state, c->state_slots[first_row + row]);
            if (c->skip) recur_block(&state, depth, factors + row, query, key, value, out, c->value_dim - column, c->skip + head);
            else recur_block(&state, depth, factors + row, query, key, value, out, c->value_dim - column, NULL);
        }
    }
}
