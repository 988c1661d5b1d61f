/* The product of integer codes with floats or 16-bit integers: for quantized weights whose inputs are
 * not rounded to bytes, for 16-bit weights, and for pages of int8 KV.
 *
 * The depth is cut into segments in which no scale changes. An output is a running sum over each
 * segment, in order, and a running sum of those times their scales, whatever the tile's shape. */

/* What a product needs to know of a segment of one row of its operand. */
typedef struct {
    float scale, sum;
} Summary;

/* For x86's byte shuffles, which work within 16 bytes and give zero for an index with its top bit. */
#define TO_TOP(byte) (byte) << 24 | 0x808080
#define FOUR_TO_TOP(byte) TO_TOP(byte), TO_TOP(byte + 4), TO_TOP(byte + 8), TO_TOP(byte + 12)
#define ORDER(byte) {FOUR_TO_TOP(byte), FOUR_TO_TOP(byte), FOUR_TO_TOP(byte), FOUR_TO_TOP(byte)}
#ifdef SHUFFLE_BYTES
static const _Alignas(64) uint32_t TOP_BYTE_ORDERS[4][16] = {ORDER(0), ORDER(1), ORDER(2), ORDER(3)};
#define TOP_BYTE(words, byte) (Words)SHUFFLE_BYTES(words, load(TOP_BYTE_ORDERS[byte]))
#else
#define TOP_BYTE(words, byte) ((words) >> 8 * (byte) << 24)
#endif

/* One byte of each word, times 2^24, which spares a shift. */
INLINE Floats code_floats(Words words, int byte) {
    const bool is_top = __builtin_constant_p(byte) && byte == 3;
    return __builtin_convertvector((Ints)(is_top ? words & 0xff000000 : TOP_BYTE(words, byte)), Floats);
}

/* What the k-th word of x multiplies: one code, or two as integers or bfloat16, which holds them exactly. */
INLINE Floats weight_words(Words codes, int k, const Type operand) {
    if (operand == INT16) return (Floats)((k ? (Shorts)codes : (Shorts)(codes << 8)) >> 8);
    if (operand == FLOAT32) return code_floats(codes, k);
    return (Floats)((Words)code_floats(codes, 2 * k) >> 16 | (Words)code_floats(codes, 2 * k + 1));
}

/* The field-th line of signed bytes in a stored line. A 4-bit code becomes 16 times its value. */
INLINE Words signed_codes(const char *line, int field, const int bits) {
    const Words words = (Words)load(line);
    return bits == 8 ? words : (field ? words ^ 0x88888888 : (words ^ 0x88888888) << 4) & 0xf0f0f0f0;
}

/* A word of x is a float32, or a pair of bfloat16 or of integers. The sums of integers are integers. */
#ifdef ADD_SHORTS
#define HAS_SHORTS true
#define ADD_WORD(sum, x, weights) \
    ({ if (operand == INT16) ADD_SHORTS(sum, x, weights); else ACCUMULATE(sum, (Floats)(x), weights); })
#elif !defined(DOT_PAIRS)
#define HAS_SHORTS false
#define ADD_WORD(sum, x, weights) ACCUMULATE(sum, (Floats)(x), weights)
#else
#define HAS_SHORTS false
#define ADD_WORD(sum, x, weights) \
    (sum = operand == FLOAT32 ? FMA((Floats)(x), weights, sum) : DOT_PAIRS(sum, x, weights))
#endif

/* Beside the sums of several rows, no register is free to keep what has been read. */
#define READ_AGAIN() ({ OPAQUE(x); OPAQUE(at); if (R > 3) OPAQUE(x3); })

