// x times a weight's transpose, for the few rows of a decoding step. See linear.py.
//
// oneDNN and MKL first copy the weight into a layout of their own, which then costs more than the product. This
// rearranges the rows instead, and reads the weight once, where it lies, fetching ahead of the arithmetic.
#include <vector>

#include "simd.h"
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

// A word is 32 bits of a row: one fp32 feature, or two adjacent bf16 ones.
static inline Floats add_products(Floats sums, Bits x, uint32_t word) {
    Bits w = Bits{} + word;
    if constexpr (sizeof(T) == 4) return sums + (Floats)x * (Floats)w;
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(sums, (__m512bh)x, (__m512bh)w);
#else
    return sums + (Floats)(x << 16) * (Floats)(w << 16) + (Floats)(x & 0xffff0000) * (Floats)(w & 0xffff0000);
#endif
}

// As many sums as there are registers for.
constexpr int OUTPUTS = LANES == 16 ? 8 : 6, MOST_VECTORS = LANES == 16 ? 3 : 2, TILE = MOST_VECTORS * LANES;

// words is [depth][MOST_VECTORS]: for each word of a row, that of every row in a tile.
// With each word it fetches `pace` more bytes from `ahead`.
template <int VECTORS>
static void multiply(const Bits* words, const uint32_t* weight, T* out, Index rows, Index columns, Index outputs,
                     Index depth, const char* ahead, Index pace) {
    Floats sums[OUTPUTS][VECTORS] = {};
    const uint32_t* from[OUTPUTS];
    for (int o = 0; o < OUTPUTS; o++) from[o] = weight + smaller(o, columns - 1) * depth;
    for (Index k = 0; k < depth; k++) {
        __builtin_prefetch(ahead + k * pace);
        for (int o = 0; o < OUTPUTS; o++)
            for (int v = 0; v < VECTORS; v++)
                sums[o][v] = add_products(sums[o][v], words[k * MOST_VECTORS + v], from[o][k]);
    }
    T results[OUTPUTS][VECTORS * LANES];
    for (int o = 0; o < OUTPUTS; o++)
        for (int v = 0; v < VECTORS; v++) store(&results[o][v * LANES], sums[o][v]);
    for (Index row = 0; row < rows; row++)
        for (int o = 0; o < OUTPUTS && o < columns; o++) out[row * outputs + o] = results[o][row];
}

extern "C" void thin_linear(const uint32_t* x, const uint32_t* weight, T* out, Index rows, Index outputs, Index width,
                            Index threads) {
    Index depth = width * sizeof(T) / 4, tiles = (rows + TILE - 1) / TILE;
    std::vector<Bits> words(tiles * depth * MOST_VECTORS);
    for (Index row = 0; row < rows; row++) {
        uint32_t* to = (uint32_t*)&words[row / TILE * depth * MOST_VECTORS] + row % TILE;
        for (Index k = 0; k < depth; k++) to[k * TILE] = x[row * depth + k];
    }
    // A shared machine's cores are unequal, so threads take outputs as they come free.
#pragma omp parallel for schedule(guided, 4) num_threads(team(threads, outputs * depth))
    for (Index first = 0; first < outputs; first += OUTPUTS)
        for (Index tile = 0; tile < tiles; tile++) {
            Index count = smaller(TILE, rows - tile * TILE);
            // Each tile fetches its share of the weights that come next.
            Index pace = (4 * OUTPUTS + tiles - 1) / tiles;
            auto ahead = (const char*)(weight + (first + OUTPUTS) * depth) + tile * depth * pace;
            auto run = count <= LANES ? multiply<1> : count <= 2 * LANES ? multiply<2> : multiply<MOST_VECTORS>;
            run(&words[tile * depth * MOST_VECTORS], weight + first * depth, out + tile * TILE * outputs + first, count,
                outputs - first, outputs, depth, ahead, pace);
        }
}
