/* Linear products on Intel's AMX. A line of a strip is a row of a tile of weights, as it is stored.
 *
 * Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. All tiles of a product have one height,
 * and the last is moved up to end with the last row, so that none reaches past a buffer. */

#define AMX_ROWS 16
#define AMX_BYTES (AMX_ROWS * LINE_BYTES)

/* GCC's intrinsics do not say what memory they read, so it would drop or delay the stores to it. */
#define FENCE(address) __asm__ volatile("" : : "r"(address) : "memory")
#define LOAD_TILE(tile, from, stride) ({ const void *base = from; FENCE(base); _tile_loadd(tile, base, stride); FENCE(base); })

/* For each product anew: other libraries change the tiles of the threads that they share with us. */
static __attribute__((noinline, target(AVX512 ",amx-tile"))) void configure_tiles(int height, int lines) {
    _Alignas(64) struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1};
    for (int tile = 0; tile < 8; tile++) {
        config.rows[tile] = tile < 6 ? height : lines;
        config.row_bytes[tile] = tile == 4 || tile == 5 ? 4 * lines : LINE_BYTES;
    }
    FENCE(&config);
    _tile_loadconfig(&config);
    FENCE(&config);
}

/* Spares the operating system 8 KB to save at each switch of threads. */
static __attribute__((noinline, target("amx-tile"))) void release_tiles(void) { _tile_release(); }

/* Fetches a strip's worth of lines for each strip, spread over the steps of a product. */
typedef struct {
    const char *next, *end;
    int lines_a_step;
} Prefetcher;

INLINE Prefetcher prefetcher(const Product *p, const char *from, int steps) {
    return (Prefetcher){from, from + p->strip_bytes, ceil_div(ceil_div(p->strip_bytes, LINE_BYTES), steps)};
}

INLINE void prefetch_step(Prefetcher *f, const Product *p) {
    for (int line = 0; line < f->lines_a_step && f->next < f->end; line++, f->next += LINE_BYTES)
        UNROLL for (int s = 0; s < MAX_STRIPS; s++)
            if (s < p->strip_count) __builtin_prefetch(f->next + s * p->ahead_stride, 0, 2);
}

/* ---- Weights that tiles read in place: bfloat16, and bytes with one scale for each output. ---- */

/* Inputs that share a scale in such a product of bytes, and the steps of 16 lines that they take.
 * Longer runs leave the tiles less often, but round more coarsely: docs/cpu.md says how much. */
#define RUN_INPUTS 64
#define RUN_STEPS (RUN_INPUTS / LINE_BYTES)

/* Four tiles of sums: two of rows by two strips or, with 16 rows or fewer, one by four strips.
 * Where rows or strips run out, tiles repeat others, and store the same values again. */
typedef struct {
    int height, steps, whole_steps, rows[4], strips[4];
    Prefetcher ahead;
    /* The strips' last lines, then zeros. What follows a strip may be NaN, or unmapped. */
    _Alignas(64) char tails[MAX_STRIPS][AMX_BYTES];
} Quad;

INLINE void multiply_step(const Product *p, Quad *q, int step, const bool is_tall, const Type type) {
#define INPUTS(tile) (p->x + q->rows[tile] * p->x_stride + step * LINE_BYTES)
#define WEIGHTS(tile) (step < q->whole_steps ? p->strips[q->strips[tile]] + step * AMX_BYTES : q->tails[q->strips[tile]])
#define DOT_TILES(sums, x, weights) ({ if (type == INT8) _tile_dpbssd(sums, x, weights); else _tile_dpbf16ps(sums, x, weights); })
    LOAD_TILE(4, INPUTS(0), p->x_stride);
    LOAD_TILE(6, WEIGHTS(0), LINE_BYTES);
    DOT_TILES(0, 4, 6);
    LOAD_TILE(7, WEIGHTS(1), LINE_BYTES);
    DOT_TILES(1, 4, 7);
    if (is_tall) {
        LOAD_TILE(5, INPUTS(2), p->x_stride);
        DOT_TILES(2, 5, 6);
        DOT_TILES(3, 5, 7);
    } else {
        LOAD_TILE(6, WEIGHTS(2), LINE_BYTES);
        DOT_TILES(2, 4, 6);
        LOAD_TILE(7, WEIGHTS(3), LINE_BYTES);
        DOT_TILES(3, 4, 7);
    }
    prefetch_step(&q->ahead, p);
}