/* As `tile`. `bits` is 16, 8 or 4: how the strips are stored. Scales are SegmentScales. */
INLINE void coded_tile(const Product *p, int row, int strip, const char *ahead, size_t ahead_step,
                       const int R, const int S, const Type operand, const int bits) {
    Floats sums[TILE_ROWS][MAX_STRIPS * STRIP_VECTORS], weights[MAX_STRIPS * STRIP_VECTORS];
    float *out = p->out + row * p->out_stride + strip * STRIP;
    for (int r = 0; r < R; r++) EACH_VECTOR store(out + r * p->out_stride + v * LANES, splat(0));

    const int lines = ceil_div(p->depth, 4), segment_lines = p->segment ? p->segment / 4 : lines;
    const size_t ahead_stride = p->ahead_stride, x_stride = p->x_stride;
    const char *x = p->x + row * x_stride, *x3 = x + 3 * x_stride, *strips[MAX_STRIPS];
    UNROLL for (int s = 0; s < S; s++) strips[s] = p->strips[strip + s];
#define SUMMARY(r) ((const Summary *)(p->summaries + (row + (r)) * x_stride))[segment]
#define CODES(v) signed_codes(strips[(v) / STRIP_VECTORS] + at + (v) % STRIP_VECTORS * 4 * LANES, field, bits)
#define ADD_CODES(k) { \
        READ_AGAIN(); \
        EACH_VECTOR weights[v] = weight_words(CODES(v), k, operand); \
        EACH_ROW { \
            const Words value = splat_word(X(r)); \
            EACH_VECTOR ADD_WORD(sums[r][v], value, weights[v]); \
        } \
        x += 4, x3 += 4; \
    }
    for (int segment = 0, line = 0; line < lines; segment++) {
        EACH_ROW EACH_VECTOR sums[r][v] = splat(0);
        for (int last = min(line + segment_lines, lines), run; line < last; line += run) {
            run = p->pages ? min(PAGE / 4, last - line) : last - line;
            size_t at = p->pages ? p->pages[line / (PAGE / 4)] * p->page_bytes : (size_t)line * 8 * bits;
            for (const size_t end = at + (size_t)run * 8 * bits; at < end; at += LINE_BYTES, ahead += ahead_step) {
                FETCH_AHEAD();
                if (bits == 16) {
                    OPAQUE(x);
                    OPAQUE(x3);
                    UNROLL for (int k = 0; k < 2; k++) {
                        EACH_VECTOR weights[v] = load(strips[v / STRIP_VECTORS] + at + k * LINE_BYTES + v % STRIP_VECTORS * 4 * LANES);
                        EACH_ROW {
                            const Words value = splat_word(X(r) + 4 * k);
                            EACH_VECTOR ADD_WORD(sums[r][v], value, weights[v]);
                        }
                    }
                    x += 8, x3 += 8, at += LINE_BYTES, ahead += ahead_step;
                    FETCH_AHEAD();
                } else UNROLL for (int field = 0; field < 8 / bits; field++) {
                    if (R == 1) {
                        /* Four vectors at a time leave registers for their codes. */
                        UNROLL for (int first = 0; first < S * STRIP_VECTORS; first += 4) {
#define FOUR_VECTORS UNROLL for (int v = first; v < first + 4; v++) if (v < S * STRIP_VECTORS)
                            Words codes[MAX_STRIPS * STRIP_VECTORS];
                            FOUR_VECTORS codes[v] = CODES(v);
                            UNROLL for (int k = 0; k < (int)type_bytes(operand); k++) FOUR_VECTORS
                                ADD_WORD(sums[0][v], splat_word(x + 4 * k), weight_words(codes[v], k, operand));
                            OPAQUE(x);
                        }
                        x += 4 * type_bytes(operand);
                    } else {
                        if (operand == INT16) { ADD_CODES(0) ADD_CODES(1) }
                        else _Pragma("GCC unroll 1") for (size_t k = 0; k < type_bytes(operand); k++) ADD_CODES(k)
                    }
                }
            }
        }
        const float unit = (operand == INT16 ? 1 : 0x1p-24f) / (bits == 4 ? 16 : 1);
        const size_t group = p->format.group ? segment * sizeof(SegmentScales) : 0;
#define SCALES(v, first) load((const float *)(p->scales[strip + (v) / STRIP_VECTORS] + group) + first + (v) % STRIP_VECTORS * LANES)
#define ADD_TO_OUT(a, b) store(out + r * p->out_stride + v * LANES, FMA(a, b, load(out + r * p->out_stride + v * LANES)))
        EACH_VECTOR {
            const Floats scales = SCALES(v, 0) * unit;
            EACH_ROW {
                if (operand != INT16) ADD_TO_OUT(sums[r][v], scales);
                else ADD_TO_OUT(__builtin_convertvector((Ints)sums[r][v], Floats), scales * SUMMARY(r).scale);
            }
        }
        if (!p->format.has_offsets) continue;
        EACH_VECTOR weights[v] = SCALES(v, STRIP);
        for (int r = 0; r < R; r++) EACH_VECTOR ADD_TO_OUT(weights[v], splat(SUMMARY(r).sum));
    }
}

#define CODED_TILE(name, R, S, operand, bits) \
    KERNEL void name(const Product *p, int row, int strip, const char *ahead, size_t step) { \
        if (R <= TILE_ROWS && (operand == INT16 ? HAS_SHORTS : operand == operand_type(operand))) \
            coded_tile(p, row, strip, ahead, step, R, S, operand, bits); \
    }
