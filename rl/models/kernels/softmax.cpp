// The softmax of logits [rows, width] times `scale`, over the first `used` of each row. See softmax.py.
#include "simd.h"

// Lanes past `used` get a logit that no softmax can see.
static Floats scaled(const T* row, Index at, Index used, float scale) {
    if (at + LANES <= used) return load(row + at) * scale;
    T last[LANES] = {};
    for (Index i = at; i < used; i++) last[i - at] = row[i];
    Floats v = load(last) * scale;
    for (Index lane = larger(used - at, Index{0}); lane < LANES; lane++) v[lane] = -1e30f;
    return v;
}

extern "C" {

void normalize(const T* logits, float* log_totals, float* entropies, Index rows, Index width, Index used, float scale,
               Index threads) {
#pragma omp parallel for num_threads(team(threads, rows * width))
    for (Index row = 0; row < rows; row++) {
        Floats peaks = splat(-INFINITY), totals = {}, moments = {};
        for (Index i = 0; i < used; i += LANES) peaks = larger(peaks, scaled(logits + row * width, i, used, scale));
        float peak = fold(peaks, larger);
        for (Index i = 0; i < used; i += LANES) {
            Floats below = scaled(logits + row * width, i, used, scale) - peak, weight = exponential(below);
            totals += weight;
            moments += weight * below;
        }
        log_totals[row] = peak + logf(sum(totals));
        entropies[row] = logf(sum(totals)) - sum(moments) / sum(totals);
    }
}

void logprob_backward(const T* logits, const Index* targets, const float* log_totals, const float* d_logprobs,
                      T* d_logits, Index rows, Index width, Index used, float scale, Index threads) {
#pragma omp parallel for num_threads(team(threads, rows * width))
    for (Index row = 0; row < rows; row++)
        for (Index i = 0; i < width; i += LANES) {
            Floats d = -exponential(scaled(logits + row * width, i, used, scale) - log_totals[row]);
            if (targets[row] >= i && targets[row] < i + LANES) d[targets[row] - i] += 1;
            T last[LANES], *to = d_logits + row * width + i;
            store(i + LANES <= width ? to : last, d * (d_logprobs[row] * scale));
            if (i + LANES > width) memcpy(to, last, (width - i) * sizeof(T));
        }
}
}
