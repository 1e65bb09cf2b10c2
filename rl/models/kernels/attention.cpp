// Attention along the paths of a token tree. No masked pair is computed, bar a tile's corner. See attention.py.
//
// A "lane" is one query under one of the heads that share a key head. Long runs go in tiles, with lanes across the
// vector, so each key is read once for a whole tile. A decoding query has too few lanes for that and goes alone.
#include <vector>

#include "simd.h"

namespace {

constexpr int TILE = 2 * LANES;
constexpr int ROWS = LANES == 16 ? 8 : 6;  // ROWS x 2 vectors of sums stay in registers.

struct Run {
    Index first_query, queries, path, first_position;
};

struct Shape {
    Index runs, heads, key_heads, width, window;
};

// Up to TILE lanes of one run and one key head. Its keys are numbered from the first in its first lane's window.
struct Tile {
    Run run;
    Index key_head, first_lane, lanes;
    const Index* path;
    const Shape* shape;
    Index skipped = 0;

    void skip_to_window(Index lane) {
        Index count = hidden(lane);
        skipped += count;
        path += count;
    }

    Index group() const { return shape->heads / shape->key_heads; }
    Index query(Index lane) const { return (first_lane + lane) / group(); }
    Index visible(Index lane) const { return run.first_position + query(smaller(lane, lanes - 1)) + 1 - skipped; }
    Index hidden(Index lane) const { return larger(visible(lane) - shape->window, Index{0}); }
    Index keys() const { return visible(lanes - 1); }
    Index key_at(Index j) const { return (path[j] * shape->key_heads + key_head) * shape->width; }
    Index query_at(Index lane) const {
        Index head = key_head * group() + (first_lane + lane) % group();
        return ((run.first_query + query(lane)) * shape->heads + head) * shape->width;
    }
};

std::vector<Tile> tiles_of(const Run* runs, const Index* paths, const Shape& shape) {
    std::vector<Tile> tiles;
    // A node's heads lie side by side, so a run's heads go one after another.
    for (const Run* run = runs; run < runs + shape.runs; run++)
        for (Index head = 0; head < shape.key_heads; head++)
            for (Index lane = 0, lanes = run->queries * shape.heads / shape.key_heads; lane < lanes; lane += TILE)
                tiles.push_back({*run, head, lane, smaller(lanes - lane, Index{TILE}), paths + run->path, &shape});
    for (Tile& tile : tiles) tile.skip_to_window(0);
    return tiles;
}

// Floats that start on a cache line, so that no vector straddles two. Growing keeps what is there.
class Buffer {
    struct alignas(64) Line {
        float values[16];
    };
    std::vector<Line> lines;

   public:
    float* at_least(Index count) {
        lines.resize(larger(lines.size(), size_t(count / 16 + 1)));
        return data();
    }
    float* data() { return reinterpret_cast<float*>(lines.data()); }
};

// a times b, where a's item (i, k) is at i * ROW_STEP + k * K_STEP, and b is [depth][COLUMNS].
// Each sum starts from start(i, column) and goes to emit(i, column, sum). Both must take up to ROWS rows too many.
template <int COLUMNS, int ROW_STEP, int K_STEP>
struct Product {
    static constexpr int VECTORS = COLUMNS % TILE ? 1 : 2;

    template <int R, class Start, class Emit>
    static void some_rows(Index i, Index depth, const float* a, const float* b, Start start, Emit emit) {
        for (int column = 0; column < COLUMNS; column += VECTORS * LANES) {
            Floats sums[R][VECTORS];
            UNROLLED for (int r = 0; r < R; r++)
                UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = start(i + r, column + v * LANES);
            const float *from_a = a + i * ROW_STEP, *from_b = b + column;
            for (Index k = 0; k < depth; k++, from_a += K_STEP, from_b += COLUMNS)
                UNROLLED for (int r = 0; r < R; r++)
                    UNROLLED for (int v = 0; v < VECTORS; v++)
                        sums[r][v] += from_a[r * ROW_STEP] * load(from_b + v * LANES);
            UNROLLED for (int r = 0; r < R; r++)
                UNROLLED for (int v = 0; v < VECTORS; v++) emit(i + r, column + v * LANES, sums[r][v]);
        }
    }