#define CODED_PAIR(name, R, operand, bits) \
    CODED_TILE(name, R, 1, operand, bits) CODED_TILE(wide_##name, R, TILE_STRIPS(R), operand, bits)
#define DEFINE_CODED(R, bits) \
    CODED_PAIR(float_##R##_##bits, R, FLOAT32, bits) CODED_PAIR(bfloat_##R##_##bits, R, BFLOAT16, bits) \
    CODED_PAIR(short_##R##_##bits, R, INT16, bits)
#define NAME_CODED(R, bits) \
    [R] = {NAME_PAIR(float_##R##_##bits), NAME_PAIR(bfloat_##R##_##bits), [INT16] = NAME_PAIR(short_##R##_##bits)},
EACH_HEIGHT(DEFINE_CODED, 8)
static Tiles BYTE_TILES[] = {EACH_HEIGHT(NAME_CODED, 8)};
DEFINE_CODED(1, 4)
static Tiles NIBBLE_TILES[] = {NAME_CODED(1, 4)};
#define DEFINE_SHORT(R, unused) CODED_PAIR(short_##R##_16, R, INT16, 16)
#define NAME_SHORT(R, unused) [R] = {[INT16] = NAME_PAIR(short_##R##_16)},
EACH_HEIGHT(DEFINE_SHORT, )
static Tiles SHORT_TILES[] = {EACH_HEIGHT(NAME_SHORT, )};

/* Turns lines of bytes into lines of `type`, times 2^24 if that is a float. */
INLINE void expand(char *to, const char *from, int lines, const Type type) {
    for (; lines; lines--, from += LINE_BYTES, to += type_bytes(type) * LINE_BYTES)
        UNROLL for (int at = 0; at < LINE_BYTES; at += sizeof(Words))
            UNROLL for (int k = 0; k < (int)type_bytes(type); k++)
                store(to + k * LINE_BYTES + at, weight_words((Words)load(from + at), k, type));
}

/* With many rows, the codes are expanded once: to 16-bit codes, or for product.h's tiles if there is
 * one segment. Those take the same steps in the same order. */
#define MANY_ROWS (3 * TILE_ROWS + 1)

KERNEL void multiply_expanded(Product *p, char *room, int lines) {
    if (operand_type(BFLOAT16) == p->type) p->type = BFLOAT16; /* half the size, and as exact */
    for (int s = 0; s < p->strip_count; s++, room += lines * LINE_BYTES * type_bytes(p->type)) {
        if (p->type == FLOAT32) expand(room, p->strips[s], lines, FLOAT32);
        else if (p->type == INT16) expand(room, p->strips[s], lines, INT16);
        else expand(room, p->strips[s], lines, BFLOAT16);
        p->strips[s] = room;
    }
    if (p->type == INT16) return cover(p, SHORT_TILES, 2 * lines);
    multiply_floats(p);
    for (int i = 0; i < p->strip_count * STRIP; i += LANES) {
        const Floats scales = load((const float *)p->scales[i / STRIP] + i % STRIP) * 0x1p-24f;
        for (float *out = p->out + i; out < p->out + p->rows * p->out_stride; out += p->out_stride)
            store(out, FMA(load(out), scales, splat(0)));
    }
}

/* Whether tiles read a weight as it is stored. */
INLINE bool reads_in_place(const Format *f, int rows) {
    return !f->is_float && (f->bits % 8 == 0 || (f->bits == 4 && !f->levels && rows == 1));
}

/* Float codes are no integers, so they become float32 weights, with their scales applied. */
KERNEL void multiply_e4m3(Product *p, char *room) {
    for (int s = 0; s < p->strip_count; s++) {
        const SegmentScales *scales = (const SegmentScales *)p->scales[s];
        const char *codes = p->strips[s];
        p->strips[s] = room;
        for (int first = 0; first < p->depth; first += p->segment, scales++)
            for (int i = first; i < min(first + p->segment, p->depth); i += 4, codes += LINE_BYTES, room += 4 * LINE_BYTES)
                EACH_STRIP_VECTOR UNROLL for (int k = 0; k < 4; k++)
                    store(room + k * LINE_BYTES + 4 * v, from_e4m3((Words)load(codes + 4 * v) << 8 * (3 - k)) * load(scales->scales + v));
    }
    multiply_floats(p);
}

/* For weights: `scales` are the strips' headers. Narrow codes are first widened, once for all rows. */
KERNEL void multiply_codes(Product *p) {
    const Format *f = &p->format;
    const int lines = p->depth / 4, segments = group_count(*f, p->depth);
    if (f->bits == 16) return cover(p, SHORT_TILES, 2 * lines);
    const bool is_plain = p->segment == p->depth && p->type != INT16 && !f->has_offsets;
    const bool expands = f->is_float || (p->rows >= MANY_ROWS && (is_plain || p->type == INT16));
    const size_t bytes = segments * sizeof(SegmentScales) + (size_t)lines * LINE_BYTES * (1 + expands * type_bytes(p->type));
    char *room = scratch(FOR_TASK, p->strip_count * bytes);
    for (int s = 0; s < p->strip_count; s++, room += segments * sizeof(SegmentScales)) {
        decode_scales((SegmentScales *)room, p->scales[s], f, p->depth, 0, segments, p->segment, 1 << (f->bits - 1));
        p->scales[s] = room;
    }
    if (f->is_float) return multiply_e4m3(p, room);
    if (f->bits == 4 && reads_in_place(f, p->rows)) return cover(p, NIBBLE_TILES, lines / 2);
    for (int s = 0; f->bits < 8 && s < p->strip_count; s++, room += lines * LINE_BYTES) {
        widen(room, p->strips[s], p->depth, f, 0);
        p->strips[s] = room;
    }
    if (expands) multiply_expanded(p, room, lines);
    else cover(p, BYTE_TILES, lines);
}
