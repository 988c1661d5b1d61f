/* The product for strips of integer codes: quantized weights, and pages of int8 KV.
 *
 * A line of such a strip has a signed byte for each of four rows in each word. The depth is cut into
 * segments in which no scale changes. An output is a running sum over each segment, in order, and a
 * running sum of those times their scales, whatever the tile's shape.
 *
 * Codes of fewer bits are the top bits of those bytes. For each 32 rows they are stored as planes
 * of 4, 2 and 1 bits, whichever add up to their width. packing.py writes them. */

#define CHUNK 32
#define CHUNK_LINES (CHUNK / 4)

/* What a product needs to know of a segment of one row of its operand. */
typedef struct {
    float scale, sum;
    int32_t start; /* cancels CODE_BIAS */
} Summary;

/* A vector of the line-th line of bytes, from planes that begin at `chunk`. */
INLINE Words join_planes(const char *chunk, int line, const int bits) {
    Words bytes = {0};
    int done = 0;
    UNROLL for (int width = 8; width; width /= 2) {
        if (!(bits & width)) continue;
        const int fields = 8 / width, shift = line % fields * width - done;
        const Words plane = (Words)load(chunk + (done + line / fields) * LINE_BYTES);
        bytes |= (shift < 0 ? plane >> -shift : plane << shift) & ((0xff00 >> width & 0xff) >> done) * 0x01010101u;
        done += width;
    }
    return bytes;
}

INLINE void widen_from(char *to, const char *from, int depth, const int bits) {
    for (; depth > 0; depth -= CHUNK, from += bits * LINE_BYTES, to += CHUNK_LINES * LINE_BYTES)
        for (int at = 0; at < LINE_BYTES; at += sizeof(Words)) {
            Words lines[CHUNK_LINES];
            UNROLL for (int line = 0; line < CHUNK_LINES; line++) lines[line] = join_planes(from + at, line, bits);
            UNROLL for (int line = 0; line < CHUNK_LINES; line++) store(to + line * LINE_BYTES + at, (Floats)lines[line]);
        }
}

/* Turns a strip of planes into one of bytes. */
KERNEL void widen(char *to, const char *from, int depth, int bits) {
    UNROLL for (int known = 2; known <= 8; known++)
        if (bits == known) widen_from(to, from, depth, known);
}

/* For x86's byte shuffles, which work within 16 bytes and give zero for an index with its top bit. */
#define TOP_BYTE_ORDER(byte) ({ \
    Words order; \
    UNROLL for (int lane = 0; lane < LANES; lane++) order[lane] = (lane % 4 * 4 + (byte)) << 24 | 0x808080; \
    order; \
})
#ifndef TOP_BYTE
#define TOP_BYTE(words, byte) ((words) >> 8 * (byte) << 24)
#endif

/* One byte of each word, times 2^24, which spares a shift. */
INLINE Floats code_floats(Words words, const int byte) {
    const Words top = byte == 0 ? words << 24 : byte == 3 ? words & 0xff000000 : (Words)TOP_BYTE(words, byte);
    return __builtin_convertvector((Ints)top, Floats);
}

/* Two bytes of each word as a pair of bfloat16, which hold them exactly. */
INLINE Words code_pairs(Words words, const int pair) {
    return (Words)code_floats(words, 2 * pair) >> 16 | (Words)code_floats(words, 2 * pair + 1);
}

#ifndef DOT_BYTES
#define CODE_BIAS 0
#define DOT_BYTES dot_bytes
/* A product of two bytes fits 16 bits, and so does the sum of two, since x is never -128. */
INLINE Ints dot_bytes(Ints sums, Words codes, Words x) {
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    const Shorts even = ((Shorts)(codes << 8) >> 8) * ((Shorts)(x << 8) >> 8);
    const Words both = (Words)(even + ((Shorts)codes >> 8) * ((Shorts)x >> 8));
    return sums + ((Ints)(both << 16) >> 16) + ((Ints)both >> 16);
}
#endif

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

/* A group has 16 scales, and then 16 offsets if any. */
INLINE size_t group_bytes(Format format) { return STRIP * (format.wide_scales ? 4 : 2) << format.has_offsets; }

