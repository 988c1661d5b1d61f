/* How a strip of quantized weights is stored, and how it is decoded. packing.py writes it.
 *
 * A strip is a header and then lines of codes, padded to whole chunks of 32 inputs.
 * The header has rows of 16 floats: each group's scales and then its offsets or, with steps, each
 * block's factors. Rows of 16 bytes follow: each group's steps, or its zero points.
 *
 * A line of 8-bit codes has a signed byte for each of four inputs in each word. Narrower codes are
 * unsigned, and a chunk of them is planes of 4, 2 and 1 bits, whichever add up to their width, lowest
 * bits first. Codes of 16 bits take two lines for each four inputs: the even ones, then the odd. */

#define CHUNK 32
#define CHUNK_LINES (CHUNK / 4)
#define STEP_BLOCK 256
#define EACH_STRIP_VECTOR UNROLL for (int v = 0; v < STRIP; v += LANES)

typedef int8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

/* The decoded scales of a segment: a run of inputs in which no scale changes. */
typedef struct {
    float scales[STRIP], offsets[STRIP];
} SegmentScales;

#ifndef FROM_FLOAT16
#define FROM_FLOAT16 from_float16
/* For finite numbers. */
INLINE Floats from_float16(const void *from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    const Words bits = __builtin_convertvector(halves, Words);
    return (Floats)((bits & 0x7fff) << 13 | bits >> 15 << 31) * 0x1p112f;
}
#endif

#ifndef FROM_BYTES
#define FROM_BYTES from_bytes
INLINE Ints from_bytes(const void *from) {
    int8_t __attribute__((vector_size(LANES))) bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, Ints);
}
#endif

/* From the top byte of each word. A subnormal is read as a normal number and then corrected, since a
 * product with a subnormal float32 is slow. */
INLINE Floats from_e4m3(Words words) {
    const Floats normal = (Floats)(((words & 0x7f000000) >> 4) + (120 << 23)), small = FMA(normal, splat(2), splat(-0x1p-6f));
    return (Floats)((Words)choose(small < normal, small, normal) | (words & 0x80000000));
}

INLINE int group_count(Format f, int depth) { return f.group ? ceil_div(depth, f.group) : 1; }
INLINE int float_rows_each(Format f) { return 1 + (f.has_offsets && !f.zero_points); }
INLINE int byte_rows_each(Format f) { return f.steps ? 1 + f.has_offsets : f.zero_points; }

INLINE size_t header_float_bytes(Format f, int depth) {
    const int count = f.steps ? ceil_div(depth, STEP_BLOCK) : group_count(f, depth);
    return (size_t)count * float_rows_each(f) * STRIP * type_bytes(f.scale_type);
}

INLINE size_t header_bytes(Format f, int depth) {
    return round_up(header_float_bytes(f, depth) + group_count(f, depth) * byte_rows_each(f) * STRIP, LINE_BYTES);
}

INLINE Floats load_floats(Type type, const char *from, size_t index) {
    if (type == FLOAT32) return load(from + 4 * index);
    if (type == FLOAT16) return (Floats)FROM_FLOAT16(from + 2 * index);
    Halves halves;
    memcpy(&halves, from + 2 * index, sizeof halves);
    return (Floats)(__builtin_convertvector(halves, Words) << 16);
}

INLINE Floats load_steps(Steps steps, const char *from) {
    const Ints bytes = (Ints)FROM_BYTES(from);
    return steps == E4M3_STEPS ? from_e4m3((Words)bytes << 24) : __builtin_convertvector(bytes, Floats);
}

/* Walks through a header, a segment at a time. */
typedef struct {
    size_t group;
    int segments_left, segments_a_group;
    size_t float_bytes;
} HeaderCursor;

INLINE HeaderCursor cursor_at(Format f, int depth, int segment, int first) {
    const int count = f.group ? f.group / segment : 1 << 30;
    return (HeaderCursor){first / count, count - first % count, count, header_float_bytes(f, depth)};
}

INLINE void next_segment(HeaderCursor *at) {
    if (!--at->segments_left) at->group++, at->segments_left = at->segments_a_group;
}

typedef struct {
    Floats scales, offsets;
} ScaleVectors;

/* From `column` on. An offset is the weight of the code `lift` above the lowest. */
INLINE ScaleVectors scales_at(const Format f, const char *header, const HeaderCursor *at, int column, float lift) {
    const size_t floats = (f.steps ? at->group >> (f.group == 16 ? 4 : 3) : at->group) * float_rows_each(f) * STRIP + column;
    const char *bytes = header + at->float_bytes + at->group * byte_rows_each(f) * STRIP + column;
    Floats scales = load_floats(f.scale_type, header, floats), offsets;
    if (f.steps) scales *= load_steps(f.steps, bytes);
    if (!f.has_offsets) return (ScaleVectors){scales};
    if (f.zero_points) offsets = -scales * __builtin_convertvector((Ints)FROM_BYTES(bytes) & 255, Floats);
    else offsets = load_floats(f.scale_type, header, floats + STRIP);
    if (f.steps) offsets *= load_steps(f.steps, bytes + STRIP);
    return (ScaleVectors){scales, lift ? (Floats)FMA(scales, splat(lift), offsets) : offsets};
}

