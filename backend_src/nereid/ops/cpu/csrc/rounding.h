/* Rounds activations, keys and values to bytes. */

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
