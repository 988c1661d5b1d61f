/* Paged attention. Keys and values are indexed by kv head and page, and a page is stored as strips, so that
 * products read it in place: keys as one strip of head_dim rows by 16 tokens, values as strips of
 * 16 tokens by 16 dimensions. Prefill and decoding are the same code. Latent attention stores only
 * keys, and turns them into values as it needs them. A page of int8 ends with its tokens' scales. */

/* Queries that share a pass over the pages. A query is one head of one token. */
#define BLOCK_QUERIES 24

/* Calls a function with the type as a constant, so that it is compiled for each. */
#define FOR_TYPE(type, function, ...) \
    ((type) == FLOAT32    ? function(__VA_ARGS__, FLOAT32) \
     : (type) == BFLOAT16 ? function(__VA_ARGS__, BFLOAT16) \
                          : function(__VA_ARGS__, INT8))

INLINE size_t page_value_bytes(const Call *c) {
    return (size_t)round_up(c->head_dim, STRIP) * PAGE * type_bytes(c->type);
}

INLINE size_t page_bytes(const Call *c) { return page_value_bytes(c) + (c->type == INT8 ? LINE_BYTES : 0); }

INLINE float *scales_of(const Call *c, const char *page) { return (float *)(page + page_value_bytes(c)); }

INLINE char *page_of(const Call *c, void *cache, int kv_head, int page) {
    return (char *)cache + kv_head * c->head_stride + page * c->page_stride;
}

INLINE size_t value_index(Type type, int token, int dimension) {
    return dimension / STRIP * STRIP * PAGE + strip_index(type, token, dimension % STRIP);
}

INLINE void rotate(float *head, const float *cos_sin, int half) {
    for (int i = 0; i < half; i += LANES) {
        int left = half - i;
        Floats cos = load_upto(cos_sin + i, left), sin = load_upto(cos_sin + half + i, left);
        Floats low = load_upto(head + i, left), high = load_upto(head + half + i, left);
        store_upto(head + i, low * cos - high * sin, left);
        store_upto(head + half + i, high * cos + low * sin, left);
    }
}

INLINE void convert_head(const Call *c, void *to, const float *head, char *page, int token, Type type) {
    if (type == INT8) scales_of(c, page)[token] = round_to_bytes(to, head, c->head_dim);
    else convert_row(type, to, head, c->head_dim);
}

INLINE void store_token(const Call *c, int row, const float *keys, const float *values, Type type) {
    const int dim = c->head_dim, padded = round_up(dim, STRIP), slot = c->slots[row];
    const size_t bytes = type_bytes(type), token = slot % PAGE;
    /* Values are read in pairs of tokens. A stale partner might be NaN, and NaN times 0 is NaN. */
    bool lone = type == BFLOAT16 && slot % 2 == 0 && (row + 1 == c->rows || c->slots[row + 1] != slot + 1);
    char *converted = scratch(FOR_TASK, padded * bytes);
    for (int head = 0; head < c->kv_heads; head++) {
        char *page = page_of(c, c->keys, head, slot / PAGE);
        convert_head(c, converted, keys + head * dim, page, token, type);
        for (size_t word = 0; word < (dim * bytes + 3) / 4; word++)
            memcpy(page + word * LINE_BYTES + token * 4, converted + word * 4, 4);
        if (c->latent) continue;

        page = page_of(c, c->values, head, slot / PAGE);
        convert_head(c, converted, values + head * dim, page, token, type);
        for (size_t i = 0; i < (size_t)dim; i++) {
            char *to = page + value_index(type, token, i) * bytes;
            memcpy(to, converted + i * bytes, bytes);
            if (lone) memset(to + bytes, 0, bytes);
        }
    }
}

