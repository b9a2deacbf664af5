#include <cuda_runtime.h>

__device__ unsigned total;

__global__ void add_indices() { atomicAdd(&total, threadIdx.x); }

// As usual with <<<>>>, a failure shows only in the last error.
extern "C" void launch(unsigned threads) { add_indices<<<1, threads>>>(); }

extern "C" unsigned read_total() {
    unsigned value = 0;
    cudaMemcpyFromSymbol(&value, total, sizeof value);
    return value;
}