#define EACH_SUM_TILE(apply) ({ apply(0); apply(1); apply(2); apply(3); })
#define QUAD_OUT(tile) (p->out + q->rows[tile] * p->out_stride + q->strips[tile] * STRIP)

INLINE void bfloat_quad(const Product *p, Quad *q, const bool is_tall) {
    EACH_SUM_TILE(_tile_zero);
    for (int step = 0; step < q->steps; step++) multiply_step(p, q, step, is_tall, BFLOAT16);
#define STORE_OUT(tile) _tile_stored(tile, QUAD_OUT(tile), p->out_stride * sizeof(float))
    EACH_SUM_TILE(STORE_OUT);
}

/* A row of the operand has its bytes, with zeros up to a whole line, and then each run's scale. */
KERNEL void stage_runs(const Call *c, const Layout *l, char *operand, const float *x) {
    float *scale = (float *)(operand + l->value_bytes);
    memset(operand + c->inputs, 0, l->value_bytes - c->inputs);
    for (int first = 0; first < c->inputs; first += RUN_INPUTS)
        *scale++ = round_to_bytes((int8_t *)operand + first, x + first, min(RUN_INPUTS, c->inputs - first));
}

INLINE void add_run(const Product *p, const Quad *q, int tile, int run, Floats *sums, const Ints *dots) {
    const char *scale = p->summaries + q->rows[tile] * p->x_stride + run * sizeof(float);
    for (int r = 0; r < q->height; r++, scale += p->x_stride)
        sums[r] = FMA(__builtin_convertvector(dots[r], Floats), splat(*(const float *)scale), run ? sums[r] : splat(0));
}

INLINE void byte_quad(const Product *p, Quad *q, const bool is_tall) {
    _Static_assert(4 % RUN_STEPS == 0, "each step of a run scales its share of the four tiles of the run before");
    _Alignas(64) Floats sums[4][AMX_ROWS];
    _Alignas(64) Ints dots[4][AMX_ROWS];
    const int runs = ceil_div(q->steps, RUN_STEPS);
    for (int run = 0; run < runs; run++) {
        EACH_SUM_TILE(_tile_zero);
        for (int k = 0, step = run * RUN_STEPS; k < RUN_STEPS; k++, step++) {
            if (step < q->steps) multiply_step(p, q, step, is_tall, INT8);
            for (int tile = k; run && tile < 4; tile += RUN_STEPS) add_run(p, q, tile, run - 1, sums[tile], dots[tile]);
        }
#define STORE_DOTS(tile) _tile_stored(tile, dots[tile], LINE_BYTES)
        EACH_SUM_TILE(STORE_DOTS);
    }
    for (int tile = 0; tile < 4; tile++) {
        add_run(p, q, tile, runs - 1, sums[tile], dots[tile]);
        const Floats scales = load_floats(p->format.scale_type, p->scales[q->strips[tile]], 0);
        for (int r = 0; r < q->height; r++) store(QUAD_OUT(tile) + r * p->out_stride, sums[tile][r] * scales);
    }
}

