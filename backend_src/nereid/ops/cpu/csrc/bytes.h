/* The product of codes with inputs that are rounded to bytes.
 *
 * Each segment's dot product is an exact integer. An output is a running sum of those times their
 * scales, in order, so it has the same bits whatever the tile, and whichever instructions multiply.
 *
 * Instructions mostly take one side as unsigned. So they get each value plus a `lift`, and a dot
 * product starts from minus the lift times the inputs' sum. */

/* A row of the operand has each segment's bytes, and then this. */
typedef struct {
    float scale, sum;
    int32_t start;
} ByteSummary;

#define SEGMENT_STRIDE(inputs) ((inputs) + sizeof(ByteSummary))
/* Inputs that are decoded at once: few enough to stay in the nearest cache while all rows pass. */
#define DECODED_INPUTS 512

#ifdef BYTE_PAIRS
/* Sums are kept in 16 bits for a whole segment. They may wrap on the way, but not in the end. */
#define WIDEST_BYTE_VALUE 6
#define FIRST_DOTS(codes, x) BYTE_PAIRS(codes, x)
#define FINISH_DOTS(dots) SUM_PAIRS(dots)
#else
#define WIDEST_BYTE_VALUE 8
#define FINISH_DOTS(dots) (dots)
#ifndef DOT_BYTES
#define FULL_BYTE_LIFT 0
#define DOT_BYTES dot_bytes
/* A product of two bytes fits 16 bits, and so does the sum of two, since x is never -128. */
INLINE Ints dot_bytes(Ints sums, Words codes, Words x) {
    const Shorts even = ((Shorts)(codes << 8) >> 8) * ((Shorts)(x << 8) >> 8);
    const Words both = (Words)(even + ((Shorts)codes >> 8) * ((Shorts)x >> 8));
    return sums + ((Ints)(both << 16) >> 16) + ((Ints)both >> 16);
}
#endif
#define FIRST_DOTS(codes, x) DOT_BYTES((Ints){0}, codes, x)
#define ADD_DOTS(dots, codes, x) (dots = (Ints)DOT_BYTES(dots, codes, x))
#endif
#ifndef FULL_BYTE_LIFT
#define FULL_BYTE_LIFT 128
#endif

INLINE int lift_of(const Format *f) { return f->value_bits == 8 ? FULL_BYTE_LIFT : 1 << (f->value_bits - 1); }
INLINE int byte_segment(const Format *f) { return f->group == 16 || f->value_bits == 6 ? 16 : CHUNK; }
/* Unsigned 4-bit codes need no start: their sums are small, and their offset is that of the lowest. */
INLINE bool needs_start(const Format *f) { return !(f->bits == 4 && f->has_offsets && f->group != 16); }

INLINE void stage_bytes(const Format *format, char *operand, const float *x, int width) {
    const int segment = byte_segment(format), lift = lift_of(format);
    for (int first = 0; first < width; first += CHUNK) {
        int8_t bytes[CHUNK] = {0};
        const float scale = first + CHUNK <= width ? round_to_bytes(bytes, x + first, CHUNK)
                                                   : round_to_bytes(bytes, x + first, width - first);
        for (int at = 0; at < CHUNK; at += segment, operand += SEGMENT_STRIDE(segment)) {
            /* The sums of the first two and of the last two inputs of each four. */
            int16_t __attribute__((vector_size(16))) pairs = {0}, some;
            for (int part = 0; part < segment; part += sizeof some) {
                memcpy(&some, bytes + at + part, sizeof some);
                memcpy(operand + part, &some, sizeof some);
                pairs += (some << 8 >> 8) + (some >> 8);
            }
            const int low = pairs[0] + pairs[2] + pairs[4] + pairs[6], high = pairs[1] + pairs[3] + pairs[5] + pairs[7];
            ByteSummary summary = {scale, scale * (low + high), -lift * (low + high)};
#ifdef BYTE_PAIRS
            summary.start = (uint16_t)(-lift * low) | (uint32_t)(-lift * high) << 16;
#endif
            memcpy(operand + segment, &summary, sizeof summary);
        }
    }
}