    template <class Start, class Emit>
    static void run(Index rows, Index depth, const float* a, const float* b, Start start, Emit emit) {
        Index i = 0;
        for (; rows - i > 4; i += ROWS) some_rows<ROWS>(i, depth, a, b, start, emit);
        if (i < rows) some_rows<4>(i, depth, a, b, start, emit);
    }
};

constexpr auto zeros = [](Index, int) { return Floats{}; };

// One thread's buffers, for heads of width W.
template <int W>
struct Workspace {
    Buffer weights, slopes;  // [keys][TILE]

    // The tile's keys and values as [keys][W], and where each came from. They point into the buffers below.
    const float *keys, *values;
    const Index* sources;
    // A stretch of one path under one key head. A run's next tile needs only a few keys more.
    Buffer gathered_keys, gathered_values;
    std::vector<Index> gathered_sources;
    const Index* gathered_path = nullptr;
    Index gathered_head = -1;

    // A tile's queries or their gradients, laid out both ways. Unused lanes are zero.
    struct Block {
        alignas(64) float by_lane[TILE * W] = {}, by_feature[W * TILE];

        Block(const Tile& tile, const T* from, float scale) {
            for (Index lane = 0; lane < tile.lanes; lane++)
                for (Index d = 0, at = tile.query_at(lane); d < W; d += LANES)
                    store(by_lane + lane * W + d, load(from + at + d) * scale);
            for (int d = 0; d < W; d++)
                for (int lane = 0; lane < TILE; lane++) by_feature[d * TILE + lane] = by_lane[lane * W + d];
        }
    };

    void gather(const Tile& tile, const T* key, const T* value) {
        Index held = gathered_sources.size();
        if (tile.key_head != gathered_head || tile.path < gathered_path || tile.path >= gathered_path + held) {
            gathered_head = tile.key_head;
            gathered_path = tile.path;
            gathered_sources.clear();
        }
        Index first = tile.path - gathered_path, end = first + tile.keys();
        float* to_keys = gathered_keys.at_least((end + ROWS) * W);
        float* to_values = gathered_values.at_least((end + ROWS) * W);
        for (Index j = gathered_sources.size(); j < end; j++) {
            Index at = tile.key_at(j - first);
            gathered_sources.push_back(at);
            for (int d = 0; d < W; d += LANES) {
                store(to_keys + j * W + d, load(key + at + d));
                store(to_values + j * W + d, load(value + at + d));
            }
        }
        keys = to_keys + first * W;
        values = to_values + first * W;
        sources = gathered_sources.data() + first;
    }

    // out[key][lane] = rows[key] . block[lane]
    void compare(Index count, const float* rows, const Block& block, Buffer& out) {
        float* to = out.at_least((count + ROWS) * TILE);
        Product<TILE, W, 1>::run(count, W, rows, block.by_feature, zeros,
                                 [=](Index j, int lane, Floats v) { store(to + j * TILE + lane, v); });
    }

    // out[lane] = scale * the sum over keys of mix[key][lane] * rows[key]
    void blend(const Tile& tile, const float* mix, const float* rows, float scale, T* out) {
        // Rows are read several times over, so take as many at once as stay in the first cache.
        constexpr Index AT_ONCE = 4096 / W;
        alignas(64) float sums[(TILE + ROWS) * W] = {};
        for (Index j = 0, count = tile.keys(); j < count; j += AT_ONCE)
            Product<W, 1, TILE>::run(
                tile.lanes, smaller(count - j, AT_ONCE), mix + j * TILE, rows + j * W,
                [&](Index lane, int d) { return load(sums + lane * W + d); },
                [&](Index lane, int d, Floats v) { store(sums + lane * W + d, v); });
        for (Index lane = 0; lane < tile.lanes; lane++)
            for (Index d = 0, at = tile.query_at(lane); d < W; d += LANES)
                store(out + at + d, load(sums + lane * W + d) * scale);
    }

