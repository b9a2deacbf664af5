#include <offset.h>

static __global__ void add_offset(float *x) { x[threadIdx.x] += OFFSET; }

// The static runtime has its own last error, so the launcher returns that.
extern "C" int launch_add_offset(float *x, unsigned n, cudaStream_t stream) {
    add_offset<<<1, n, 0, stream>>>(x);
    return cudaGetLastError();
}

extern "C" float offset() { return OFFSET; }

extern "C" const char *runtime_status() {
    int count;
    return cudaGetErrorName(cudaGetDeviceCount(&count));
}