/* How a tile finds its codes. */
typedef struct {
    int bits;  /* as they are stored: 8 if they have been widened */
    int lines; /* in a segment */
    bool has_start, is_signed, has_levels;
} ByteKind;

INLINE Words codes_at(const char *chunk, int line, Words levels, const ByteKind kind) {
    const Words codes = join_planes(chunk, line, kind.bits);
    return kind.has_levels ? look_up(levels, codes) : kind.is_signed ? codes ^ FULL_BYTE_LIFT * 0x01010101u : codes;
}

#define BYTE_SUMMARY(x) ((const ByteSummary *)((x) + 4 * kind.lines))
#define ADD_LINE(dots, codes, x, line) ({ \
    if (!(line) && kind.has_start) dots = BYTE_SUMMARY(x)->start + (Ints){0}; \
    if ((line) || kind.has_start) ADD_DOTS(dots, codes, inputs); \
    else dots = (Ints)FIRST_DOTS(codes, inputs); \
})

/* Adds a segment to an output. Every tile must do it in just this way. */
INLINE void add_segment(float *out, Ints dots, ScaleVectors weight, const ByteSummary *input, bool has_offsets) {
    const Floats sum = FMA(__builtin_convertvector((Ints)FINISH_DOTS(dots), Floats), weight.scales * input->scale, load(out));
    store(out, has_offsets ? (Floats)FMA(weight.offsets, splat(input->sum), sum) : sum);
}

/* As `tile`, but it adds to `out`. Its codes are bytes, and `scales` are SegmentScales. */
INLINE void byte_tile(const Product *p, int row, int strip, const char *ahead, size_t ahead_step, const int R, const int S,
                      const ByteKind kind) {
    Ints dots[TILE_ROWS][MAX_STRIPS * STRIP_VECTORS];
    Words codes[MAX_STRIPS * STRIP_VECTORS];
    const size_t ahead_stride = p->ahead_stride, out_stride = p->out_stride, strip_stride = p->strips[1] - p->strips[0];
    size_t x_stride = p->x_stride;
    const char *x = p->x + row * x_stride, *x3 = x + 3 * x_stride, *lines = p->strips[strip];
    const SegmentScales *scales = (const SegmentScales *)p->scales[strip];
    const bool has_offsets = !kind.has_start || p->format.has_offsets;
    float *const first_out = p->out + row * out_stride + strip * STRIP;
    for (const char *end = lines + p->depth * STRIP; lines < end; lines += kind.lines * LINE_BYTES, scales++) {
        UNROLL for (int line = 0; line < kind.lines; line++) {
            FETCH_AHEAD();
            ahead += ahead_step;
            OPAQUE(ahead);
            OPAQUE(x);
            OPAQUE(x_stride);
            if (R > 3) OPAQUE(x3);
            EACH_VECTOR codes[v] = codes_at(lines + v / STRIP_VECTORS * strip_stride + v % STRIP_VECTORS * 4 * LANES, line, (Words){0}, kind);
            EACH_ROW {
                const Words inputs = splat_word(X(r) + 4 * line);
                EACH_VECTOR ADD_LINE(dots[r][v], codes[v], X(r), line);
            }
        }
#define ADD_SEGMENTS(has_offsets) { \
    float *out = first_out; \
    EACH_ROW { \
        /* Or the compiler would keep scales and addresses in registers that the sums need. */ \
        OPAQUE(out); \
        OPAQUE(scales); \
        OPAQUE(x_stride); \
        const ByteSummary input = *BYTE_SUMMARY(X(r)); \
        EACH_VECTOR { \
            const SegmentScales *own = scales + v / STRIP_VECTORS * (DECODED_INPUTS / 16); \
            const int column = v % STRIP_VECTORS * LANES; \
            const ScaleVectors weight = {load(own->scales + column), load(own->offsets + column)}; \
            add_segment(out + v * LANES, dots[r][v], weight, &input, has_offsets); \
        } \
        out += out_stride; \
    } \
}
        /* One branch for the tile, not one for each output. */
        if (has_offsets) ADD_SEGMENTS(true) else ADD_SEGMENTS(false)
        x += SEGMENT_STRIDE(4 * kind.lines), x3 += SEGMENT_STRIDE(4 * kind.lines);
    }
}