    // out[key] += the sum over lanes of mix[key][lane] * block[lane]
    void scatter(const Tile& tile, const float* mix, const Block& block, float* out) {
        Product<W, TILE, 1>::run(tile.keys(), tile.lanes, mix, block.by_lane, zeros,
                                 [=, count = tile.keys(), at = sources](Index j, int d, Floats v) {
                                     if (j < count) add(out + at[j] + d, v);
                                 });
    }

    void weigh(const Tile& tile, const Block& queries, const T* key, const T* value) {
        Index count = tile.keys();
        gather(tile, key, value);
        compare(count, keys, queries, weights);
        float *first = weights.data(), *end = first + count * TILE;
        for (Index lane = 0; lane < TILE; lane++) {
            for (Index j = 0, hidden = tile.hidden(lane); j < hidden; j++) first[j * TILE + lane] = -INFINITY;
            for (Index j = tile.visible(lane); j < count; j++) first[j * TILE + lane] = -INFINITY;
        }
        Floats peaks[2] = {load(first), load(first + LANES)}, totals[2] = {};
        for (float* w = first; w < end; w += TILE)
            UNROLLED for (int v = 0; v < 2; v++) peaks[v] = larger(peaks[v], load(w + v * LANES));
        for (float* w = first; w < end; w += TILE)
            UNROLLED for (int v = 0; v < 2; v++) {
                store(w + v * LANES, exponential(load(w + v * LANES) - peaks[v]));
                totals[v] += load(w + v * LANES);
            }
        Floats inverses[2] = {1 / totals[0], 1 / totals[1]};
        for (float* w = first; w < end; w += TILE)
            UNROLLED for (int v = 0; v < 2; v++) store(w + v * LANES, load(w + v * LANES) * inverses[v]);
    }

    // G lanes of one query, with features across the vector.
    template <int G>
    void forward_alone(Tile tile, Index lane, const T* query, const T* key, const T* value, float scale, T* out) {
        constexpr int N = W / LANES;
        tile.skip_to_window(lane);
        Index count = tile.visible(lane), at = tile.query_at(lane), pitch = (count + LANES - 1) / LANES * LANES;
        float *w = weights.at_least(G * pitch), totals[G];
        for (int g = 1; g <= G; g++) store(w + g * pitch - LANES, splat(-INFINITY));
        const Index *path = tile.path, row_size = tile.shape->key_heads * W;
        key += tile.key_head * W;
        value += tile.key_head * W;
        Floats q[G][N];
        for (int g = 0; g < G; g++)
            for (int d = 0; d < N; d++) q[g][d] = load(query + at + g * W + d * LANES) * scale;
        for (Index j = 0; j < count; j++) {
            for (Index d = 0, ahead = path[smaller(j + 8, count - 1)] * row_size; d < W; d += 64 / sizeof(T))
                __builtin_prefetch(key + ahead + d), __builtin_prefetch(value + ahead + d);
            Floats products[G] = {};
            const T* row = key + path[j] * row_size;
            UNROLLED for (int d = 0; d < N; d++)
                UNROLLED for (int g = 0; g < G; g++) products[g] += q[g][d] * load(row + d * LANES);
            UNROLLED for (int g = 0; g < G; g++) w[g * pitch + j] = sum(products[g]);
        }
        for (int g = 0; g < G; g++) {
            Floats peaks = load(w + g * pitch), total = {};
            for (Index i = g * pitch; i < (g + 1) * pitch; i += LANES) peaks = larger(peaks, load(w + i));
            float peak = fold(peaks, larger);
            for (Index i = g * pitch; i < (g + 1) * pitch; i += LANES)
                store(w + i, exponential(load(w + i) - peak)), total += load(w + i);
            totals[g] = sum(total);
        }
        // As many features at once as have room in registers.
        constexpr int PART = smaller(N, G == 1 || LANES == 16 ? 8 : 4);
        for (int first = 0; first < W; first += PART * LANES) {
            Floats mixed[G][PART] = {};
            for (Index j = 0; j < count; j++) {
                const T* row = value + path[j] * row_size + first;
                UNROLLED for (int d = 0; d < PART; d++)
                    UNROLLED for (int g = 0; g < G; g++) mixed[g][d] += w[g * pitch + j] * load(row + d * LANES);
            }
            UNROLLED for (int g = 0; g < G; g++)
                UNROLLED for (int d = 0; d < PART; d++)
                    store(out + at + g * W + first + d * LANES, mixed[g][d] / totals[g]);
        }
    }