INLINE void cover_with_quads(const Product *p, const bool is_tall, const Type type) {
    const int bytes = ceil_div(p->depth * type_bytes(type), 4) * LINE_BYTES, tail = bytes % AMX_BYTES;
    const int wide = is_tall ? 2 : 4, tall = 4 / wide, passes = ceil_div(p->rows, tall * AMX_ROWS);
    Quad q;
    q.height = ceil_div(p->rows, tall * passes);
    q.steps = ceil_div(bytes, AMX_BYTES);
    q.whole_steps = bytes / AMX_BYTES;
    /* One pass reads each line once, so it fetches just ahead of itself. More fetch the next panel. */
    q.ahead = prefetcher(p, is_tall ? p->ahead : p->scales[0] + 2 * AMX_BYTES, passes * ceil_div(p->strip_count, wide) * q.steps);
    for (int s = 0; tail && s < p->strip_count; s++) {
        memcpy(q.tails[s], p->strips[s] + bytes - tail, tail);
        memset(q.tails[s] + tail, 0, AMX_BYTES - tail);
    }
    configure_tiles(q.height, AMX_ROWS);
    for (int pass = 0; pass < passes; pass++)
        for (int strip = 0; strip < p->strip_count; strip += wide) {
            for (int tile = 0; tile < 4; tile++) {
                q.rows[tile] = min((pass * tall + tile / wide) * q.height, p->rows - q.height);
                q.strips[tile] = min(strip + tile % wide, p->strip_count - 1);
            }
            if (type == INT8) byte_quad(p, &q, is_tall);
            else bfloat_quad(p, &q, is_tall);
        }
    release_tiles();
}

KERNEL void multiply_in_place(const Product *p) {
    const bool is_tall = p->rows > AMX_ROWS;
    if (p->type == INT8) is_tall ? cover_with_quads(p, true, INT8) : cover_with_quads(p, false, INT8);
    else is_tall ? cover_with_quads(p, true, BFLOAT16) : cover_with_quads(p, false, BFLOAT16);
}

/* ---- Other codes, a segment at a time. A few rows go to bytes.h, which gives the same bits. ---- */

/* How many segments after its product a tile is stored, and then scaled. Both have long latencies. */
#define STORE_LAG 2
#define SCALE_LAG 4

/* Adds one strip's products to the `rows` rows from `row`. The tile begins `skip` rows before them. */
INLINE void add_segments(const Product *p, int strip, int row, int skip, Prefetcher *ahead, const int rows, const bool has_offsets) {
    const int segment = p->segment, count = p->depth / segment;
    const size_t x_stride = p->x_stride, out_stride = p->out_stride;
    const char *x = p->x + (row - skip) * x_stride, *codes = p->strips[strip], *summaries = p->x + row * x_stride + segment;
    const SegmentScales *scales = (const SegmentScales *)p->scales[strip];
    float *out = p->out + row * out_stride + strip * STRIP;
    _Alignas(64) Ints dots[4][AMX_ROWS];
    Floats sums[AMX_ROWS];
    UNROLL for (int r = 0; r < AMX_ROWS; r++) sums[r] = r < rows ? load(out + r * out_stride) : splat(0);
#define MULTIPLY_SEGMENT(sums, inputs, weights) ({ \
        _tile_zero(sums); \
        LOAD_TILE(inputs, x, x_stride); \
        LOAD_TILE(weights, codes, LINE_BYTES); \
        _tile_dpbssd(sums, inputs, weights); \
    })
    for (int i = 0; i < count + SCALE_LAG; i++) {
        if (i < count) {
            switch (i % 4) {
            case 0: MULTIPLY_SEGMENT(0, 4, 6); break;
            case 1: MULTIPLY_SEGMENT(1, 5, 7); break;
            case 2: MULTIPLY_SEGMENT(2, 4, 6); break;
            case 3: MULTIPLY_SEGMENT(3, 5, 7); break;
            }
            x += SEGMENT_STRIDE(segment), codes += segment * STRIP;
            prefetch_step(ahead, p);
        }
        if (i >= SCALE_LAG) {
            const ScaleVectors weight = {load(scales->scales), load(scales->offsets)};
            const Ints *dot = dots[(i - SCALE_LAG) % 4] + skip;
            const char *at = summaries;
            UNROLL for (int r = 0; r < AMX_ROWS; r++, at += x_stride) {
                if (r >= rows) break;
                OPAQUE(at);
                add_segment((float *)&sums[r], dot[r], weight, (const ByteSummary *)at, has_offsets);
            }
            scales++, summaries += SEGMENT_STRIDE(segment);
        }
        if (i >= STORE_LAG && i < count + STORE_LAG) switch ((i - STORE_LAG) % 4) {
            case 0: STORE_DOTS(0); break;
            case 1: STORE_DOTS(1); break;
            case 2: STORE_DOTS(2); break;
            case 3: STORE_DOTS(3); break;
        }
    }
    UNROLL for (int r = 0; r < AMX_ROWS; r++)
        if (r < rows) store(out + r * out_stride, sums[r]);
}