INLINE Floats load_scales(Format format, const char *group, int index) {
    return format.wide_scales ? load(group + 4 * index) : (Floats)FROM_FLOAT16(group + 2 * index);
}

/* What a code of 1 is as a byte. */
INLINE float code_unit(Format format) { return 1 << (8 - format.bits); }

INLINE Words splat_word(const char *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (Words){0};
}

/* As `tile`. `bits` is 8 or 4: how the strips are stored. */
INLINE void coded_tile(const Product *p, int row, int strip, const char *ahead, size_t ahead_step,
                       const int R, const int S, const Type operand, const int bits) {
    Floats sums[TILE_ROWS][MAX_STRIPS * STRIP_VECTORS], weights[MAX_STRIPS * STRIP_VECTORS];
    float *out = p->out + row * p->out_stride + strip * STRIP;
    for (int r = 0; r < R; r++) EACH_VECTOR store(out + r * p->out_stride + v * LANES, splat(0));

    const int lines = ceil_div(p->depth, 4), segment_lines = p->segment ? p->segment / 4 : lines;
    const size_t x_stride = p->x_stride, x_step = 4 * type_bytes(operand);
    const char *x = p->x + row * x_stride, *x3 = x + 3 * x_stride, *strips[MAX_STRIPS];
    UNROLL for (int s = 0; s < S; s++) strips[s] = p->strips[strip + s];
#define SUMMARY(r) ((const Summary *)(p->summaries + (row + (r)) * x_stride))[segment]
#define CODES(v) join_planes(strips[(v) / STRIP_VECTORS] + at + (v) % STRIP_VECTORS * 4 * LANES, field, bits)
    for (int segment = 0, line = 0; line < lines; segment++) {
        EACH_ROW EACH_VECTOR sums[r][v] = (Floats)((operand == INT8 && CODE_BIAS ? SUMMARY(r).start : 0) + (Ints){0});
        for (int last = min(line + segment_lines, lines), run; line < last; line += run) {
            run = p->pages ? min(PAGE / 4, last - line) : last - line;
            size_t at = p->pages ? p->pages[line / (PAGE / 4)] * p->page_bytes : (size_t)line * 8 * bits;
            for (const size_t end = at + (size_t)run * 8 * bits; at < end; at += LINE_BYTES, ahead += ahead_step * 8 / bits) {
                UNROLL for (int s = 0; s <= S; s++) __builtin_prefetch(ahead + s * LINE_BYTES, 0, 2);
                UNROLL for (int field = 0; field < 8 / bits; field++, x += x_step, x3 += x_step) {
                    OPAQUE(x);
                    OPAQUE(x3);
                    if (operand == INT8) EACH_VECTOR {
                        const Words codes = CODES(v);
                        if (FEW_REGISTERS(R)) { OPAQUE(x); OPAQUE(x3); }
                        EACH_ROW sums[r][v] = (Floats)DOT_BYTES((Ints)sums[r][v], codes, splat_word(X(r)));
                    }
                    if (operand == FLOAT32 && R == 1) EACH_VECTOR {
                        const Words codes = CODES(v);
                        UNROLL for (int byte = 0; byte < 4; byte++)
                            ACCUMULATE(sums[0][v], splat(((const float *)x)[byte]), code_floats(codes, byte));
                    }
                    if (operand == FLOAT32 && R > 1) UNROLL for (int byte = 0; byte < 4; byte++) {
                        if (FEW_REGISTERS(R)) OPAQUE(at);
                        EACH_VECTOR weights[v] = code_floats(CODES(v), byte);
                        ADD_PRODUCTS(byte)
                    }
#ifdef DOT_PAIRS
                    if (operand == BFLOAT16) UNROLL for (int pair = 0; pair < 2; pair++) {
                        if (FEW_REGISTERS(R)) OPAQUE(at);
                        EACH_VECTOR weights[v] = (Floats)code_pairs(CODES(v), pair);
                        EACH_ROW EACH_VECTOR sums[r][v] = DOT_PAIRS(sums[r][v], splat_word(X(r) + 4 * pair), weights[v]);
                    }
#endif
                }
            }
        }
        const Format format = p->format;
        const float unit = (operand == INT8 ? 1 : 0x1p-24f) / code_unit(format);
        const size_t group = format.group ? segment * group_bytes(format) : 0;
#define SCALES(v, first) load_scales(format, p->scales[strip + (v) / STRIP_VECTORS] + group, first + (v) % STRIP_VECTORS * LANES)
#define ADD_TO_OUT(a, b) store(out + r * p->out_stride + v * LANES, FMA(a, b, load(out + r * p->out_stride + v * LANES)))
        EACH_VECTOR {
            const Floats scales = SCALES(v, 0) * unit;
            EACH_ROW {
                if (operand != INT8) ADD_TO_OUT(sums[r][v], scales);
                else ADD_TO_OUT(__builtin_convertvector((Ints)sums[r][v], Floats), scales * SUMMARY(r).scale);
            }
        }
        if (!format.has_offsets) continue;
        EACH_VECTOR weights[v] = SCALES(v, STRIP);
        for (int r = 0; r < R; r++) EACH_VECTOR ADD_TO_OUT(weights[v], splat(SUMMARY(r).sum));
    }
}

