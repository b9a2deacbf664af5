// The kernels of `kernels.rs`.

struct Affine {
    double scale;
    int shift;
    unsigned char steps[4];
};

extern "C" {

__constant__ unsigned factor = 3;
__device__ unsigned totals[3];

__global__ void scalars(double *out, unsigned char a, double b, short c, bool d, float e, size_t f,
                        const int *null, Affine g) {
    double values[] = {(double)a, b, (double)c, (double)d, e, (double)f, (double)(null == 0),
                       g.scale, (double)g.shift, (double)g.steps[3]};
    for (int i = 0; i < 10; i++) out[i] = values[i];
}

#define TEN(p) unsigned p##0, unsigned p##1, unsigned p##2, unsigned p##3, unsigned p##4, \
               unsigned p##5, unsigned p##6, unsigned p##7, unsigned p##8, unsigned p##9
__global__ void forty(unsigned *out, TEN(a), TEN(b), TEN(c), TEN(d)) {
    out[0] = a0, out[1] = b5, out[2] = d1, out[3] = d9;
}

__global__ void shape(unsigned *out) {
    out[0] = gridDim.x, out[1] = gridDim.y, out[2] = gridDim.z;
    out[3] = blockDim.x, out[4] = blockDim.y, out[5] = blockDim.z;
}

__global__ void accumulate() {
    for (int i = 0; i < 3; i++) totals[i] += factor * (i + 1);
}

__global__ void reverse(unsigned *data, unsigned n) {
    extern __shared__ unsigned tile[];
    for (unsigned i = threadIdx.x; i < n; i += blockDim.x) tile[i] = data[i];
    __syncthreads();
    for (unsigned i = threadIdx.x; i < n; i += blockDim.x) data[i] = tile[n - 1 - i];
}

__global__ void __launch_bounds__(128) narrow(unsigned *out) {
    __shared__ volatile unsigned tile[128];
    tile[threadIdx.x] = threadIdx.x;
    __syncthreads();
    out[threadIdx.x] = tile[127 - threadIdx.x];
}

// Its stack is larger than the default limit.
__global__ void deep(unsigned *out, unsigned at) {
    volatile unsigned local[1024];
    for (unsigned i = 0; i < 1024; i++) local[i] = i * i;
    *out = local[at];
}

// Ends only if all blocks run at once.
__global__ void meet(unsigned *arrived) {
    if (threadIdx.x == 0) {
        atomicAdd(arrived, 1);
        while (*(volatile unsigned *)arrived < gridDim.x) {}
    }
    __syncthreads();
}

#if __CUDA_ARCH__ >= 900
__global__ void cluster_shape(unsigned *out) {
    asm("mov.u32 %0, %%cluster_nctaid.x;" : "=r"(out[0]));
    asm("mov.u32 %0, %%cluster_nctaid.y;" : "=r"(out[1]));
    asm("mov.u32 %0, %%cluster_nctaid.z;" : "=r"(out[2]));
}

__device__ volatile unsigned follower_started;

// Writes 2 if its follower starts within about a second, or else 1.
__global__ void leader(unsigned *out) {
    asm volatile("griddepcontrol.launch_dependents;");
    for (long long start = clock64(); !follower_started && clock64() - start < 2000000000;) {}
    *out = 1 + follower_started;
}

__global__ void follower(volatile unsigned *out) {
    follower_started = 1;
    __threadfence();
    asm volatile("griddepcontrol.wait;" ::: "memory");
    *out = *out * 10;
    follower_started = 0;
}

__global__ void counting_follower(volatile unsigned *count) {
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
    *count = *count + 1;
}
#endif

}
