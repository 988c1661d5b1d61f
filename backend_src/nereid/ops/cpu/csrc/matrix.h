/* A weight as it lies in memory, and a row of inputs as a product with it takes them. */

INLINE size_t strip_bytes(Type type, int depth) {
    return (size_t)round_up(depth, 2) * STRIP * type_bytes(type);
}

/* Inputs that share a scale as 16-bit integers, so an outlier coarsens only these. Their length as a
 * vector is under 2^15, and packing.py keeps their weights' under 2^16, so no dot product overflows.
 * Inputs over about 1e19 overflow that length, and give NaN. */
#define SHORT_SEGMENT 256
#define SHORT_LENGTH 32700

typedef struct {
    Type operand;
    int depth, segment;
    size_t scale_bytes, strip_bytes;
    size_t value_bytes, operand_stride; /* a row of the operand has its values, then its summaries */
} Layout;

INLINE Layout layout_of(const Call *c) {
    const Format format = c->format;
    Layout l = {operand_type(c->type), c->inputs, .strip_bytes = strip_bytes(c->type, c->inputs)};
    size_t summary_bytes = 0;
    if (format.bits) {
        if (HAS_SHORTS && (c->int8_activations || c->type == BFLOAT16)) l.operand = INT16;
        if (c->int8_activations && format.value_bits <= WIDEST_BYTE_VALUE) l.operand = INT8;
        if (format.is_float) l.operand = FLOAT32;
        l.depth = round_up(c->inputs, CHUNK);
        l.segment = format.group ?: l.operand == INT16 ? SHORT_SEGMENT : l.depth;
        l.scale_bytes = header_bytes(format, l.depth);
        l.strip_bytes = l.scale_bytes + (size_t)l.depth / CHUNK * format.bits * LINE_BYTES;
        summary_bytes = ceil_div(l.depth, l.segment) * sizeof(Summary);
    }
    l.value_bytes = round_up(l.depth * type_bytes(l.operand), LINE_BYTES);
    if (l.operand == INT8) summary_bytes = l.depth / byte_segment(&format) * sizeof(ByteSummary);
    /* The spare line keeps rows of a power-of-two width out of each other's cache sets. */
    l.operand_stride = round_up(l.value_bytes + summary_bytes, LINE_BYTES) | LINE_BYTES;
    return l;
}

#ifdef ADD_SHORTS
INLINE void stage_shorts(const Call *c, const Layout *l, int16_t *shorts, Summary *summary, const float *x) {
    for (int first = 0, width = c->inputs; first < l->depth; first += l->segment) {
        const float scale = sqrtf(sum_of_squares(x + first, min(l->segment, width - first)) + 1e-30f) / SHORT_LENGTH;
        Floats sums = {0};
        for (int at = first; at < min(first + l->segment, l->depth); at += LANES) {
            const Floats rounded = load_upto(x + at, width - at) / scale + 0x1.8p23f - 0x1.8p23f;
            STORE_SHORTS(shorts + at, __builtin_convertvector(rounded, Ints));
            sums += rounded;
        }
        *summary++ = (Summary){scale, c->format.has_offsets ? scale * sum_lanes(sums) : 0};
    }
}
#endif

INLINE void stage(const Call *c, const Layout *l, char *operand, const float *x) {
    if (l->operand == INT8) return stage_bytes(&c->format, operand, x, c->inputs);
    const size_t used = c->inputs * type_bytes(l->operand);
    Summary *summary = (Summary *)(operand + l->value_bytes);
    memset(operand + used, 0, l->value_bytes - used);
#ifdef ADD_SHORTS
    if (l->operand == INT16) return stage_shorts(c, l, (int16_t *)operand, summary, x);
#endif
    convert_row(l->operand, operand, x, c->inputs);
    for (int first = 0; c->format.has_offsets && first < l->depth; first += l->segment) {
        Floats sums = {0};
        for (int i = first; i < min(first + l->segment, c->inputs); i += LANES) sums += load_upto(x + i, c->inputs - i);
        summary++->sum = sum_lanes(sums);
    }
}

INLINE void read_floats(const Call *c, float *out, const void *strip, int column) {
    for (int i = 0; i < c->inputs; i++) {
        const size_t from = strip_index(c->type, i, column);
        const uint32_t bits =
            c->type == FLOAT32 ? ((const uint32_t *)strip)[from] : (uint32_t)((const uint16_t *)strip)[from] << 16;
        memcpy(out + i, &bits, sizeof bits);
    }
}

INLINE void read_codes(const Call *c, float *out, const char *strip, const char *header, int column) {
    const Format *f = &c->format;
    const int depth = round_up(c->inputs, CHUNK), lift = f->has_offsets ? 1 << (f->bits - 1) : 0;
    _Alignas(64) char widened[CHUNK_LINES * LINE_BYTES];
    SegmentScales own;
    for (int first = 0; first < c->inputs; first += STRIP) {
        const char *chunk = strip + first / CHUNK * f->bits * LINE_BYTES;
        if (first % CHUNK == 0 && f->bits < 8) widen(widened, chunk, CHUNK, f, 0);
        decode_scales(&own, header, f, depth, first / STRIP, 1, STRIP, 0);
        for (int i = first; i < min(first + STRIP, c->inputs); i++) {
            const int8_t code = (f->bits < 8 ? widened : chunk)[strip_index(INT8, i % CHUNK, column)];
            const float value = f->is_float ? from_e4m3(((uint32_t)code << 24) + (Words){0})[0] : code + lift;
            out[i] = value * own.scales[column] + (f->has_offsets ? own.offsets[column] : 0);
        }
    }
}

INLINE void read_shorts(const Call *c, float *out, const int16_t *strip, const float *scales, int column) {
    for (int i = 0; i < c->inputs; i++)
        out[i] = strip[strip_index(INT16, (i & ~3) + i % 2 * 2 + i / 2 % 2, column)] * scales[column];
}

/* Reading embeddings from the packed form lets a tied output layer share their memory. */
KERNEL void lookup_row(const void *call, int row) {
    const Call *c = call;
    const Layout l = layout_of(c);
    const int id = c->indices[row], width = c->inputs;
    const char *strip = (const char *)c->weight + id / STRIP * l.strip_bytes;
    float *out = c->out + (size_t)row * width;
    if (c->format.bits == 16) read_shorts(c, out, (const int16_t *)(strip + l.scale_bytes), (const float *)strip, id % STRIP);
    else if (c->format.bits) read_codes(c, out, strip + l.scale_bytes, strip, id % STRIP);
    else read_floats(c, out, strip, id % STRIP);
    for (int i = 0; i < width; i += LANES) {
        Floats value = load_upto(out + i, width - i) * c->scale;
        if (c->residual) value += load_upto(c->residual + (size_t)row * width + i, width - i);
        store_upto(out + i, value, width - i);
    }
}