/* Normalizes and rotates a row's queries and keys in place, then caches its keys and values. */
KERNEL void store_row(const void *call, int row) {
    const Call *c = call;
    const int dim = c->head_dim, rotated = c->rotated;
    float *queries = c->out + (size_t)row * c->width;
    float *keys = c->latent ? c->latents + (size_t)row * dim : queries + c->heads * dim;
    for (int head = 0; head < c->heads + (c->shares_kv ? 0 : c->kv_heads); head++) {
        float *x = head < c->heads ? queries + head * dim : keys + (head - c->heads) * dim;
        const float *gain = head < c->heads ? c->query_norm : c->key_norm;
        if (gain) rms_norm(x, x, gain, NULL, c->latent ? c->latent : dim, c->eps);
        if (c->rotary) rotate(x + c->latent, c->rotary + (size_t)c->indices[row] * rotated, rotated / 2);
    }
    for (int i = 0; c->query_scales && i < c->heads * dim; i++) queries[i] *= c->query_scales[c->indices[row]];
    if (c->shares_kv) return;
    float *values = keys + c->kv_heads * dim;
    for (int head = 0; c->value_norm && head < c->kv_heads; head++)
        rms_norm(values + head * dim, values + head * dim, c->value_norm, NULL, dim, c->eps);
    FOR_TYPE(c->type, store_token, c, row, keys, values);
}

INLINE void move_values(const Call *c, char *target, int to, const char *source, int from, Type type) {
    const size_t bytes = type_bytes(type);
    for (int i = 0; i < c->head_dim; i++)
        memcpy(target + value_index(type, to, i) * bytes, source + value_index(type, from, i) * bytes, bytes);
}

/* Copies slots `indices` to `slots`, in order. `keys` and `values` are the first of `width` layers'. */
KERNEL void move_in_layer(const void *call, int layer) {
    const Call *c = call;
    const size_t bytes = type_bytes(c->type);
    char *keys = (char *)c->keys + layer * c->layer_stride, *values = (char *)c->values + layer * c->layer_stride;
    for (int head = 0; head < c->kv_heads; head++)
        for (int row = 0; row < c->rows; row++) {
            const int from = c->indices[row], to = c->slots[row];
            char *source = page_of(c, keys, head, from / PAGE), *target = page_of(c, keys, head, to / PAGE);
            for (size_t line = 0; line < (c->head_dim * bytes + 3) / 4 * LINE_BYTES; line += LINE_BYTES)
                memcpy(target + line + to % PAGE * 4, source + line + from % PAGE * 4, 4);
            if (c->type == INT8) scales_of(c, target)[to % PAGE] = scales_of(c, source)[from % PAGE];
            if (c->latent) continue;

            source = page_of(c, values, head, from / PAGE), target = page_of(c, values, head, to / PAGE);
            FOR_TYPE(c->type, move_values, c, target, to % PAGE, source, from % PAGE);
            if (c->type == INT8) scales_of(c, target)[to % PAGE] = scales_of(c, source)[from % PAGE];
        }
}

/* Turns scores[begin:end] into weights of `type`, in place and not yet divided by their sum, which
 * it returns. Lanes follow absolute positions and the rest add zero, so `length` changes no bit.
 * A sink is an already scaled score that only adds to the sum. */
INLINE float softmax(float *scores, int begin, int end, int length, float scale, const float *sink, Type type) {
    for (int i = 0; i < begin; i++) scores[i] = -INFINITY;
    for (int i = end; i < length; i++) scores[i] = -INFINITY;
    Floats peaks = splat(-INFINITY), sums = {0};
    for (int i = 0; i < length; i += PAGE) {
        Floats best = load(scores + i);
        UNROLL for (int v = LANES; v < PAGE; v += LANES) best = MAX(best, load(scores + i + v));
        peaks = MAX(peaks, best);
    }
    float peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (int i = 0; i < length; i += LANES) {
        Floats weight = exponential((load(scores + i) - peak) * scale);
        sums += weight;
        store_as(type, scores, i, weight);
    }
    return sum_lanes(sums) + (sink ? expf(*sink - peak * scale) : 0);
}

INLINE int window_start(const Call *c, int end) { return c->window && end > c->window ? end - c->window : 0; }

/* How many later slots the query in `slot` sees. */
INLINE int slots_ahead(const Call *c, const Span *span, int slot) {
    return c->ahead ? c->ahead[span->first_row + slot - span->cached] : 0;
}

/* Scales scores, caps them, and lowers each by its distance from the `last`, which is the query's. */
INLINE void adjust(const Call *c, float *scores, int last, int head) {
    Floats distances;
    for (int lane = 0; lane < LANES; lane++) distances[lane] = last - lane;
    for (int i = 0; i <= last; i += LANES, distances -= LANES) {
        Floats score = load(scores + i) * c->scale;
        if (c->softcap) score = c->softcap * (1 - 2 / (1 + exponential(score * (2 / c->softcap))));
        store(scores + i, c->slopes ? score - c->slopes[head] * distances : score);
    }
}

