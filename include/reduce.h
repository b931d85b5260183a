/* Elementwise reductions of several sources. The vector instructions are chosen at run time. */
#ifndef ANYCOMM_REDUCE_H
#define ANYCOMM_REDUCE_H

#include "compiled_channel.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#include <immintrin.h>
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#define HAS_F16C
#else
#define VECTORISED
#endif

#define BLOCK_BYTES 4096
/* The high half of a float's bits is then the nearest bfloat16, with ties to even. */
#define ROUNDED(bits) ((bits) + 0x7fff + ((bits) >> 16 & 1))

static inline size_t dtype_size(int dtype) {
    static const size_t sizes[] = {[I8] = 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
    return sizes[dtype];
}

/* `out` is one of the inputs or apart from both, so no iteration depends on another. */
#define EACH(value)                                                         \
    _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++) out[i] = value; \
    break

/* Sums and products are taken as Wrapping, where signed overflow would be undefined. */
#define COMBINE(name, Type, Wrapping)                                                            \
    VECTORISED static void name(void *to, const void *x, const void *y, size_t count, int how) { \
        Type *out = to;                                                                          \
        const Type *a = x, *b = y;                                                               \
        switch (how) {                                                                           \
        case PROD: EACH((Type)((Wrapping)a[i] * (Wrapping)b[i]));                                \
        case MIN: EACH(b[i] < a[i] ? b[i] : a[i]);                                               \
        case MAX: EACH(b[i] > a[i] ? b[i] : a[i]);                                               \
        default: EACH((Type)((Wrapping)a[i] + (Wrapping)b[i]));                                  \
        }                                                                                        \
    }

COMBINE(combine_i8, int8_t, uint32_t)
COMBINE(combine_i16, int16_t, uint32_t)
COMBINE(combine_i32, int32_t, uint32_t)
COMBINE(combine_i64, int64_t, uint64_t)
COMBINE(combine_u8, uint8_t, uint32_t)
COMBINE(combine_u16, uint16_t, uint32_t)
COMBINE(combine_u32, uint32_t, uint32_t)
COMBINE(combine_u64, uint64_t, uint64_t)
COMBINE(combine_f32, float, float)
COMBINE(combine_f64, double, double)

VECTORISED static void combine_bits(void *to, const void *x, const void *y, size_t count, int how) {
    uint8_t *out = to;
    const uint8_t *a = x, *b = y;
    switch (how) {
    case BAND: EACH(a[i] & b[i]);
    case BOR: EACH(a[i] | b[i]);
    default: EACH(a[i] ^ b[i]);
    }
}

static void (*const COMBINERS[])(void *, const void *, const void *, size_t, int) = {
    [I8] = combine_i8,   [I16] = combine_i16, [I32] = combine_i32, [I64] = combine_i64,
    [U8] = combine_u8,   [U16] = combine_u16, [U32] = combine_u32, [U64] = combine_u64,
    [F32] = combine_f32, [F64] = combine_f64,
};

VECTORISED static void divide(void *data, size_t count, int dtype, int by) {
    if (dtype == F64)
        for (size_t i = 0; i < count; i++) ((double *)data)[i] /= by;
    else
        for (size_t i = 0; i < count; i++) ((float *)data)[i] /= (float)by;
}

typedef union {
    float value;
    uint32_t bits;
} Single;

static inline float from_half(uint16_t half) {
    uint32_t rest = half & 0x7fffu;
    Single single = {.bits = (rest << 13) + (112u << 23)};
    if (rest >= 0x7c00) single.bits |= 0x7f800000;
    if (rest < 0x400) single.value = (float)rest * 0x1p-24f;
    single.bits |= (uint32_t)(half & 0x8000) << 16;
    return single.value;
}

static inline uint16_t to_half(float value) {
    Single single = {value};
    uint32_t sign = single.bits >> 16 & 0x8000, rest = single.bits &= 0x7fffffff;
    if (rest >= 0x47800000) return (uint16_t)(sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (rest < 0x38800000) {
        single.value += 0.5f; /* leaves the subnormal, rounded, in the low bits */
        return (uint16_t)(sign | (single.bits & 0x7ff));
    }
    return (uint16_t)(sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

#ifdef HAS_F16C
__attribute__((target("avx,f16c"))) static size_t widen_f16c(float *out, const uint16_t *in,
                                                             size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(in + i))));
    return i;
}

__attribute__((target("avx,f16c"))) static size_t narrow_f16c(uint16_t *out, const float *in,
                                                              size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i *)(out + i), _mm256_cvtps_ph(_mm256_loadu_ps(in + i), 0));
    return i;
}
#endif

VECTORISED static void widen(float *out, const uint16_t *in, size_t count, int dtype) {
    size_t i = 0;
    if (dtype == BF16) {
        for (; i < count; i++) out[i] = (Single){.bits = (uint32_t)in[i] << 16}.value;
        return;
    }
#ifdef HAS_F16C
    if (__builtin_cpu_supports("avx2")) i = widen_f16c(out, in, count); /* which implies F16C */
#endif
    for (; i < count; i++) out[i] = from_half(in[i]);
}

