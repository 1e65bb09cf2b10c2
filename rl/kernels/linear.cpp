// x times a weight's transpose, for the few rows of a decoding step. See linear.py.
//
// oneDNN first copies the weight into a layout of its own, which then costs more than the product. This rearranges the
// rows instead, and reads the weight once, where it lies, fetching ahead of the arithmetic.
#include "simd.h"

#ifdef __AVX512BF16__
#include <immintrin.h>

#include <vector>

constexpr int OUTPUTS = 8;

// pairs is [depth][VECTORS * LANES]: for each two adjacent features, those of every row.
template <int VECTORS>
static void multiply(const uint32_t* pairs, const uint32_t* weight, bf16* out, Index rows, Index outputs, Index depth,
                     Index threads) {
#pragma omp parallel for schedule(static) num_threads(team(threads, outputs * depth))
    for (Index first = 0; first < outputs; first += OUTPUTS) {
        Floats sums[OUTPUTS][VECTORS] = {};
        const uint32_t* from[OUTPUTS];
        for (int o = 0; o < OUTPUTS; o++) from[o] = weight + smaller(first + o, outputs - 1) * depth;
        for (Index k = 0; k < depth; k++) {
            __builtin_prefetch(from[0] + 2 * OUTPUTS * depth + k * OUTPUTS);
            for (int o = 0; o < OUTPUTS; o++)
                for (int v = 0; v < VECTORS; v++) {
                    __m512i x = _mm512_loadu_si512(pairs + (k * VECTORS + v) * LANES);
                    sums[o][v] = _mm512_dpbf16_ps(sums[o][v], (__m512bh)x, (__m512bh)_mm512_set1_epi32(from[o][k]));
                }
        }
        bf16 results[OUTPUTS][VECTORS * LANES];
        for (int o = 0; o < OUTPUTS; o++)
            for (int v = 0; v < VECTORS; v++) store(&results[o][v * LANES], sums[o][v]);
        for (Index row = 0; row < rows; row++)
            for (int o = 0; o < OUTPUTS && first + o < outputs; o++) out[row * outputs + first + o] = results[o][row];
    }
}

extern "C" void thin_linear(const uint32_t* x, const uint32_t* weight, bf16* out, Index rows, Index outputs,
                            Index width, Index threads) {
    Index depth = width / 2, vectors = (rows + LANES - 1) / LANES;
    std::vector<Bits> storage(depth * vectors);
    uint32_t* pairs = (uint32_t*)storage.data();
    for (Index row = 0; row < rows; row++)
        for (Index k = 0; k < depth; k++) pairs[k * vectors * LANES + row] = x[row * depth + k];
    auto run = vectors == 1 ? multiply<1> : vectors == 2 ? multiply<2> : multiply<3>;
    run(pairs, weight, out, rows, outputs, depth, threads);
}
#endif
