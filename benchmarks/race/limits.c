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
#define EACH(f, a) f(0, a) f(1, a) f(2, a) f(3, a) f(4, a) f(5, a) f(6, a) f(7, a) f(8, a) f(9, a) f(10, a) f(11, a)
#define DECLARE(n, Type) Type sum##n = {n};
#define ADD(n, step) { __auto_type sum = sum##n; OPAQUE(x); sum##n = (__typeof__(sum))(step); OPAQUE(sum##n); }
#define REPEAT(Type, products, step) { \
    Type x = {1}; \
    EACH(DECLARE, Type) \
    for (long round = 0; round < rounds; round++) { EACH(ADD, step) } \
    return (double)rounds * SUMS * (products); \
}
#ifdef __x86_64__
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#else
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#endif

double multiply_floats(long rounds)
#ifdef __AVX512BF16__
REPEAT(Floats, BYTES / 2, _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x))
#elif BYTES == 32
REPEAT(Floats, BYTES / 4, _mm256_fmadd_ps(x, x, sum))
#else
REPEAT(Floats, BYTES / 4, sum + x * x)
#endif

double multiply_16_bits(long rounds)
#if defined(__AVX2__) && BYTES == 32
REPEAT(Ints, BYTES / 2, sum + (Ints)_mm256_madd_epi16((__m256i)x, (__m256i)x))
#else
{ return multiply_floats(rounds); }
#endif

double multiply_bytes(long rounds)
#if defined(__AVX512VNNI__)
REPEAT(Ints, BYTES, _mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)x))
#elif defined(__AVX2__) && BYTES == 32
REPEAT(Ints, BYTES, sum + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)x, (__m256i)x), _mm256_set1_epi16(1)))
#else
{ return multiply_floats(rounds); }
#endif

/* Codes of a few bits, whose products can be summed in 16 bits. */
double multiply_narrow_codes(long rounds)
#if !defined(__AVX512VNNI__) && defined(__AVX2__) && BYTES == 32
REPEAT(Ints, BYTES, _mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)x, (__m256i)x)))
#else
{ return multiply_bytes(rounds); }
#endif