    void forward(const Tile& tile, const T* query, const T* key, const T* value, float scale, T* out) {
        if (tile.lanes > TILE / 4) {
            weigh(tile, Block(tile, query, scale), key, value);
            return blend(tile, weights.data(), values, 1, out);
        }
        for (Index lane = 0, count; lane < tile.lanes; lane += count) {
            count = 1;
            while (count < 3 && lane + count < tile.lanes && tile.query(lane + count) == tile.query(lane)) count++;
            if (count == 1) forward_alone<1>(tile, lane, query, key, value, scale, out);
            if (count == 2) forward_alone<2>(tile, lane, query, key, value, scale, out);
            if (count == 3) forward_alone<3>(tile, lane, query, key, value, scale, out);
        }
    }

    void backward(const Tile& tile, const T* query, const T* key, const T* value, const T* d_out, float scale,
                  T* d_query, float* d_key, float* d_value) {
        Block queries(tile, query, scale), d_outs(tile, d_out, 1);
        weigh(tile, queries, key, value);
        compare(tile.keys(), values, d_outs, slopes);
        float *w = weights.data(), *s = slopes.data();
        for (Index lane = 0, end = tile.keys() * TILE; lane < TILE; lane += LANES) {
            Floats mean = {};
            for (Index i = lane; i < end; i += TILE) mean += load(w + i) * load(s + i);
            for (Index i = lane; i < end; i += TILE) store(s + i, load(w + i) * (load(s + i) - mean));
        }
        blend(tile, s, keys, scale, d_query);
        scatter(tile, s, queries, d_key);
        scatter(tile, w, d_outs, d_value);
    }
};

// A fixed deal of tiles to threads keeps the order of sums, and so the result, the same on every run.
template <int W = 16, class Work>
void for_each_tile(const Run* runs, const Index* paths, const Shape& shape, Index threads, Work work) {
    if constexpr (W < 128)
        if (shape.width != W) return for_each_tile<2 * W>(runs, paths, shape, threads, work);
    std::vector<Tile> tiles = tiles_of(runs, paths, shape);
#pragma omp parallel num_threads(threads)
    {
        Workspace<W> workspace;
#pragma omp for schedule(static, 4)
        for (size_t i = 0; i < tiles.size(); i++) work(workspace, Tile(tiles[i]));
    }
}

}  // namespace

extern "C" {

void attend(const T* query, const T* key, const T* value, const Run* runs, const Index* paths, T* out, Index count,
            Index heads, Index key_heads, Index width, Index window, float scale, Index threads) {
    for_each_tile(runs, paths, {count, heads, key_heads, width, window}, threads,
                  [=](auto& workspace, const Tile& tile) { workspace.forward(tile, query, key, value, scale, out); });
}

// Runs share keys, so each thread adds to its own [2][key_size] of d_keys_values.
void attend_backward(const T* query, const T* key, const T* value, const Run* runs, const Index* paths, const T* d_out,
                     T* d_query, float* d_keys_values, Index key_size, Index count, Index heads, Index key_heads,
                     Index width, Index window, float scale, Index threads) {
    Shape shape = {count, heads, key_heads, width, window};
    for_each_tile(runs, paths, shape, threads, [=](auto& workspace, const Tile& tile) {
        float* own = d_keys_values + omp_get_thread_num() * 2 * key_size;
        workspace.backward(tile, query, key, value, d_out, scale, d_query, own, own + key_size);
    });
}
}