KERNEL void cover_segments(const Product *p, Prefetcher *ahead) {
    const int height = min(p->rows, AMX_ROWS);
    for (int row = 0; row < p->rows; row += height)
        for (int strip = 0; strip < p->strip_count; strip++) {
            const int rows = min(height, p->rows - row);
            if (rows < AMX_ROWS) add_segments(p, strip, row, height - rows, ahead, rows, p->format.has_offsets);
            else if (p->format.has_offsets) add_segments(p, strip, row, 0, ahead, AMX_ROWS, true);
            else add_segments(p, strip, row, 0, ahead, AMX_ROWS, false);
        }
}

/* As `multiply_bytes`. Tiles multiply signed bytes by signed bytes, so no code is lifted to be unsigned. */
KERNEL void multiply_segments(const Product *whole) {
    const Format *f = &whole->format;
    const int segment = byte_segment(f), code_bytes = f->bits * LINE_BYTES / CHUNK; /* for each input */
    _Alignas(64) SegmentScales scales[MAX_STRIPS][DECODED_INPUTS / 16];
    _Alignas(64) char widened[MAX_STRIPS][DECODED_INPUTS * STRIP];
    Product p = *whole;
    p.segment = segment;
    Prefetcher ahead = prefetcher(&p, p.ahead, ceil_div(p.rows, AMX_ROWS) * p.strip_count * (p.depth / segment));
    memset(p.out, 0, p.rows * p.out_stride * sizeof(float));
    configure_tiles(min(p.rows, AMX_ROWS), segment / 4);
    for (int first = 0; first < whole->depth; first += DECODED_INPUTS) {
        p.depth = min(DECODED_INPUTS, whole->depth - first);
        p.x = whole->x + first / segment * SEGMENT_STRIDE(segment);
        for (int s = 0; s < p.strip_count; s++) {
            const char *codes = whole->strips[s] + first * code_bytes;
            if (f->bits < 8) widen(widened[s], codes, p.depth, f, needs_start(f) ? 0 : lift_of(f));
            decode_scales(scales[s], whole->scales[s], f, whole->depth, first / segment, p.depth / segment, segment,
                          needs_start(f) ? 1 << (f->bits - 1) : 0);
            p.strips[s] = f->bits < 8 ? widened[s] : codes;
            p.scales[s] = (const char *)scales[s];
        }
        cover_segments(&p, &ahead);
    }
    release_tiles();
}

/* Only segments sum as the vectors do. The other products take any number of rows, to keep a row's bits. */
INLINE const MatrixUnit *unit_for(const Call *c) {
    static const MatrixUnit bfloats = {multiply_in_place, 1}, runs = {multiply_in_place, 1, stage_runs};
    static const MatrixUnit segments = {multiply_segments, TILE_ROWS + 2};
    const Format *f = &c->format;
    if (!f->bits) return c->type == BFLOAT16 ? &bfloats : NULL;
    if (layout_of(c).operand != INT8) return NULL;
    return f->bits == 8 && !f->group && !f->has_offsets && !f->steps ? &runs : &segments;
}

KERNEL void run_with_tiles(const Call *c) {
    if (c->op == LINEAR && c->rows) linear(c, unit_for(c));
    else run_call(c);
}

const Kernels amx_kernels = {run_with_tiles, HAS_SHORTS};