/* The softmax for the query in `slot`, whose scores start at slot `origin`. A tree node sees only
 * its ancestors. Their scores are gathered where a chain would have them, so the bits are a chain's. */
INLINE float weigh(const Call *c, const Span *span, int slot, int head, float *scores, int origin, int length,
                   Type type) {
    const int trunk = span->trunk - origin, node = slot - span->trunk;
    int path[node < 0 ? 1 : node + 1], depth = 0; /* the deepest first */
    for (int at = node; at >= 0; at = c->parents[span->first_parent + at]) path[depth++] = at;
    for (int d = 0; d < depth; d++) scores[trunk + d] = scores[trunk + path[depth - 1 - d]];
    const int own_end = depth ? span->trunk + depth : slot + 1, end = own_end + slots_ahead(c, span, slot);
    const bool is_plain = !c->softcap && !c->slopes;
    if (!is_plain) adjust(c, scores, end - 1 - origin, head);
    float sum = softmax(scores, window_start(c, own_end) - origin, end - origin, length, is_plain ? c->scale : 1,
                        c->sinks ? c->sinks + head : NULL, type);
    const size_t bytes = type_bytes(type);
    for (int d = depth - 1; d >= 0 && path[depth - 1 - d] != d; d--) {
        char *weights = (char *)scores + trunk * bytes;
        memcpy(weights + path[depth - 1 - d] * bytes, weights + d * bytes, bytes);
        memset(weights + d * bytes, 0, bytes);
    }
    return sum;
}

/* Writes 16 dimensions of `depth` tokens' keys, from `first` on, as a strip of values. */
INLINE void keys_as_values(const Call *c, char *strip, const int32_t *pages, int depth, int first, Type type) {
    const size_t bytes = type_bytes(type);
    for (int token = 0; token < depth; token++) {
        const char *keys = page_of(c, c->keys, 0, pages[token / PAGE]) + first * PAGE * bytes;
        UNROLL for (int i = 0; i < STRIP; i++)
            memcpy(strip + strip_index(type, token, i) * bytes, keys + strip_index(type, i, token % PAGE) * bytes, bytes);
    }
    if (type == BFLOAT16 && depth % 2)
        for (int i = 0; i < STRIP; i++) memset(strip + strip_index(type, depth, i) * bytes, 0, bytes);
}

/* Values of int8 have a scale for each token, which is applied to its weight. A stale one may be NaN. */
INLINE void scale_weights(const Call *c, float *weights, int length, int kv_head, const int32_t *pages) {
    for (int i = 0; i < length; i += LANES) {
        const Floats scales = load(scales_of(c, page_of(c, c->values, kv_head, pages[i / PAGE])) + i % PAGE);
        const Floats weight = load(weights + i);
        store(weights + i, choose(weight == 0, weight, weight * scales));
    }
}

INLINE void multiply_cached(Product *p, Type type) {
    p->type = type == INT8 ? FLOAT32 : type;
    p->format = (Format){.bits = 8};
    if (type == INT8) cover(p, BYTE_TILES, ceil_div(p->depth, 4));
    else multiply_floats(p);
}

typedef struct {
    const Span *span;
    int kv_head, first_query, queries;
} QueryBlock;

typedef struct {
    const Call *call;
    QueryBlock *blocks;
} AttentionJob;