VECTORISED static void narrow(uint16_t *out, const float *in, size_t count, int dtype) {
    size_t i = 0;
    if (dtype == BF16) {
        for (; i < count; i++) {
            uint32_t bits = (Single){in[i]}.bits, nearest = ROUNDED(bits);
            out[i] =
                (uint16_t)(((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : nearest) >> 16);
        }
        return;
    }
#ifdef HAS_F16C
    if (__builtin_cpu_supports("avx2")) i = narrow_f16c(out, in, count);
#endif
    for (; i < count; i++) out[i] = to_half(in[i]);
}

#ifdef HAS_F16C
/* Sums of 16-bit floats that stay in registers. Each gives the bytes that it did: whole vectors.

   Two bfloat16 share a 32-bit lane, so a shift and a mask widen them. A NaN that comes of adding
   them has no low bits, so rounding leaves it one. */
#define SUM_HALVES(isa, bits, load_half, store_half)                                             \
    typedef float Floats##bits __attribute__((vector_size(bits / 8)));                           \
    typedef uint32_t Words##bits __attribute__((vector_size(bits / 8), aligned(2), may_alias));  \
    __attribute__((target(isa))) static size_t sum_bf16_##bits(                                  \
        char *out, const char **sources, int count, size_t nbytes, int average) {                \
        const char *first = sources[0], *second = sources[1];                                    \
        size_t at = 0;                                                                           \
        for (; at + bits / 8 <= nbytes; at += bits / 8) {                                        \
            Words##bits a = *(const Words##bits *)(first + at),                                  \
                        b = *(const Words##bits *)(second + at);                                 \
            Floats##bits low = (Floats##bits)(a << 16) + (Floats##bits)(b << 16);                \
            Floats##bits high = (Floats##bits)(a & 0xffff0000) + (Floats##bits)(b & 0xffff0000); \
            for (int source = 2; source < count; source++) {                                     \
                a = *(const Words##bits *)(sources[source] + at);                                \
                low += (Floats##bits)(a << 16), high += (Floats##bits)(a & 0xffff0000);          \
            }                                                                                    \
            if (average) low /= (float)count, high /= (float)count;                              \
            a = (Words##bits)low, b = (Words##bits)high;                                         \
            *(Words##bits *)(out + at) = ROUNDED(a) >> 16 | (ROUNDED(b) & 0xffff0000);           \
        }                                                                                        \
        return at;                                                                               \
    }                                                                                            \
    __attribute__((target(isa))) static size_t sum_f16_##bits(                                   \
        char *out, const char **sources, int count, size_t nbytes, int average) {                \
        const char *first = sources[0], *second = sources[1];                                    \
        size_t at = 0;                                                                           \
        for (; at + bits / 16 <= nbytes; at += bits / 16) {                                      \
            Floats##bits total = _mm##bits##_cvtph_ps(load_half((const void *)(first + at))) +   \
                                 _mm##bits##_cvtph_ps(load_half((const void *)(second + at)));   \
            for (int source = 2; source < count; source++)                                       \
                total += _mm##bits##_cvtph_ps(load_half((const void *)(sources[source] + at)));  \
            if (average) total /= (float)count;                                                  \
            store_half((void *)(out + at), _mm##bits##_cvtps_ph(total, 0));                      \
        }                                                                                        \
        return at;                                                                               \
    }

SUM_HALVES("avx2,f16c", 256, _mm_loadu_si128, _mm_storeu_si128)
SUM_HALVES("avx512f", 512, _mm256_loadu_si256, _mm256_storeu_si256)
#endif

static size_t sum_halves(char *out, const char **sources, int count, size_t nbytes, int dtype,
                         int average) {
#ifdef HAS_F16C
    if (__builtin_cpu_supports("avx512f"))
        return (dtype == F16 ? sum_f16_512 : sum_bf16_512)(out, sources, count, nbytes, average);
    if (__builtin_cpu_supports("avx2"))
        return (dtype == F16 ? sum_f16_256 : sum_bf16_256)(out, sources, count, nbytes, average);
#endif
    return 0;
}

/* 16-bit floats are accumulated in 32 bits and rounded once. */
static void reduce_halves(char *out, const char **sources, int count, size_t nbytes, int dtype,
                          int how) {
    _Alignas(64) float total[BLOCK_BYTES / 4], next[BLOCK_BYTES / 4];
    size_t at =
        how == SUM || how == AVG ? sum_halves(out, sources, count, nbytes, dtype, how == AVG) : 0;
    for (; at < nbytes; at += BLOCK_BYTES / 2) {
        size_t length = smaller(nbytes - at, BLOCK_BYTES / 2) / 2;
        widen(total, (const uint16_t *)(sources[0] + at), length, dtype);
        for (int source = 1; source < count; source++) {
            widen(next, (const uint16_t *)(sources[source] + at), length, dtype);
            combine_f32(total, total, next, length, how);
        }
        if (how == AVG) divide(total, length, F32, count);
        narrow((uint16_t *)(out + at), total, length, dtype);
    }
}

/* `out` may be one of the sources, of which there are at least two. Bitwise ones take U8. */
static void reduce(char *out, const char **sources, int count, size_t nbytes, int dtype, int how) {
    if (dtype == F16 || dtype == BF16) {
        reduce_halves(out, sources, count, nbytes, dtype, how);
        return;
    }
    _Alignas(64) char partial[BLOCK_BYTES];
    for (size_t at = 0; at < nbytes; at += BLOCK_BYTES) {
        size_t length = smaller(nbytes - at, BLOCK_BYTES) / dtype_size(dtype);
        const char *so_far = sources[0] + at;
        for (int source = 1; source < count; source++) {
            char *to = source == count - 1 ? out + at : partial;
            (how >= BAND ? combine_bits : COMBINERS[dtype])(to, so_far, sources[source] + at,
                                                            length, how);
            so_far = to;
        }
        if (how == AVG) divide(out + at, length, dtype, count);
    }
}

#endif
