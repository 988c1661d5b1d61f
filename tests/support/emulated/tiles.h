/* AMX in plain C, after Intel's descriptions. It aborts wherever the processor would fault. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern bool tiles_are_permitted;

/* As on the processor, each thread has its own. A tile with no rows is not configured. */
static _Thread_local struct {
    int rows, row_bytes;
    _Alignas(64) char data[16][64];
} tiles[8];

#define REQUIRE(condition) if (!(condition)) fprintf(stderr, "AMX would fault: not %s\n", #condition), abort()

EMULATED void tile_release(void) { memset(tiles, 0, sizeof tiles); }

EMULATED void tile_loadconfig(const void *config) {
    const uint8_t *bytes = config;
    tile_release();
    REQUIRE(bytes[0] == 1);
    /* The row to start from, the reserved bytes, and the shapes of tiles 8 to 15. */
    for (int i = 1; i < 64; i++)
        if (i < 16 || (i >= 32 && i < 48) || i >= 56) REQUIRE(!bytes[i]);
    for (int t = 0; t < 8; t++) {
        const int rows = tiles[t].rows = bytes[48 + t], row_bytes = tiles[t].row_bytes = bytes[16 + 2 * t] | bytes[17 + 2 * t] << 8;
        REQUIRE(rows <= 16 && row_bytes <= 64 && !rows == !row_bytes);
    }
}

static void check_tile(int t) { REQUIRE(tiles_are_permitted && t >= 0 && t < 8 && tiles[t].rows && tiles[t].row_bytes % 4 == 0); }

EMULATED void tile_zero(int t) {
    check_tile(t);
    memset(tiles[t].data, 0, sizeof tiles[t].data);
}

EMULATED void tile_loadd(int t, const void *from, long stride) {
    tile_zero(t);
    for (int r = 0; r < tiles[t].rows; r++) memcpy(tiles[t].data[r], (const char *)from + r * stride, tiles[t].row_bytes);
}

EMULATED void tile_stored(int t, void *to, long stride) {
    check_tile(t);
    for (int r = 0; r < tiles[t].rows; r++) memcpy((char *)to + r * stride, tiles[t].data[r], tiles[t].row_bytes);
}

static void check_product(int c, int a, int b) {
    check_tile(c), check_tile(a), check_tile(b);
    REQUIRE(c != a && c != b && a != b);
    REQUIRE(tiles[c].rows == tiles[a].rows && tiles[c].row_bytes == tiles[b].row_bytes && tiles[a].row_bytes == 4 * tiles[b].rows);
}

EMULATED void tile_dpbssd(int c, int a, int b) {
    check_product(c, a, b);
    for (int m = 0; m < tiles[c].rows; m++) {
        int32_t sums[16];
        memcpy(sums, tiles[c].data[m], sizeof sums);
        for (int k = 0; k < tiles[b].rows; k++) {
            const int8_t *x = (const int8_t *)tiles[a].data[m] + 4 * k, *line = (const int8_t *)tiles[b].data[k];
            for (int n = 0; n < 16; n++)
                sums[n] += x[0] * line[4 * n] + x[1] * line[4 * n + 1] + x[2] * line[4 * n + 2] + x[3] * line[4 * n + 3];
        }
        memcpy(tiles[c].data[m], sums, sizeof sums);
    }
}

/* Even and odd elements are summed apart, from zero, and only then added to the tile. */
EMULATED void add_bfloat_products(int c, int a, int b) {
    for (int m = 0; m < tiles[c].rows; m++) {
        __m512 even = {0}, odd = {0}, sums;
        for (int k = 0; k < tiles[b].rows; k++) {
            uint32_t pair;
            Unsigned32 line;
            memcpy(&pair, tiles[a].data[m] + 4 * k, sizeof pair);
            memcpy(&line, tiles[b].data[k], sizeof line);
            even = fmadd_ps(EVEN_BFLOATS(pair + (Unsigned32){0}), EVEN_BFLOATS(line), even);
            odd = fmadd_ps(ODD_BFLOATS(pair + (Unsigned32){0}), ODD_BFLOATS(line), odd);
        }
        memcpy(&sums, tiles[c].data[m], sizeof sums);
        sums += even + odd;
        memcpy(tiles[c].data[m], &sums, sizeof sums);
    }
}

/* It reads and gives subnormal numbers as zero. */
EMULATED void tile_dpbf16ps(int c, int a, int b) {
    check_product(c, a, b);
    const unsigned saved = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    add_bfloat_products(c, a, b);
    _mm_setcsr(saved);
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbssd
#undef _tile_dpbf16ps
#define _tile_loadconfig tile_loadconfig
#define _tile_release tile_release
#define _tile_zero tile_zero
#define _tile_loadd tile_loadd
#define _tile_stored tile_stored
#define _tile_dpbssd tile_dpbssd
#define _tile_dpbf16ps tile_dpbf16ps
