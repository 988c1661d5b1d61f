/* What one core can do at best. limits.py builds this for the machine that it runs on. */
#include <stddef.h>
#include <stdint.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX2__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float Floats __attribute__((vector_size(BYTES)));
typedef int32_t Ints __attribute__((vector_size(BYTES)));

#define SUMS 12 /* enough to hide the multipliers' latency */
#define STREAMS 4

/* Reads every cache line, as several streams, which memory serves faster than one. */
int64_t stream(const int64_t *words, size_t count) {
    int64_t sum = 0;
    for (size_t at = 0; at < count / STREAMS; at += 8)
        for (size_t s = 0; s < STREAMS; s++) {
            __builtin_prefetch(words + s * (count / STREAMS) + at + 192);
            sum += words[s * (count / STREAMS) + at];
        }
    return sum;
}

/* Each of these gives the number of multiplications that it did. */
#define REPEAT(Type, products, step) { \
    Type sums[SUMS], x = {1}; \
    for (int i = 0; i < SUMS; i++) sums[i] = (Type){i}; \
    for (long round = 0; round < rounds; round++) \
        _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++) { \
            OPAQUE(x); \
            sums[i] = (Type)(step); \
            OPAQUE(sums[i]); \
        } \
    return (double)rounds * SUMS * (products); \
}
#ifdef __x86_64__
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#else
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#endif

double multiply_16_bits(long rounds)
#ifdef __AVX512BF16__
REPEAT(Floats, BYTES / 2, _mm512_dpbf16_ps(sums[i], (__m512bh)x, (__m512bh)x))
#else
REPEAT(Floats, BYTES / 4, sums[i] + x * x)
#endif

double multiply_bytes(long rounds)
#if defined(__AVX512VNNI__)
REPEAT(Ints, BYTES, _mm512_dpbusd_epi32((__m512i)sums[i], (__m512i)x, (__m512i)x))
#elif defined(__AVX2__) && BYTES == 32
REPEAT(Ints, BYTES, sums[i] + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)x, (__m256i)x), _mm256_set1_epi16(1)))
#else
{ return multiply_16_bits(rounds); }
#endif
