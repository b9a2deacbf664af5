// NVRTC has the functions built in, for float and double. This adds the constants, the names in
// std, and the overloads that take integers or mixed types as double.
#ifndef CUDA_RT_MATH_H
#define CUDA_RT_MATH_H

// Unlike __int_as_float, these are constant expressions.
#undef INFINITY
#undef NAN
#define INFINITY ((float)__INFINITY__)
#define NAN ((float)__NAN__)
#define HUGE_VALF ((float)__INFINITY__)
#define HUGE_VAL ((double)__INFINITY__)

#ifndef M_PI
#define M_PI 3.14159265358979323846
#endif
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

typedef float float_t;
typedef double double_t;

namespace std {
using ::double_t;
using ::float_t;

// A class such as __half keeps its own overloads and conversions.
template <bool> struct __cuda_rt_if {};
template <> struct __cuda_rt_if<true> { typedef int type; };
#define CUDA_RT_NUMBER(T) typename __cuda_rt_if<!__is_class(T) && !__is_union(T)>::type = 0

#define CUDA_RT_PLAIN(name) \
    using ::name;           \
    using ::name##f;
#define CUDA_RT_OF_ONE(name)                                       \
    template <class T, CUDA_RT_NUMBER(T)>                          \
    __device__ inline auto name(T x) -> decltype(::name(x * 1.0)) { \
        return ::name(double(x));                                  \
    }
#define CUDA_RT_UNARY(name) CUDA_RT_PLAIN(name) CUDA_RT_OF_ONE(name)
#define CUDA_RT_TEST(name) \
    using ::name;          \
    CUDA_RT_OF_ONE(name)
#define CUDA_RT_BINARY(name)                                                     \
    CUDA_RT_PLAIN(name)                                                          \
    template <class T, class U, CUDA_RT_NUMBER(T), CUDA_RT_NUMBER(U)>            \
    __device__ inline auto name(T x, U y) -> decltype(::name(x * 1.0, y * 1.0)) { \
        return ::name(double(x), double(y));                                     \
    }

CUDA_RT_UNARY(acos) CUDA_RT_UNARY(acosh) CUDA_RT_UNARY(asin) CUDA_RT_UNARY(asinh)
CUDA_RT_UNARY(atan) CUDA_RT_UNARY(atanh) CUDA_RT_UNARY(cbrt) CUDA_RT_UNARY(ceil) CUDA_RT_UNARY(cos)
CUDA_RT_UNARY(cosh) CUDA_RT_UNARY(erf) CUDA_RT_UNARY(erfc) CUDA_RT_UNARY(exp) CUDA_RT_UNARY(exp2)
CUDA_RT_UNARY(expm1) CUDA_RT_UNARY(fabs) CUDA_RT_UNARY(floor) CUDA_RT_UNARY(ilogb)
CUDA_RT_UNARY(lgamma) CUDA_RT_UNARY(llrint) CUDA_RT_UNARY(llround) CUDA_RT_UNARY(log)
CUDA_RT_UNARY(log10) CUDA_RT_UNARY(log1p) CUDA_RT_UNARY(log2) CUDA_RT_UNARY(logb)
CUDA_RT_UNARY(lrint) CUDA_RT_UNARY(lround) CUDA_RT_UNARY(nearbyint) CUDA_RT_UNARY(rint)
CUDA_RT_UNARY(round) CUDA_RT_UNARY(sin) CUDA_RT_UNARY(sinh) CUDA_RT_UNARY(sqrt) CUDA_RT_UNARY(tan)
CUDA_RT_UNARY(tanh) CUDA_RT_UNARY(tgamma) CUDA_RT_UNARY(trunc)
CUDA_RT_BINARY(atan2) CUDA_RT_BINARY(copysign) CUDA_RT_BINARY(fdim) CUDA_RT_BINARY(fmax)
CUDA_RT_BINARY(fmin) CUDA_RT_BINARY(fmod) CUDA_RT_BINARY(hypot) CUDA_RT_BINARY(nextafter)
CUDA_RT_BINARY(pow) CUDA_RT_BINARY(remainder)
CUDA_RT_PLAIN(fma) CUDA_RT_PLAIN(frexp) CUDA_RT_PLAIN(ldexp) CUDA_RT_PLAIN(modf) CUDA_RT_PLAIN(nan)
CUDA_RT_PLAIN(remquo) CUDA_RT_PLAIN(scalbln) CUDA_RT_PLAIN(scalbn)
CUDA_RT_TEST(isfinite) CUDA_RT_TEST(isinf) CUDA_RT_TEST(isnan) CUDA_RT_TEST(signbit)
using ::abs;

#undef CUDA_RT_BINARY
#undef CUDA_RT_TEST
#undef CUDA_RT_UNARY
#undef CUDA_RT_OF_ONE
#undef CUDA_RT_PLAIN
#undef CUDA_RT_NUMBER
}

#endif
