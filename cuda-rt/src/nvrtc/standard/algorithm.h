// What device code mostly wants of <algorithm>. Older versions of libcu++ have none of it.
#ifndef CUDA_RT_ALGORITHM_H
#define CUDA_RT_ALGORITHM_H

namespace std {
#define CUDA_RT_PICK(name, parameters, choice) \
    __host__ __device__ constexpr const T &name parameters { return choice; }
template <class T> CUDA_RT_PICK(min, (const T &a, const T &b), b < a ? b : a)
template <class T> CUDA_RT_PICK(max, (const T &a, const T &b), a < b ? b : a)
template <class T> CUDA_RT_PICK(clamp, (const T &x, const T &low, const T &high), x < low ? low : high < x ? high : x)
template <class T, class Less> CUDA_RT_PICK(min, (const T &a, const T &b, Less less), less(b, a) ? b : a)
template <class T, class Less> CUDA_RT_PICK(max, (const T &a, const T &b, Less less), less(a, b) ? b : a)
#undef CUDA_RT_PICK

#if __cplusplus >= 201402L
template <class T> __host__ __device__ constexpr T min(initializer_list<T> values) {
    T least = *values.begin();
    for (const T &value : values) least = std::min(least, value);
    return least;
}
template <class T> __host__ __device__ constexpr T max(initializer_list<T> values) {
    T greatest = *values.begin();
    for (const T &value : values) greatest = std::max(greatest, value);
    return greatest;
}
#endif
}

#endif
