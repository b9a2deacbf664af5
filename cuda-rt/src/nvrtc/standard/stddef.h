// NVRTC has size_t, ptrdiff_t and NULL built in.
#ifndef CUDA_RT_STDDEF_H
#define CUDA_RT_STDDEF_H

// Unlike libcu++'s, this is a constant expression.
#undef offsetof
#define offsetof(type, member) ((size_t)__INTADDR__(&((type *)0)->member))

typedef long double max_align_t;

namespace std {
using ::max_align_t;
using ::ptrdiff_t;
using ::size_t;
typedef decltype(nullptr) nullptr_t;
#if __cplusplus >= 201703L
enum class byte : unsigned char {};
template <class T> __host__ __device__ constexpr T to_integer(byte value) noexcept { return T(value); }
__host__ __device__ constexpr byte operator~(byte a) noexcept { return byte(~unsigned(a) & 255); }
#define CUDA_RT_BYTE_OPERATOR(op, Right)                                        \
    __host__ __device__ constexpr byte operator op(byte a, Right b) noexcept {  \
        return byte((unsigned(a) op unsigned(b)) & 255);                        \
    }                                                                           \
    __host__ __device__ constexpr byte &operator op##=(byte &a, Right b) noexcept { return a = a op b; }
CUDA_RT_BYTE_OPERATOR(&, byte)
CUDA_RT_BYTE_OPERATOR(|, byte)
CUDA_RT_BYTE_OPERATOR(^, byte)
CUDA_RT_BYTE_OPERATOR(<<, int)
CUDA_RT_BYTE_OPERATOR(>>, int)
#undef CUDA_RT_BYTE_OPERATOR
#endif
}

#endif