KERNEL void attend_block(const void *job, int index) {
    const Call *c = ((const AttentionJob *)job)->call;
    const QueryBlock b = ((const AttentionJob *)job)->blocks[index];
    const int dim = c->head_dim, padded = round_up(dim, STRIP), group = c->heads / c->kv_heads;
    const Type operand = c->type == INT8 ? FLOAT32 : operand_type(c->type);
#define TOKEN(q) ((b.first_query + (q)) / group)
#define HEAD(q) (b.kv_head * group + (b.first_query + (q)) % group)
#define ROW(q) ((size_t)b.span->first_row + TOKEN(q))
#define SLOT(q) (b.span->cached + TOKEN(q))
    const int origin = window_start(c, min(SLOT(0), b.span->trunk) + 1) / PAGE * PAGE;
    const int last = SLOT(b.queries - 1), depth = last + slots_ahead(c, b.span, last) + 1 - origin;
    const int length = round_up(depth, PAGE), stride = length | PAGE;
    const int32_t *pages = c->pages + b.span->first_page + origin / PAGE;
    const int out_dim = c->latent ? c->latent : dim;
    const size_t turned_bytes = c->latent ? strip_bytes(c->type, length) : 0;
    float *heads = scratch(FOR_TASK, b.queries * (size_t)(padded + stride) * sizeof(float) + MAX_STRIPS * turned_bytes);
    float *scores = heads + b.queries * padded, sums[BLOCK_QUERIES];
    char *turned = (char *)(scores + b.queries * stride);

    for (int q = 0; q < b.queries; q++)
        convert_row(operand, heads + q * padded, c->x + ROW(q) * c->width + HEAD(q) * dim, dim);
    Product p = {.rows = b.queries, .depth = dim, .x = (char *)heads, .x_stride = padded * sizeof(float),
                 .ahead_stride = c->page_stride, .strip_bytes = page_bytes(c), .out_stride = stride};
    for (int page = 0; page < length / PAGE; page += MAX_STRIPS) {
        p.strip_count = min(MAX_STRIPS, length / PAGE - page);
        for (int s = 0; s < p.strip_count; s++) {
            p.strips[s] = page_of(c, c->keys, b.kv_head, pages[page + s]);
            p.scales[s] = (char *)scales_of(c, p.strips[s]);
        }
        if (!c->latent) p.ahead = page_of(c, c->values, b.kv_head, pages[page]);
        p.out = scores + page * PAGE;
        multiply_cached(&p, c->type);
    }

    for (int q = 0; q < b.queries; q++) {
        float *row = scores + q * stride;
        sums[q] = operand == FLOAT32 ? weigh(c, b.span, SLOT(q), HEAD(q), row, origin, length, FLOAT32)
                                     : weigh(c, b.span, SLOT(q), HEAD(q), row, origin, length, BFLOAT16);
        if (c->type == INT8) scale_weights(c, row, length, b.kv_head, pages);
    }

    static const float ones[STRIP] = {[0 ... STRIP - 1] = 1};
    p = (Product){.rows = b.queries, .depth = depth, .x = (char *)scores,
                  .x_stride = stride * sizeof(float), .pages = c->latent ? NULL : pages,
                  .page_bytes = c->page_stride, .out_stride = padded};
    for (int strip = 0; strip * STRIP < out_dim; strip += MAX_STRIPS) {
        p.strip_count = min(MAX_STRIPS, ceil_div(out_dim, STRIP) - strip);
        for (int s = 0; s < p.strip_count; s++) {
            char *own = turned + s * turned_bytes;
            p.strips[s] = c->latent ? own : page_of(c, c->values, b.kv_head, 0) + (strip + s) * strip_bytes(c->type, PAGE);
            p.scales[s] = (const char *)ones;
            if (c->latent) FOR_TYPE(c->type, keys_as_values, c, own, pages, depth, (strip + s) * STRIP);
        }
        p.out = heads + strip * STRIP;
        multiply_cached(&p, c->type);
    }
    for (int q = 0; q < b.queries; q++) {
        float *out = c->out + ROW(q) * c->out_width + HEAD(q) * out_dim;
        for (int i = 0; i < out_dim; i += LANES)
            store_upto(out + i, load(heads + q * padded + i) * (1 / sums[q]), out_dim - i);
    }
}

/* Here `rows` counts spans. */
KERNEL void attend(const Call *c) {
    const int group = c->heads / c->kv_heads;
    int count = 0;
    for (int i = 0; i < c->rows; i++) count += c->kv_heads * ceil_div(c->spans[i].rows * group, BLOCK_QUERIES);
    AttentionJob job = {c, scratch(FOR_JOB, count * sizeof(QueryBlock))};
    QueryBlock *block = job.blocks;
    /* Heads go outermost, so that a thread finds a prefix that sequences share still in its cache. */
    for (int head = 0; head < c->kv_heads; head++)
        for (const Span *span = c->spans; span < c->spans + c->rows; span++)
            for (int first = 0; first < span->rows * group; first += BLOCK_QUERIES)
                *block++ = (QueryBlock){span, head, first, min(BLOCK_QUERIES, span->rows * group - first)};
    pool_run(attend_block, &job, count);
}
