// A depthwise convolution whose taps may be any earlier rows, and then swish. See convolution.py.
#include "simd.h"

namespace {

struct Inputs {
    const T *x, *weight, *tails;
    const Index* taps;
    Index count, width;

    Floats tap(Index node, Index j, Index i) const {
        Index row = taps[node * count + j];
        return load((row < 0 ? tails + ~row * width : x + row * width) + i);
    }
    Floats mixed(Index node, Index i) const {
        Floats total = {};
        for (Index j = 0; j < count; j++) total += tap(node, j, i) * load(weight + j * width + i);
        return total;
    }
};

}  // namespace

extern "C" {

void convolve(const T* x, const T* weight, const Index* taps, const T* tails, T* out, Index nodes, Index count,
              Index width, Index threads) {
    Inputs in{x, weight, tails, taps, count, width};
#pragma omp parallel for num_threads(team(threads, nodes * width))
    for (Index node = 0; node < nodes; node++)
        for (Index i = 0; i < width; i += LANES) {
            Floats mixed = in.mixed(node, i);
            store(out + node * width + i, mixed * sigmoid(mixed));
        }
}

// Many nodes add to one row, so threads divide the channels.
void convolve_backward(const T* x, const T* weight, const Index* taps, const T* tails, const T* d_out, float* d_x,
                       float* d_weight, Index nodes, Index count, Index width, Index threads) {
    Inputs in{x, weight, tails, taps, count, width};
#pragma omp parallel for num_threads(team(threads, nodes * width))
    for (Index part = 0; part < threads; part++) {
        Index begin = width / LANES * part / threads * LANES, end = width / LANES * (part + 1) / threads * LANES;
        for (Index node = 0; node < nodes; node++)
            for (Index i = begin; i < end; i += LANES) {
                Floats mixed = in.mixed(node, i), open = sigmoid(mixed);
                Floats d = load(d_out + node * width + i) * open * (1 + mixed * (1 - open));
                for (Index j = 0; j < count; j++) {
                    add(d_weight + j * width + i, d * in.tap(node, j, i));
                    if (Index row = taps[node * count + j]; row >= 0)
                        add(d_x + row * width + i, d * load(weight + j * width + i));
                }
            }
    }
}
}
