// Attention along the paths of a token tree. No masked pair is computed, bar a tile's corner. See attention.py.
//
// A "lane" is one query under one of the heads that share a key head. Long runs go in tiles, with lanes across the
// vector, so each key is read once for a whole tile. A decoding query has too few lanes for that and goes alone.
#include <vector>

#include "simd.h"

namespace {

constexpr int TILE = 2 * LANES;
constexpr int ROWS = LANES == 16 ? 8 : 4;  // ROWS x 2 vectors of sums stay in registers.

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
    for (Index head = 0; head < shape.key_heads; head++)
        for (const Run* run = runs; run < runs + shape.runs; run++)
            for (Index lane = 0, lanes = run->queries * shape.heads / shape.key_heads; lane < lanes; lane += TILE)
                tiles.push_back({*run, head, lane, smaller(lanes - lane, Index{TILE}), paths + run->path, &shape});
    for (Tile& tile : tiles) tile.skip_to_window(0);
    return tiles;
}

// emit(i, column, the sum over k of a[i * row_step + k * k_step] * b[k][column]), for i < rows.
template <int COLUMNS, class Emit>
void product(Index rows, Index depth, const float* a, Index row_step, Index k_step, const float* b, Emit emit) {
    constexpr int VECTORS = COLUMNS % TILE ? 1 : 2;
    for (Index i = 0; i < rows; i += ROWS)
        for (int column = 0; column < COLUMNS; column += VECTORS * LANES) {
            Floats sums[ROWS][VECTORS] = {};
            for (Index k = 0; k < depth; k++)
                for (int r = 0; r < ROWS; r++)
                    for (int v = 0; v < VECTORS; v++)
                        sums[r][v] += a[(i + r) * row_step + k * k_step] * load(b + k * COLUMNS + column + v * LANES);
            for (int r = 0; r < ROWS; r++)
                for (int v = 0; v < VECTORS && i + r < rows; v++) emit(i + r, column + v * LANES, sums[r][v]);
        }
}

// One thread's buffers, for heads of width W.
template <int W>
struct Workspace {
    std::vector<float> keys, values, weights, slopes;  // [keys][W] twice, [keys][TILE] twice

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

    void gather(const Tile& tile, const T* from, std::vector<float>& to) {
        to.resize(larger(to.size(), size_t(tile.keys() + ROWS) * W));
        for (Index j = 0, count = tile.keys(); j < count; j++)
            for (int d = 0; d < W; d += LANES) store(&to[j * W + d], load(from + tile.key_at(j) + d));
    }

    // out[key][lane] = rows[key] . block[lane]
    void compare(Index count, const std::vector<float>& rows, const Block& block, std::vector<float>& out) {
        out.resize(larger(out.size(), size_t(count + ROWS) * TILE));
        product<TILE>(count, W, rows.data(), W, 1, block.by_feature,
                      [to = out.data()](Index j, int lane, Floats v) { store(to + j * TILE + lane, v); });
    }

    // out[lane] = scale * the sum over keys of mix[key][lane] * rows[key]
    void blend(const Tile& tile, const std::vector<float>& mix, const std::vector<float>& rows, float scale, T* out) {
        product<W>(tile.lanes, tile.keys(), mix.data(), 1, TILE, rows.data(),
                   [&](Index lane, int d, Floats v) { store(out + tile.query_at(lane) + d, v * scale); });
    }

    // out[key] += the sum over lanes of mix[key][lane] * block[lane]
    void scatter(const Tile& tile, const std::vector<float>& mix, const Block& block, float* out) {
        product<W>(tile.keys(), tile.lanes, mix.data(), TILE, 1, block.by_lane, [&](Index j, int d, Floats v) {
            float* to = out + tile.key_at(j) + d;
            store(to, load(to) + v);
        });
    }

