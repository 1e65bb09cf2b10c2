// An fp32 matmul for the learner's linear layers, blocked as Goto and van de Geijn describe. See linear.py.
//
// Threads share a slab of a. Each keeps a block of b in its second cache, and a tile of sums in registers.
// They take work as they come free, since a shared machine's cores are unequal. No sum's order depends on that.
#include <memory>

#include "simd.h"

namespace {

constexpr int ROWS = 6, COLUMNS = 2 * LANES;
constexpr Index DEPTH = 576, BLOCK_ROWS = 256 * ROWS, BLOCK_COLUMNS = 3 * COLUMNS, ROWS_TO_PACK = 16 * ROWS;

// A matrix as lines that run along the axis that is summed over: a's rows, or b's columns.
struct Lines {
    const float* data;
    Index step, depth_step;

    Lines from(Index line, Index depth) const { return {data + line * step + depth * depth_step, step, depth_step}; }
};

// Copies lines into panels of [depth][WIDTH]. The last line fills what is left of the last panel.
template <int WIDTH>
void pack(Lines from, Index count, Index depth, float* __restrict to) {
    Index whole = count / WIDTH * WIDTH, first = 0;
    if (from.step == 1) {
        for (Index k = 0; k < depth; k++)
            for (first = 0; first < whole; first += WIDTH) {
                __builtin_prefetch(from.from(first, k + 4).data);
                memcpy(to + first * depth + k * WIDTH, from.from(first, k).data, WIDTH * sizeof(float));
            }
    } else if (from.depth_step == 1) {
        for (; first < whole; first += WIDTH)
            for (Index k = 0; k < depth; k += 16) {
                for (int line = WIDTH; line < 2 * WIDTH; line++) __builtin_prefetch(from.from(first + line, k).data);
                for (Index j = k; j < smaller(k + 16, depth); j++)
                    UNROLLED for (int line = 0; line < WIDTH; line++)
                        to[first * depth + j * WIDTH + line] = from.data[(first + line) * from.step + j];
            }
    }
    for (; first < count; first += WIDTH)
        for (Index k = 0; k < depth; k++)
            for (int line = 0; line < WIDTH; line++)
                to[first * depth + k * WIDTH + line] = *from.from(smaller(first + line, count - 1), k).data;
}

// One panel of each. `rows` and `columns` count what is left of the output, which may be less than a tile.
inline void multiply_tile(const float* a, const float* b, Index depth, float* out, Index pitch, Index rows,
                          Index columns, bool adds) {
    Floats sums[ROWS][2] = {};
    UNROLLED for (int r = 0; r < ROWS; r++) {
        __builtin_prefetch(out + r * pitch);
        __builtin_prefetch(out + r * pitch + COLUMNS - 1);
    }
#pragma GCC unroll 4
    for (Index k = 0; k < depth; k++, a += ROWS, b += COLUMNS) {
        __builtin_prefetch(b + 8 * COLUMNS);
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < 2; v++) sums[r][v] += a[r] * load(b + v * LANES);
    }
    if (rows >= ROWS && columns >= COLUMNS) {
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < 2; v++) {
                float* to = out + r * pitch + v * LANES;
                store(to, adds ? load(to) + sums[r][v] : sums[r][v]);
            }
        return;
    }
    float edge[ROWS][COLUMNS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < 2; v++) store(&edge[r][v * LANES], sums[r][v]);
    for (Index r = 0; r < ROWS && r < rows; r++)
        for (Index c = 0; c < COLUMNS && c < columns; c++)
            out[r * pitch + c] = (adds ? out[r * pitch + c] : 0) + edge[r][c];
}

struct alignas(64) Slab {
    float values[BLOCK_ROWS * DEPTH];
};

}  // namespace

// MKL is tuned for Intel's processors. With AVX-512, this kernel has not been measured against it.
extern "C" int is_amd_with_avx2() {
#ifdef __SSE4A__
    return LANES == 8;
#else
    return false;
#endif
}

// out [rows, columns] = a @ b, or with `adds` out += a @ b.
extern "C" void matmul(float* out, const float* a, const float* b, Index rows, Index columns, Index depth,
                       Index a_transposed, Index b_transposed, Index adds, Index threads) {
    Lines left = a_transposed ? Lines{a, 1, rows} : Lines{a, depth, 1};
    Lines right = b_transposed ? Lines{b, depth, 1} : Lines{b, 1, columns};
    static thread_local auto slab = std::make_unique<Slab>();
    float* packed_a = slab->values;
#pragma omp parallel num_threads(team(threads, rows * columns * depth / 32))
    for (Index i = 0; i < rows; i += BLOCK_ROWS)
        for (Index k = 0; k < depth; k += DEPTH) {
            Index height = smaller(BLOCK_ROWS, rows - i), deep = smaller(DEPTH, depth - k);
#pragma omp for schedule(dynamic)
            for (Index r = 0; r < height; r += ROWS_TO_PACK)
                pack<ROWS>(left.from(i + r, k), smaller(ROWS_TO_PACK, height - r), deep, packed_a + r * deep);
#pragma omp for schedule(dynamic)
            for (Index j = 0; j < columns; j += BLOCK_COLUMNS) {
                alignas(64) float packed_b[BLOCK_COLUMNS * DEPTH];
                Index width = smaller(BLOCK_COLUMNS, columns - j);
                pack<COLUMNS>(right.from(j, k), width, deep, packed_b);
                for (Index r = 0; r < height; r += ROWS)
                    for (Index c = 0; c < width; c += COLUMNS)
                        multiply_tile(packed_a + r * deep, packed_b + c * deep, deep, out + (i + r) * columns + j + c,
                                      columns, height - r, width - c, adds || k);
            }
        }
}