/* Runs a statement with `known` for a format. The commonest are compiled apart, with their choices as constants. */
#define WITH_KNOWN_FORMAT(f, ...) ({ \
    const bool is_usual = (f).scale_type == FLOAT16 && !(f).zero_points && (f).steps != E4M3_STEPS; \
    if (is_usual && (f).steps && (f).has_offsets) { KNOWN(f, .steps = INT8_STEPS, .has_offsets = true); __VA_ARGS__; } \
    else if (is_usual && (f).steps) { KNOWN(f, .steps = INT8_STEPS); __VA_ARGS__; } \
    else if (is_usual && !(f).has_offsets) { KNOWN(f); __VA_ARGS__; } \
    else { const Format known = (f); __VA_ARGS__; } \
})
#define KNOWN(f, ...) const Format known = {.group = (f).group, .scale_type = FLOAT16, __VA_ARGS__}

INLINE void decode_scales_as(SegmentScales *to, const char *header, const Format f, HeaderCursor at, int count, float lift) {
    for (; count; count--, to++, next_segment(&at))
        EACH_STRIP_VECTOR {
            const ScaleVectors own = scales_at(f, header, &at, v, lift);
            store(to->scales + v, own.scales);
            if (f.has_offsets) store(to->offsets + v, own.offsets);
        }
}

/* Decodes `count` segments from the `first`. */
KERNEL void decode_scales(SegmentScales *to, const char *header, const Format *format, int depth, int first, int count,
                          int segment, float lift) {
    WITH_KNOWN_FORMAT(*format, decode_scales_as(to, header, known, cursor_at(known, depth, segment, first), count, lift));
}

/* A vector of a chunk's line-th line of unsigned codes, a byte for each. */
INLINE Words join_planes(const char *chunk, int line, const int bits) {
    if (bits == 8) return (Words)load(chunk + line * LINE_BYTES);
    Words bytes = {0};
    int done = 0;
    UNROLL for (int width = 4; width; width /= 2) {
        if (!(bits & width)) continue;
        const int fields = 8 / width, shift = done - line % fields * width;
        const Words plane = (Words)load(chunk + (done + line / fields) * LINE_BYTES);
        bytes |= (shift < 0 ? plane >> -shift : plane << shift) & (((1 << width) - 1) << done) * 0x01010101u;
        done += width;
    }
    return bytes;
}

/* A codebook's 16 levels, as `look_up` wants them, each plus `lift`. */
INLINE Words load_levels(const int8_t *levels, int lift) {
    Bytes table;
    for (size_t at = 0; at < sizeof table; at += 16) memcpy((char *)&table + at, levels, 16);
    return (Words)(table + (int8_t)lift);
}

INLINE Words look_up(Words table, Words codes) {
#ifdef SHUFFLE_BYTES
    return (Words)SHUFFLE_BYTES(table, codes);
#else
    Bytes found;
    for (size_t i = 0; i < sizeof found; i++) found[i] = ((Bytes)table)[((Bytes)codes)[i]];
    return (Words)found;
#endif
}

INLINE void widen_from(char *to, const char *from, int depth, int8_t lift, const int8_t *levels, const int bits) {
    const Words table = levels ? load_levels(levels, lift) : (Words){0};
    const int8_t change = lift - (1 << (bits - 1));
    for (; depth > 0; depth -= CHUNK, from += bits * LINE_BYTES, to += CHUNK_LINES * LINE_BYTES)
        for (int at = 0; at < LINE_BYTES; at += sizeof(Words)) {
            Words lines[CHUNK_LINES];
            UNROLL for (int line = 0; line < CHUNK_LINES; line++) lines[line] = join_planes(from + at, line, bits);
            UNROLL for (int line = 0; line < CHUNK_LINES; line++)
                store(to + line * LINE_BYTES + at, (Floats)(levels ? look_up(table, lines[line]) : (Words)((Bytes)lines[line] + change)));
        }
}

/* Turns planes into lines of bytes, each a code's signed value plus `lift`. */
KERNEL void widen(char *to, const char *from, int depth, const Format *format, int lift) {
    if (format->levels) return widen_from(to, from, depth, lift, format->levels, 4);
    UNROLL for (int bits = 2; bits < 8; bits++)
        if (format->bits == bits) widen_from(to, from, depth, lift, NULL, bits);
}
