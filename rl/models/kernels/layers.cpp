// The elementwise parts of a decoder layer, each in one pass over [rows, width]. See layers.py.
#include "simd.h"

static float inverse_rms(const T* x, Index width, float epsilon) {
    Floats squares = {};
    for (Index i = 0; i < width; i += LANES) squares += load(x + i) * load(x + i);
    return 1 / sqrtf(sum(squares) / width + epsilon);
}

static Floats tanh(Floats x) { return 2 * sigmoid(2 * x) - 1; }

extern "C" {

void rms_norm(const T* x, const T* weight, T* out, Index rows, Index width, float epsilon, Index threads) {
#pragma omp parallel for num_threads(team(threads, rows * width))
    for (Index row = 0; row < rows * width; row += width) {
        float scale = inverse_rms(x + row, width, epsilon);
        for (Index i = 0; i < width; i += LANES) store(out + row + i, load(x + row + i) * scale * load(weight + i));
    }
}

// Each thread adds to its own row of d_weights.
void rms_norm_backward(const T* x, const T* weight, const T* d_out, T* d_x, float* d_weights, Index rows, Index width,
                       float epsilon, Index threads) {
#pragma omp parallel for schedule(static) num_threads(team(threads, rows * width))
    for (Index row = 0; row < rows * width; row += width) {
        float scale = inverse_rms(x + row, width, epsilon), *d_weight = d_weights + omp_get_thread_num() * width;
        Floats products = {};
        for (Index i = 0; i < width; i += LANES) {
            Floats product = load(d_out + row + i) * load(x + row + i) * scale;
            store(d_weight + i, load(d_weight + i) + product);
            products += product * load(weight + i);
        }
        float along = sum(products) * scale / width;
        for (Index i = 0; i < width; i += LANES)
            store(d_x + row + i, (load(d_out + row + i) * load(weight + i) - load(x + row + i) * along) * scale);
    }
}

void swiglu(const T* gate_up, T* out, Index rows, Index width, Index threads) {
#pragma omp parallel for num_threads(team(threads, rows * width))
    for (Index row = 0; row < rows * width; row += width)
        for (Index i = 0; i < width; i += LANES) {
            Floats gate = load(gate_up + 2 * row + i), up = load(gate_up + 2 * row + width + i);
            store(out + row + i, gate * sigmoid(gate) * up);
        }
}

void swiglu_backward(const T* gate_up, const T* d_out, T* d_gate_up, Index rows, Index width, Index threads) {
#pragma omp parallel for num_threads(team(threads, rows * width))
    for (Index row = 0; row < rows * width; row += width)
        for (Index i = 0; i < width; i += LANES) {
            Floats gate = load(gate_up + 2 * row + i), up = load(gate_up + 2 * row + width + i);
            Floats open = sigmoid(gate), d = load(d_out + row + i) * open;
            store(d_gate_up + 2 * row + i, d * up * (1 + gate * (1 - open)));
            store(d_gate_up + 2 * row + width + i, d * gate);
        }
}

void situ_glu(const T* gate_up, T* out, Index rows, Index width, float gate_cap, float up_cap, Index threads) {
#pragma omp parallel for num_threads(team(threads, rows * width))
    for (Index row = 0; row < rows * width; row += width)
        for (Index i = 0; i < width; i += LANES) {
            Floats gate = load(gate_up + 2 * row + i), up = load(gate_up + 2 * row + width + i);
            store(out + row + i, gate_cap * up_cap * tanh(gate * (1 / gate_cap)) * sigmoid(gate) * tanh(up * (1 / up_cap)));
        }
}

void situ_glu_backward(const T* gate_up, const T* d_out, T* d_gate_up, Index rows, Index width, float gate_cap,
                       float up_cap, Index threads) {
#pragma omp parallel for num_threads(team(threads, rows * width))
    for (Index row = 0; row < rows * width; row += width)
        for (Index i = 0; i < width; i += LANES) {
            Floats gate = load(gate_up + 2 * row + i), open = sigmoid(gate), d = load(d_out + row + i) * open;
            Floats a = tanh(gate * (1 / gate_cap)), b = tanh(load(gate_up + 2 * row + width + i) * (1 / up_cap));
            store(d_gate_up + 2 * row + i, d * up_cap * b * (1 - a * a + gate_cap * a * (1 - open)));
            store(d_gate_up + 2 * row + width + i, d * gate_cap * a * (1 - b * b));
        }
}

// x is [rows, heads, width]. A direction of -1 turns the other way, which is the backward pass.
void rotate(const T* x, const float* cos, const float* sin, T* out, Index rows, Index heads, Index width,
            float direction, Index threads) {
#pragma omp parallel for num_threads(team(threads, rows * heads * width))
    for (Index row = 0; row < rows; row++)
        for (Index head = row * heads * width; head < (row + 1) * heads * width; head += width) {
            float twice[2 * width];  // Holding the head twice over lets any lane read its partner, half a head on.
            for (Index i = 0; i < width; i += LANES) {
                store(twice + i, load(x + head + i));
                store(twice + width + i, load(x + head + i));
            }
            for (Index i = 0; i < width; i += LANES) {
                Floats partner = load(twice + width / 2 + i) * load(sin + row * width + i) * direction;
                store(out + head + i, load(twice + i) * load(cos + row * width + i) + partner);
            }
        }
}
}
