// The quantiser of rl/mx.py in one pass. Its steps are the same, and a test holds the two to equal values.
#include "simd.h"

constexpr int BLOCK = 32;

static Floats binade(Floats v) { return (Floats)((Bits)v & 0x7f800000); }

extern "C" void fake_quantize(const T* x, T* out, Index count, Index bits, Index threads) {
#pragma omp parallel for num_threads(team(threads, count))
    for (Index start = 0; start < count; start += BLOCK) {
        Bits widest = {};  // Compared as integers, a NaN is the largest.
        for (int i = 0; i < BLOCK; i += LANES) widest = larger(widest, (Bits)load(x + start + i) & 0x7fffffff);
        float largest = fold((Floats)widest, [](auto a, auto b) { return a > b || a != a ? a : b; });
        Floats scale = bits == 4 ? binade((Floats)((Bits)splat(largest) + (1 << 21))) / 4
                                 : splat(exp2f(ceilf(log2f(largest / 448))));
        scale = larger(scale, splat(0x1p-127f)) + largest * 0;
        Floats smallest_normal = bits == 4 ? scale : scale / 64;
        for (int i = 0; i < BLOCK; i += LANES) {
            Floats v = load(x + start + i), step = larger(binade(v), smallest_normal);
            if (bits == 4) v = larger(smaller(v, 6 * scale), -6 * scale);
            float shift = bits == 4 ? 0x1.8p22f : 0x1.8p20f;
            store(out + start + i, (v + step * shift) - step * shift);
        }
    }
}
