// The delta rule, one head at a time, over stretches of a token tree. See recurrence.py.
//
// A small state stays in the cache, so on a CPU stepping through a stretch beats the chunked form's many products.
#include <vector>

#include "simd.h"

namespace {

struct Stretch {
    Index first, count, origin;
};

struct Inputs {
    const T* qkv;
    const float *g, *beta;
    const Stretch* table;
    const float *saved, *ends;
    Index stretches, heads;
};

// One node under one head. A state has a row for each channel of the key.
template <int W>
struct Token {
    alignas(64) float q[W], k[W], v[W], decay[W], error[W];
    float beta, q_scale, k_scale;

    static Index at(const Inputs& in, Index node, Index part, Index head) {
        return ((node * 3 + part) * in.heads + head) * W;
    }

    static float unit(const T* from, float* to) {
        Floats squares = {};
        for (int i = 0; i < W; i += LANES) squares += load(from + i) * load(from + i);
        float scale = 1 / sqrtf(sum(squares) + 1e-6f);
        for (int i = 0; i < W; i += LANES) store(to + i, load(from + i) * scale);
        return scale;
    }

    static void unit_backward(const float* unit, float scale, const float* d, T* to) {
        Floats products = {};
        for (int i = 0; i < W; i += LANES) products += load(unit + i) * load(d + i);
        float along = sum(products);
        for (int i = 0; i < W; i += LANES) store(to + i, (load(d + i) - load(unit + i) * along) * scale);
    }

    void read(const Inputs& in, Index node, Index head) {
        q_scale = unit(in.qkv + at(in, node, 0, head), q);
        k_scale = unit(in.qkv + at(in, node, 1, head), k);
        beta = in.beta[node * in.heads + head];
        for (int i = 0; i < W; i += LANES) {
            store(v + i, load(in.qkv + at(in, node, 2, head) + i));
            store(decay + i, exponential(load(in.g + (node * in.heads + head) * W + i)));
        }
    }

    // `before` may be `after`.
    void step(const float* before, float* after, T* out) {
        for (int j = 0; j < W; j += LANES) {
            Floats recalled[2] = {}, result[2] = {};
            for (int i = 0; i < W; i++) recalled[i % 2] += k[i] * decay[i] * load(before + i * W + j);
            store(error + j, load(v + j) - recalled[0] - recalled[1]);
            Floats written = beta * load(error + j);
            for (int i = 0; i < W; i++) {
                Floats row = decay[i] * load(before + i * W + j) + k[i] * written;
                store(after + i * W + j, row);
                result[i % 2] += q[i] * row;
            }
            if (out) store(out + j, result[0] + result[1]);
        }
    }

    // Takes `d_state` from after this node to before it, and returns beta's gradient.
    float step_back(const float* before, const float* after, const T* d_out, float* d_state, T* d_q_out, T* d_k_out,
                    T* d_v, float* d_g) const {
        alignas(64) float d_q[W], d_k[W], d_error[W];
        Floats d_beta = {};
        for (int j = 0; j < W; j += LANES) {
            Floats d = load(d_out + j), d_written = {};
            for (int i = 0; i < W; i++) {
                add(d_state + i * W + j, q[i] * d);
                d_written += k[i] * load(d_state + i * W + j);
            }
            d_beta += d_written * load(error + j);
            store(d_error + j, beta * d_written);
            store(d_v + j, beta * d_written);
        }
        for (int i = 0; i < W; i++) {
            Floats for_q = {}, for_k = {}, for_g = {};
            for (int j = 0; j < W; j += LANES) {
                Floats faded = decay[i] * load(before + i * W + j), d_row = load(d_state + i * W + j);
                for_q += load(after + i * W + j) * load(d_out + j);
                for_k += d_row * beta * load(error + j) - faded * load(d_error + j);
                d_row -= k[i] * load(d_error + j);
                for_g += d_row * faded;
                store(d_state + i * W + j, decay[i] * d_row);
            }
            d_q[i] = sum(for_q), d_k[i] = sum(for_k), d_g[i] = sum(for_g);
        }
        unit_backward(q, q_scale, d_q, d_q_out);
        unit_backward(k, k_scale, d_k, d_k_out);
        return sum(d_beta);
    }
};

template <int W>
const float* start(const Inputs& in, const Stretch& stretch, Index head) {
    Index origin = stretch.origin;
    return (origin < 0 ? in.saved : in.ends) + ((origin < 0 ? ~origin : origin) * in.heads + head) * W * W;
}

template <int W>
void forward(const Inputs& in, Index head, float* ends, T* out) {
    Token<W> token;
    for (Index s = 0; s < in.stretches; s++) {
        const Stretch& stretch = in.table[s];
        const float* before = start<W>(in, stretch, head);
        float* state = ends + (s * in.heads + head) * W * W;
        for (Index node = stretch.first; node < stretch.first + stretch.count; node++, before = state) {
            token.read(in, node, head);
            token.step(before, state, out + (node * in.heads + head) * W);
        }
    }
}

template <int W>
void backward(const Inputs& in, Index head, const T* d_out, T* d_qkv, float* d_g, float* d_beta, float* d_ends) {
    std::vector<Token<W>> tokens;
    std::vector<float> states;
    for (Index s = in.stretches; s--;) {
        auto [first, count, origin] = in.table[s];
        tokens.resize(larger(tokens.size(), size_t(count)));
        states.resize((tokens.size() + 1) * W * W);
        auto state = [&](Index t) { return states.data() + t * W * W; };
        memcpy(state(0), start<W>(in, in.table[s], head), W * W * sizeof(float));
        for (Index t = 0; t < count; t++) {
            tokens[t].read(in, first + t, head);
            tokens[t].step(state(t), state(t + 1), nullptr);
        }
        float* d_state = d_ends + (s * in.heads + head) * W * W;
        for (Index t = count; t--;) {
            Index own = (first + t) * in.heads + head;
            auto d = [&](Index part) { return d_qkv + Token<W>::at(in, first + t, part, head); };
            d_beta[own] =
                tokens[t].step_back(state(t), state(t + 1), d_out + own * W, d_state, d(0), d(1), d(2), d_g + own * W);
        }
        for (int i = 0; origin >= 0 && i < W * W; i += LANES)
            add(d_ends + (origin * in.heads + head) * W * W + i, load(d_state + i));
    }
}

}  // namespace

#define BY_WIDTH(function) \
    (width == 16 ? function<16> : width == 32 ? function<32> : width == 64 ? function<64> : function<128>)

extern "C" {

void recur(const T* qkv, const float* g, const float* beta, const Stretch* table, const float* saved, float* ends,
           T* out, Index stretches, Index heads, Index width, Index threads) {
    Inputs in{qkv, g, beta, table, saved, ends, stretches, heads};
#pragma omp parallel for num_threads(threads)
    for (Index head = 0; head < heads; head++) BY_WIDTH(forward)(in, head, ends, out);
}

void recur_backward(const T* qkv, const float* g, const float* beta, const Stretch* table, const float* saved,
                    const float* ends, const T* d_out, T* d_qkv, float* d_g, float* d_beta, float* d_ends,
                    Index stretches, Index heads, Index width, Index threads) {
    Inputs in{qkv, g, beta, table, saved, ends, stretches, heads};
#pragma omp parallel for num_threads(threads)
    for (Index head = 0; head < heads; head++) BY_WIDTH(backward)(in, head, d_out, d_qkv, d_g, d_beta, d_ends);
}
}
