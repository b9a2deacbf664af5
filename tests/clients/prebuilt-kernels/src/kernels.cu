extern "C" __global__ void saxpy(float *y, const float *x, float a, size_t n) {
    size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}

template <class T> __global__ void negate(T *x, size_t n) {
    size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    if (i < n) x[i] = -x[i];
}

template __global__ void negate(float *, size_t);