    void weigh(const Tile& tile, const Block& queries, const T* key, const T* value) {
        Index count = tile.keys();
        gather(tile, key, keys);
        gather(tile, value, values);
        compare(count, keys, queries, weights);
        for (Index lane = 0; lane < TILE; lane++) {
            for (Index j = 0, hidden = tile.hidden(lane); j < hidden; j++) weights[j * TILE + lane] = -INFINITY;
            for (Index j = tile.visible(lane); j < count; j++) weights[j * TILE + lane] = -INFINITY;
        }
        for (float* first = weights.data(); first < weights.data() + TILE; first += LANES) {
            float* end = first + count * TILE;
            Floats peak = load(first), total = {};
            for (float* w = first; w < end; w += TILE) peak = larger(peak, load(w));
            for (float* w = first; w < end; w += TILE) store(w, exponential(load(w) - peak)), total += load(w);
            Floats inverse = 1 / total;
            for (float* w = first; w < end; w += TILE) store(w, load(w) * inverse);
        }
    }

    // G lanes of one query, with features across the vector.
    template <int G>
    void forward_alone(Tile tile, Index lane, const T* query, const T* key, const T* value, float scale, T* out) {
        constexpr int N = W / LANES;
        tile.skip_to_window(lane);
        Index count = tile.visible(lane), at = tile.query_at(lane), pitch = (count + LANES - 1) / LANES * LANES;
        weights.assign(G * pitch, -INFINITY);
        float *w = weights.data(), totals[G];
        Floats q[G][N], mixed[G][N] = {};
        for (int g = 0; g < G; g++)
            for (int d = 0; d < N; d++) q[g][d] = load(query + at + g * W + d * LANES) * scale;
        for (Index j = 0; j < count; j++) {
            for (Index d = 0, ahead = tile.key_at(smaller(j + 8, count - 1)); d < W; d += 64 / sizeof(T))
                __builtin_prefetch(key + ahead + d), __builtin_prefetch(value + ahead + d);
            Floats products[G] = {};
            for (int d = 0; d < N; d++)
                for (int g = 0; g < G; g++) products[g] += q[g][d] * load(key + tile.key_at(j) + d * LANES);
            for (int g = 0; g < G; g++) w[g * pitch + j] = sum(products[g]);
        }
        for (int g = 0; g < G; g++) {
            Floats peaks = load(w + g * pitch), total = {};
            for (Index i = g * pitch; i < (g + 1) * pitch; i += LANES) peaks = larger(peaks, load(w + i));
            float peak = fold(peaks, larger);
            for (Index i = g * pitch; i < (g + 1) * pitch; i += LANES)
                store(w + i, exponential(load(w + i) - peak)), total += load(w + i);
            totals[g] = sum(total);
        }
        for (Index j = 0; j < count; j++)
            for (int d = 0; d < N; d++)
                for (int g = 0; g < G; g++) mixed[g][d] += w[g * pitch + j] * load(value + tile.key_at(j) + d * LANES);
        for (int g = 0; g < G; g++)
            for (int d = 0; d < N; d++) store(out + at + g * W + d * LANES, mixed[g][d] / totals[g]);
    }

    void forward(const Tile& tile, const T* query, const T* key, const T* value, float scale, T* out) {
        if (tile.lanes > TILE / 4) {
            weigh(tile, Block(tile, query, scale), key, value);
            return blend(tile, weights, values, 1, out);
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
        for (Index lane = 0, end = tile.keys() * TILE; lane < TILE; lane += LANES) {
            float *w = weights.data(), *s = slopes.data();
            Floats mean = {};
            for (Index i = lane; i < end; i += TILE) mean += load(w + i) * load(s + i);
            for (Index i = lane; i < end; i += TILE) store(s + i, load(w + i) * (load(s + i) - mean));
        }
        blend(tile, slopes, keys, scale, d_query);
        scatter(tile, slopes, queries, d_key);
        scatter(tile, weights, d_outs, d_value);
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