#define CODED_TILE(name, R, S, operand, bits) \
    KERNEL void name(const Product *p, int row, int strip, const char *ahead, size_t step) { \
        if (R <= TILE_ROWS && (operand == INT8 || operand == operand_type(operand))) \
            coded_tile(p, row, strip, ahead, step, R, S, operand, bits); \
    }
#define CODED_PAIR(name, R, operand, bits) \
    CODED_TILE(name, R, 1, operand, bits) CODED_TILE(wide_##name, R, TILE_STRIPS(R), operand, bits)
#define DEFINE_CODED(R, bits) \
    CODED_PAIR(float_##R##_##bits, R, FLOAT32, bits) CODED_PAIR(bfloat_##R##_##bits, R, BFLOAT16, bits) \
    CODED_PAIR(byte_##R##_##bits, R, INT8, bits)
#define NAME_PAIR(name) {name, wide_##name}
#define NAME_CODED(R, bits) \
    [R] = {NAME_PAIR(float_##R##_##bits), NAME_PAIR(bfloat_##R##_##bits), NAME_PAIR(byte_##R##_##bits)},
EACH_HEIGHT(DEFINE_CODED, 8)
static Tiles BYTE_TILES[] = {EACH_HEIGHT(NAME_CODED, 8)};
DEFINE_CODED(1, 4)
static Tiles NIBBLE_TILES[] = {NAME_CODED(1, 4)};

/* Narrow codes are first widened, once for all rows, in the task's scratch memory. */
KERNEL void multiply_codes(Product *p) {
    const int bits = p->format.bits, lines = ceil_div(p->depth, 4);
    const bool is_direct = bits == 4 && p->rows == 1;
    if (bits < 8 && !is_direct) {
        char *wide = scratch(FOR_TASK, (size_t)p->strip_count * lines * LINE_BYTES);
        for (int s = 0; s < p->strip_count; s++, wide += lines * LINE_BYTES) {
            widen(wide, p->strips[s], p->depth, bits);
            p->strips[s] = wide;
        }
    }
    cover(p, is_direct ? NIBBLE_TILES : BYTE_TILES, lines);
}

/* Rounds to bytes from -127 to 127, with zeros up to a whole vector. Gives their scale, which is not
 * finite if any value is not. */
INLINE float round_to_bytes(int8_t *bytes, const float *x, int width) {
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    Ints peaks = (Ints)splat(1e-30f);
    for (int i = 0; i < width; i += LANES) {
        const Ints sizes = (Ints)load_upto(x + i, width - i) & 0x7fffffff;
        peaks = (Ints)choose(sizes > peaks, (Floats)sizes, (Floats)peaks);
    }
    union { int32_t bits; float value; } peak = {0};
    UNROLL for (int lane = 0; lane < LANES; lane++) peak.bits = peaks[lane] > peak.bits ? peaks[lane] : peak.bits;
    const float scale = peak.value / 127;
    for (int i = 0; i < width; i += LANES) {
        const Bytes rounded = __builtin_convertvector((Ints)(load_upto(x + i, width - i) / scale + 0x1.8p23f), Bytes);
        memcpy(bytes + i, &rounded, sizeof rounded);
    }
    return scale;
}
