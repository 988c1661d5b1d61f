/* The products of bytes.h for a few rows, which read codes and headers as they are stored.
 *
 * Memory would idle during a pass that only decodes, and so few rows would not repay that pass. */

/* Takes a chunk of each strip in turn, and fetches as evenly as it reads. */
INLINE void stream_as(const Product *p, const Format f, const int R, const ByteKind kind) {
    const Words levels = kind.has_levels ? load_levels(p->format.levels, lift_of(&p->format)) : (Words){0};
    const size_t chunks = p->depth / CHUNK, chunk_bytes = kind.bits * LINE_BYTES, header_bytes = p->strips[0] - p->scales[0];
    const size_t header_step = ceil_div(header_bytes, chunks), strip_bytes = header_bytes + chunks * chunk_bytes;
    const size_t out_stride = p->out_stride;
    const float lift = kind.has_start ? 1 << (kind.bits - 1) : 0;
    const int strips = p->strip_count;
    HeaderCursor cursor = cursor_at(f, p->depth, 4 * kind.lines, 0);
    const char *x[TILE_ROWS];
    EACH_ROW x[r] = p->x + r * p->x_stride;
    for (size_t chunk = 0, at = 0; chunk < chunks; chunk++, at += chunk_bytes) {
        const size_t lead = LEAD_BYTES + (at + LEAD_BYTES < chunks * chunk_bytes ? 0 : header_bytes);
        UNROLL for (int first = 0; first < CHUNK_LINES; first += kind.lines) {
            /* Unrolled, each load reads one strip at a steady stride. As a loop it is half as fast on Zen 5. */
            UNROLL for (int s = 0; s < TILE_STRIPS(R); s++) {
                if (s && s == strips) break;
                const char *codes = p->strips[s] + at, *header = p->scales[s], *ahead = codes + lead;
                /* Or the compiler would keep an address for each line on the stack, which is much slower. */
                if (R > 1) OPAQUE(ahead);
                if (R > 1) EACH_ROW OPAQUE(x[r]);
                if (!first) __builtin_prefetch(header + strip_bytes + chunk * header_step, 0, 2);
                UNROLL for (int line = first; line < first + kind.lines; line++)
                    if (line * kind.bits / 8 < (line + 1) * kind.bits / 8) __builtin_prefetch(ahead + line * kind.bits / 8 * LINE_BYTES);

                Ints dots[TILE_ROWS][STRIP_VECTORS];
                UNROLL for (int line = 0; line < kind.lines; line++) {
                    Words line_codes[STRIP_VECTORS];
                    if (R > 4) OPAQUE(codes); /* no register is free to keep a plane for its next line */
                    EACH_STRIP_VECTOR line_codes[v / LANES] = codes_at(codes + 4 * v, first + line, levels, kind);
                    EACH_ROW {
                        const Words inputs = splat_word(x[r] + 4 * line);
                        EACH_STRIP_VECTOR ADD_LINE(dots[r][v / LANES], line_codes[v / LANES], x[r], line);
                    }
                }

                ScaleVectors weights[STRIP_VECTORS];
                EACH_STRIP_VECTOR weights[v / LANES] = scales_at(f, header, &cursor, v, lift);
                float *out = p->out + s * STRIP;
                EACH_ROW {
                    if (R > 1) OPAQUE(out);
                    const ByteSummary input = *BYTE_SUMMARY(x[r]);
                    EACH_STRIP_VECTOR add_segment(out + v, dots[r][v / LANES], weights[v / LANES], &input, f.has_offsets);
                    out += out_stride;
                }
            }
            EACH_ROW x[r] += SEGMENT_STRIDE(4 * kind.lines);
            next_segment(&cursor);
        }
    }
}

typedef void Stream(const Product *p);

#define ONE_ROW(name, ...) \
    KERNEL void name(const Product *p) { \
        const ByteKind kind = {__VA_ARGS__}; \
        if (kind.bits <= WIDEST_BYTE_VALUE) WITH_KNOWN_FORMAT(p->format, stream_as(p, known, 1, kind)); \
    }
