/* The product for strips of integer codes: quantized weights, and pages of int8 KV.
 *
 * A line of such a strip has a signed byte for each of four rows in each word. The depth is cut into
 * segments in which no scale changes. An output is a running sum over each segment, in order, and a
 * running sum of those times their scales, whatever the tile's shape.
 *
 * Codes of fewer bits are the top bits of those bytes. For each 32 rows they are stored as planes
 * of 4, 2 and 1 bits, whichever add up to their width. Codes of 16 bits take two lines for each four
 * rows: the even ones, then the odd. packing.py writes them. */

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

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

/* What the k-th word of x multiplies: one code, or two as integers or bfloat16, which holds them exactly. */
INLINE Floats weight_words(Words codes, int k, const Type operand) {
    if (operand == INT16) return (Floats)((k ? (Shorts)codes : (Shorts)(codes << 8)) >> 8);
    if (operand == FLOAT32) return code_floats(codes, k);
    return (Floats)((Words)code_floats(codes, 2 * k) >> 16 | (Words)code_floats(codes, 2 * k + 1));
}

#ifndef DOT_BYTES
#define CODE_BIAS 0
#define DOT_BYTES dot_bytes
/* A product of two bytes fits 16 bits, and so does the sum of two, since x is never -128. */
INLINE Ints dot_bytes(Ints sums, Words codes, Words x) {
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

/* What a code of 1 is once it is widened. */
INLINE float code_unit(Format format) { return 1 << (8 - min(format.bits, 8)); }

INLINE Words splat_word(const char *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (Words){0};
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

/* As `tile`. `bits` is 16, 8 or 4: how the strips are stored. */
INLINE void coded_tile(const Product *p, int row, int strip, const char *ahead, size_t ahead_step,
                       const int R, const int S, const Type operand, const int bits) {
    Floats sums[TILE_ROWS][MAX_STRIPS * STRIP_VECTORS], weights[MAX_STRIPS * STRIP_VECTORS];
    Ints dots[TILE_ROWS][MAX_STRIPS * STRIP_VECTORS];
    float *out = p->out + row * p->out_stride + strip * STRIP;
    for (int r = 0; r < R; r++) EACH_VECTOR store(out + r * p->out_stride + v * LANES, splat(0));

    const int lines = ceil_div(p->depth, 4), segment_lines = p->segment ? p->segment / 4 : lines;
    const size_t ahead_stride = p->ahead_stride, x_stride = p->x_stride;
    const char *x = p->x + row * x_stride, *x3 = x + 3 * x_stride, *strips[MAX_STRIPS];
    UNROLL for (int s = 0; s < S; s++) strips[s] = p->strips[strip + s];
#define SUMMARY(r) ((const Summary *)(p->summaries + (row + (r)) * x_stride))[segment]
#define CODES(v) join_planes(strips[(v) / STRIP_VECTORS] + at + (v) % STRIP_VECTORS * 4 * LANES, field, bits)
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
        EACH_ROW EACH_VECTOR {
            if (operand == INT8) dots[r][v] = (CODE_BIAS ? SUMMARY(r).start : 0) + (Ints){0};
            else sums[r][v] = splat(0);
        }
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
                    if (operand == INT8) {
                        EACH_VECTOR {
                            const Words codes = CODES(v);
                            if (R > 1) READ_AGAIN();
                            EACH_ROW dots[r][v] = (Ints)DOT_BYTES(dots[r][v], codes, splat_word(X(r)));
                        }
                        x += 4, x3 += 4;
                    } else if (R == 1) {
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
        const Format format = p->format;
        const float unit = (is_integer(operand) ? 1 : 0x1p-24f) / code_unit(format);
        const size_t group = format.group ? segment * group_bytes(format) : 0;
#define SCALES(v, first) load_scales(format, p->scales[strip + (v) / STRIP_VECTORS] + group, first + (v) % STRIP_VECTORS * LANES)
#define ADD_TO_OUT(a, b) store(out + r * p->out_stride + v * LANES, FMA(a, b, load(out + r * p->out_stride + v * LANES)))
        EACH_VECTOR {
            const Floats scales = SCALES(v, 0) * unit;
            EACH_ROW {
                if (operand == INT16) dots[r][v] = (Ints)sums[r][v];
                if (!is_integer(operand)) ADD_TO_OUT(sums[r][v], scales);
                else ADD_TO_OUT(__builtin_convertvector(dots[r][v], Floats), scales * SUMMARY(r).scale);
            }
        }
        if (!format.has_offsets) continue;
        EACH_VECTOR weights[v] = SCALES(v, STRIP);
        for (int r = 0; r < R; r++) EACH_VECTOR ADD_TO_OUT(weights[v], splat(SUMMARY(r).sum));
    }
}

#define CODED_TILE(name, R, S, operand, bits) \
    KERNEL void name(const Product *p, int row, int strip, const char *ahead, size_t step) { \
        if (R <= TILE_ROWS && (is_integer(operand) ? HAS_SHORTS == (operand == INT16) : operand == operand_type(operand))) \
            coded_tile(p, row, strip, ahead, step, R, S, operand, bits); \
    }
#define CODED_PAIR(name, R, operand, bits) \
    CODED_TILE(name, R, 1, operand, bits) CODED_TILE(wide_##name, R, TILE_STRIPS(R), operand, bits)
#define DEFINE_CODED(R, bits) \
    CODED_PAIR(float_##R##_##bits, R, FLOAT32, bits) CODED_PAIR(bfloat_##R##_##bits, R, BFLOAT16, bits) \
    CODED_PAIR(byte_##R##_##bits, R, INT8, bits) CODED_PAIR(short_##R##_##bits, R, INT16, bits)
#define NAME_PAIR(name) {name, wide_##name}
#define NAME_CODED(R, bits) \
    [R] = {NAME_PAIR(float_##R##_##bits), NAME_PAIR(bfloat_##R##_##bits), NAME_PAIR(byte_##R##_##bits), \
           NAME_PAIR(short_##R##_##bits)},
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
        const Floats scales = load_scales(p->format, p->scales[i / STRIP], i % STRIP) * (0x1p-24f / code_unit(p->format));
        for (float *out = p->out + i; out < p->out + p->rows * p->out_stride; out += p->out_stride)
            store(out, FMA(load(out), scales, splat(0)));
    }
}

/* Whether tiles read a weight as it is stored. */
INLINE bool reads_in_place(int bits, int rows) { return bits % 8 == 0 || (bits == 4 && rows == 1); }

/* For weights. Narrow codes are first widened, once for all rows. Uses the task's scratch memory. */
KERNEL void multiply_codes(Product *p) {
    const int bits = p->format.bits, lines = p->depth / 4;
    if (bits == 16) return cover(p, SHORT_TILES, 2 * lines);
    if (bits == 4 && reads_in_place(bits, p->rows)) return cover(p, NIBBLE_TILES, lines / 2);
    const bool is_plain = p->segment == p->depth && !is_integer(p->type) && !p->format.has_offsets;
    const bool expands = p->rows >= MANY_ROWS && (is_plain || p->type == INT16);
    char *room = scratch(FOR_TASK, (size_t)p->strip_count * lines * LINE_BYTES * (1 + expands * type_bytes(p->type)));
    for (int s = 0; bits < 8 && s < p->strip_count; s++, room += lines * LINE_BYTES) {
        widen(room, p->strips[s], p->depth, bits);
        p->strips[s] = room;
    }
    if (expands) multiply_expanded(p, room, lines);
    else cover(p, BYTE_TILES, lines);
}

/* The largest size, which is not finite if any value is not. */
INLINE float peak_of(const float *x, int width) {
    Ints peaks = (Ints)splat(1e-30f);
    for (int i = 0; i < width; i += LANES) {
        const Ints sizes = (Ints)load_upto(x + i, width - i) & 0x7fffffff;
        peaks = (Ints)choose(sizes > peaks, (Floats)sizes, (Floats)peaks);
    }
    union { int32_t bits; float value; } peak = {0};
    for (int lane = 0; lane < LANES; lane++) peak.bits = peaks[lane] > peak.bits ? peaks[lane] : peak.bits;
    return peak.value;
}

/* Rounds to bytes from -127 to 127, with zeros up to a multiple of 16. Gives their scale. */
INLINE float round_to_bytes(int8_t *bytes, const float *x, int width) {
    const float scale = peak_of(x, width) / 127;
    for (int i = 0; i < width; i += STRIP) {
        /* The addition leaves the integer in the low bits. Compilers narrow whole arrays best. */
        uint32_t rounded[STRIP];
        UNROLL for (int v = 0; v < STRIP; v += LANES)
            store(rounded + v, load_upto(x + i + v, width - i - v) / scale + 0x1.8p23f);
        for (int k = 0; k < STRIP; k++) bytes[i + k] = rounded[k];
    }
    return scale;
}
