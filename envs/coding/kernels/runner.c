// Calls a kernel on shared memory whenever the judge asks. It keeps no clock and sees no expected value.
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void kernel(const float* x, const float* y, float* out, long rows, long cols);

enum { UPLOAD, RUN, DOWNLOAD };
struct Request {
    long step, x, y, out, rows, cols;
};

int main(int count, char** words) {
    long bytes = atol(words[2]);
    float* shared = (float*)mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, atoi(words[1]), 0);
    float* memory = shared;
#ifdef __CUDACC__
    if (cudaMalloc(&memory, bytes)) return 1;
#endif
    struct Request r;
    while (write(1, "", 1) == 1 && read(0, &r, sizeof r) == sizeof r) {
        if (r.step == RUN) kernel(memory + r.x, memory + r.y, memory + r.out, r.rows, r.cols);
#ifdef __CUDACC__
        if (r.step == UPLOAD) cudaMemcpy(memory, shared, bytes, cudaMemcpyHostToDevice);
        if (r.step == DOWNLOAD) cudaMemcpy(shared, memory, bytes, cudaMemcpyDeviceToHost);
        // The whole device, so that work on another stream is timed too.
        if (cudaDeviceSynchronize()) return 1;
#endif
    }
    return 0;
}