ONE_ROW(row_of_2_by_16, 2, 4, true) ONE_ROW(row_of_3_by_16, 3, 4, true) ONE_ROW(row_of_4_by_16, 4, 4, true)
ONE_ROW(row_of_6_by_16, 6, 4, true) ONE_ROW(row_of_levels_by_16, 4, 4, true, false, true)
ONE_ROW(row_of_4, 4, 8, true) ONE_ROW(row_of_unsigned_4, 4, 8, false) ONE_ROW(row_of_5, 5, 8, true)
ONE_ROW(row_of_8, 8, 8, true, true) ONE_ROW(row_of_levels, 4, 8, true, false, true)

/* NULL for a rare format. */
INLINE Stream *one_row_for(const Format *f) {
    static Stream *const by_16[9] = {[2] = row_of_2_by_16, row_of_3_by_16, row_of_4_by_16, [6] = row_of_6_by_16};
    static Stream *const by_32[9] = {[4] = row_of_4, row_of_5, [8] = row_of_8};
    if (byte_segment(f) == 16) return f->levels ? row_of_levels_by_16 : by_16[f->bits];
    return f->levels ? row_of_levels : needs_start(f) ? by_32[f->bits] : row_of_unsigned_4;
}

#ifdef STREAMS_TILES
/* More than one row is compiled only for GGUF's commonest types, each with its whole format as a constant. */
#define STREAMED_TYPES(apply) \
    /* name, bits, group, has_offsets, steps */ \
    apply(q2_k, 2, 16, true, INT8_STEPS) apply(q3_k, 3, 16, false, INT8_STEPS) apply(q4_k, 4, 32, true, INT8_STEPS) \
    apply(q5_k, 5, 32, true, INT8_STEPS) apply(q6_k, 6, 16, false, INT8_STEPS) \
    apply(q4_0, 4, 32, false, NO_STEPS) apply(q5_0, 5, 32, false, NO_STEPS)
#define GGUF_FORMAT(width, inputs, offsets, step) \
    {.bits = width, .value_bits = width, .group = inputs, .has_offsets = offsets, .steps = step, .scale_type = FLOAT16}
#define DEFINE_STREAM(R, name, ...) \
    KERNEL void name##_##R(const Product *p) { \
        const Format f = GGUF_FORMAT(__VA_ARGS__); \
        stream_as(p, f, R, (ByteKind){f.bits, byte_segment(&f) / 4, needs_start(&f)}); \
    }
#define DEFINE_STREAMS(...) \
    DEFINE_STREAM(2, __VA_ARGS__) DEFINE_STREAM(3, __VA_ARGS__) DEFINE_STREAM(4, __VA_ARGS__) \
    DEFINE_STREAM(5, __VA_ARGS__) DEFINE_STREAM(6, __VA_ARGS__)
#define NAME_STREAMS(name, bits, group, has_offsets, steps) \
    [bits][steps] = {GGUF_FORMAT(bits, group, has_offsets, steps), {[2] = name##_2, name##_3, name##_4, name##_5, name##_6}},
STREAMED_TYPES(DEFINE_STREAMS)
static const struct {
    Format format;
    Stream *by_height[TILE_ROWS + 1];
} STREAMS[9][E4M3_STEPS + 1] = {STREAMED_TYPES(NAME_STREAMS)};

INLINE bool stream_tiles(const Product *whole) {
    const Format *f = &whole->format;
    /* A second tile decodes everything again, which only codes of one plane are cheap enough for. */
    const int tiles = tile_count(whole->rows), most_tiles = f->bits == 4 ? 2 : 1;
    if (tiles > most_tiles || memcmp(f, &STREAMS[f->bits][f->steps].format, sizeof *f)) return false;
    Product p = *whole;
    for (int t = 0; t < tiles; t++, p.x += p.rows * p.x_stride, p.out += p.rows * p.out_stride) {
        p.rows = whole->rows / tiles + (t < whole->rows % tiles);
        STREAMS[f->bits][f->steps].by_height[p.rows](&p);
    }
    return true;
}
#else
#define stream_tiles(p) false
#endif

/* Adds the product to `out`, unless it has too many rows or a rare format. */
INLINE bool stream_bytes(const Product *p) {
    if (p->rows > 1) return stream_tiles(p);
    Stream *const one_row = one_row_for(&p->format);
    if (one_row) one_row(p);
    return one_row;
}