#define BYTE_TILE(name, R, S, ...) \
    KERNEL void name(const Product *p, int row, int strip, const char *ahead, size_t step) { \
        const ByteKind kind = {__VA_ARGS__}; \
        if (R <= TILE_ROWS && (!kind.is_signed || WIDEST_BYTE_VALUE == 8)) byte_tile(p, row, strip, ahead, step, R, S, kind); \
    }
#define BYTE_PAIR(name, R, ...) BYTE_TILE(name, R, 1, __VA_ARGS__) BYTE_TILE(wide_##name, R, TILE_STRIPS(R), __VA_ARGS__)
#define DEFINE_LIFTED(R, lines) BYTE_PAIR(lifted_##lines##_##R, R, 8, lines, true)
#define DEFINE_SIGNED(R, lines) BYTE_PAIR(signed_##lines##_##R, R, 8, lines, true, true)
#define DEFINE_UNSIGNED(R, lines) BYTE_PAIR(unsigned_##lines##_##R, R, 8, lines, false)
EACH_HEIGHT(DEFINE_LIFTED, 4) EACH_HEIGHT(DEFINE_LIFTED, 8)
EACH_HEIGHT(DEFINE_SIGNED, 4) EACH_HEIGHT(DEFINE_SIGNED, 8)
EACH_HEIGHT(DEFINE_UNSIGNED, 8)
#define NAME_BYTE_TILES(R, name) [R] = {[INT8] = NAME_PAIR(name##_##R)},
#define ANY_HEIGHT(name) ({ static Tiles tiles[] = {EACH_HEIGHT(NAME_BYTE_TILES, name)}; tiles; })

#include "streamed_bytes.h"

/* `scales` are the strips' headers. */
KERNEL void multiply_bytes(const Product *whole) {
    const Format *f = &whole->format;
    const int segment = byte_segment(f), code_bytes = f->bits * LINE_BYTES / CHUNK; /* for each input */
    memset(whole->out, 0, whole->rows * whole->out_stride * sizeof(float));
    if (stream_bytes(whole)) return;

    const bool in_place = f->bits == 8;
    Tiles *const tiles = in_place        ? (segment == 16 ? ANY_HEIGHT(signed_4) : ANY_HEIGHT(signed_8))
                         : segment == 16 ? ANY_HEIGHT(lifted_4)
                                         : (needs_start(f) ? ANY_HEIGHT(lifted_8) : ANY_HEIGHT(unsigned_8));
    _Alignas(64) SegmentScales scales[MAX_STRIPS][DECODED_INPUTS / 16];
    _Alignas(64) char widened[MAX_STRIPS][DECODED_INPUTS * STRIP];
    Product p = *whole;
    for (int first = 0; first < whole->depth; first += DECODED_INPUTS) {
        p.depth = min(DECODED_INPUTS, whole->depth - first);
        p.x = whole->x + first / segment * SEGMENT_STRIDE(segment);
        p.ahead = whole->ahead + whole->strip_bytes * first / whole->depth;
        p.strip_bytes = whole->strip_bytes * p.depth / whole->depth;
        for (int s = 0; s < p.strip_count; s++) {
            const char *codes = whole->strips[s] + first * code_bytes;
            if (!in_place) widen(widened[s], codes, p.depth, f, lift_of(f));
            decode_scales(scales[s], whole->scales[s], f, whole->depth, first / segment, p.depth / segment, segment,
                          needs_start(f) ? 1 << (f->bits - 1) : 0);
            p.strips[s] = in_place ? codes : widened[s];
            p.scales[s] = (const char *)scales[s];
        }
        cover(&p, tiles, p.depth / 4);
    }
}
