// Vectors as wide as the CPU's, in the compiler's portable notation. All arithmetic is fp32.
#pragma once
#include <omp.h>

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

// Sums stay in registers only if every loop over them is unrolled.
#define UNROLLED _Pragma("GCC unroll 16")

struct bf16 {
    uint16_t bits;
};
using T = ELEMENT;  // float or bf16: the library is built once for each
using Index = int64_t;

template <class Item, int N>
struct Vector {
    typedef Item type __attribute__((vector_size(N * sizeof(Item))));
};
using Floats = Vector<float, LANES>::type;
using Bits = Vector<uint32_t, LANES>::type;
using Halves = Vector<uint16_t, LANES>::type;

// Waking a second thread costs more than a small loop does.
inline int team(Index threads, Index elements) { return elements < (1 << 15) ? 1 : threads; }

inline Floats splat(float value) { return value - Floats{}; }

inline Floats load(const float* from) {
    Floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

inline Floats load(const bf16* from) {
    Halves v;
    memcpy(&v, from, sizeof v);
    return (Floats)(__builtin_convertvector(v, Bits) << 16);
}

inline void store(float* to, Floats v) { memcpy(to, &v, sizeof v); }

inline void store(bf16* to, Floats v) {
    Bits bits = (Bits)v, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    Halves rounded = __builtin_convertvector(v == v ? nearest_even : Bits{} + 0x7fc0, Halves);
    memcpy(to, &rounded, sizeof rounded);
}

constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto smaller = [](auto a, auto b) { return a < b ? a : b; };

template <int N = LANES, class Combine>
inline float fold(typename Vector<float, N>::type v, Combine combine) {
    if constexpr (N == 2) {
        return combine(v[0], v[1]);
    } else {
        typename Vector<float, N / 2>::type halves[2];
        memcpy(halves, &v, sizeof v);
        return fold<N / 2>(combine(halves[0], halves[1]), combine);
    }
}

inline float sum(Floats v) {
    return fold(v, [](auto a, auto b) { return a + b; });
}

// 2^n times a Taylor series of the remainder. Below e^-64 it gives 0, which keeps slow subnormals out of products.
inline Floats exponential(Floats x) {
    Floats bounded = smaller(splat(88), larger(splat(-64), x));
    Floats shifted = bounded * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    Floats r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    Floats series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return x < -64 ? Floats{} : series * (Floats)(((Bits)shifted + 127) << 23);
}

inline Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

inline void add(float* to, Floats v) { store(to, load(to) + v); }
