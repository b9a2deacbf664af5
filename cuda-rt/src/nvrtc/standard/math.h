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

// The GNU C library has these too.
#ifdef __LP64__
#define M_PIf 3.14159265358979323846f
#define M_PI_2f 1.57079632679489661923f
#define M_PI_4f 0.78539816339744830962f
#define M_1_PIf 0.31830988618379067154f
#define M_2_PIf 0.63661977236758134308f
#define M_2_SQRTPIf 1.12837916709551257390f
#define M_Ef 2.7182818284590452354f
#define M_LOG2Ef 1.4426950408889634074f
#define M_LOG10Ef 0.43429448190325182765f
#define M_LN2f 0.69314718055994530942f
#define M_LN10f 2.30258509299404568402f
#define M_SQRT2f 1.41421356237309504880f
#define M_SQRT1_2f 0.70710678118654752440f
#define MAXFLOAT 3.4028234663852886e+38f
#endif

// libcu++ has the first five too, and its fpclassify returns its own values.
#ifndef FP_NAN
#define FP_NAN 0
#define FP_INFINITE 1
#define FP_ZERO 2
#define FP_SUBNORMAL 3
#define FP_NORMAL 4
#endif

typedef float float_t;
typedef double double_t;

template <bool> struct __cuda_rt_if {};
template <> struct __cuda_rt_if<true> { typedef int type; };

// The type in which C++ computes with numbers of these types: float if all are float, or else
// double. There is none for a class, so that __half keeps its own overloads and conversions.
template <bool HasClass, bool AllFloat> struct __cuda_rt_choose {};
template <> struct __cuda_rt_choose<false, true> { typedef float type; };
template <> struct __cuda_rt_choose<false, false> { typedef double type; };
template <class T> struct __cuda_rt_kind {
    static constexpr bool is_class = __is_class(T) || __is_union(T), is_float = false;
};
template <> struct __cuda_rt_kind<float> { static constexpr bool is_class = false, is_float = true; };
template <class T, class U = float, class V = float>
using __cuda_rt_real = typename __cuda_rt_choose<
    __cuda_rt_kind<T>::is_class || __cuda_rt_kind<U>::is_class || __cuda_rt_kind<V>::is_class,
    __cuda_rt_kind<T>::is_float && __cuda_rt_kind<U>::is_float && __cuda_rt_kind<V>::is_float>::type;

// Our overloads are in a namespace of their own. A plain call finds them, and libcu++'s `using ::sqrt`
// does not, which would make them tie with its own templates.
namespace __cuda_rt {}
using namespace __cuda_rt;

#define CUDA_RT_IN_STD(name) namespace std { using ::name; }
#define CUDA_RT_OURS_IN_STD(name) namespace std { using __cuda_rt::name; }
#define CUDA_RT_PLAIN(name) CUDA_RT_IN_STD(name) CUDA_RT_IN_STD(name##f)
#define CUDA_RT_UNARY(name)                                                                 \
    namespace __cuda_rt {                                                                   \
    template <class T, class Real = __cuda_rt_real<T>>                                      \
    __device__ inline decltype(::name(0.0)) name(T x) { return ::name(Real(x)); }           \
    }                                                                                       \
    CUDA_RT_OURS_IN_STD(name) CUDA_RT_PLAIN(name)
#define CUDA_RT_BINARY(name)                                                                \
    namespace __cuda_rt {                                                                   \
    template <class T, class U, class Real = __cuda_rt_real<T, U>>                          \
    __device__ inline Real name(T x, U y) { return ::name(Real(x), Real(y)); }              \
    }                                                                                       \
    CUDA_RT_OURS_IN_STD(name) CUDA_RT_PLAIN(name)
#define CUDA_RT_WITH_EXPONENT(name, Exponent)                                               \
    namespace __cuda_rt {                                                                   \
    template <class T, class Real = __cuda_rt_real<T>>                                      \
    __device__ inline Real name(T x, Exponent exponent) { return ::name(Real(x), exponent); }\
    }                                                                                       \
    CUDA_RT_OURS_IN_STD(name) CUDA_RT_PLAIN(name)
#define CUDA_RT_COMPARISON(name, test)                                                      \
    namespace __cuda_rt {                                                                   \
    template <class T, class U, class Real = __cuda_rt_real<T, U>>                          \
    __device__ inline bool name(T first, U second) {                                        \
        const Real x = first, y = second;                                                   \
        return test;                                                                        \
    }                                                                                       \
    }                                                                                       \
    CUDA_RT_OURS_IN_STD(name)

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
CUDA_RT_BINARY(remainder)
CUDA_RT_WITH_EXPONENT(frexp, int *) CUDA_RT_WITH_EXPONENT(ldexp, int)
CUDA_RT_WITH_EXPONENT(scalbn, int) CUDA_RT_WITH_EXPONENT(scalbln, long)
CUDA_RT_COMPARISON(isgreater, x > y) CUDA_RT_COMPARISON(isgreaterequal, x >= y)
CUDA_RT_COMPARISON(isless, x < y) CUDA_RT_COMPARISON(islessequal, x <= y)
CUDA_RT_COMPARISON(islessgreater, x < y || x > y) CUDA_RT_COMPARISON(isunordered, x != x || y != y)

namespace __cuda_rt {
template <class T, class U, class V, class Real = __cuda_rt_real<T, U, V>>
__device__ inline Real fma(T x, U y, V z) { return ::fma(Real(x), Real(y), Real(z)); }

template <class T, class Real = __cuda_rt_real<T>> __device__ inline int fpclassify(T x) {
    const Real size = ::fabs(Real(x));
    const Real least_normal = Real(sizeof(Real) == 4 ? 1.1754943508222875e-38 : 2.2250738585072014e-308);
    if (::isnan(size)) return FP_NAN;
    if (::isinf(size)) return FP_INFINITE;
    if (size == 0) return FP_ZERO;
    return size < least_normal ? FP_SUBNORMAL : FP_NORMAL;
}

template <class T, class Real = __cuda_rt_real<T>> __device__ inline bool isnormal(T x) {
    return __cuda_rt::fpclassify(Real(x)) == FP_NORMAL;
}
}

CUDA_RT_OURS_IN_STD(fma) CUDA_RT_OURS_IN_STD(fpclassify) CUDA_RT_OURS_IN_STD(isnormal)
CUDA_RT_PLAIN(fma) CUDA_RT_PLAIN(modf) CUDA_RT_PLAIN(nan) CUDA_RT_PLAIN(remquo)
CUDA_RT_IN_STD(abs) CUDA_RT_IN_STD(powf) CUDA_RT_IN_STD(float_t) CUDA_RT_IN_STD(double_t)

// NVRTC's own pow(float, int) gives a float where C++ asks for a double, and its isnan an int where
// C++ asks for a bool. So for these names std has none of NVRTC's overloads. It has ours for
// numbers, and one for a class that converts to a number, such as __half.
#define CUDA_RT_TEST(name)                                                                  \
    namespace __cuda_rt {                                                                   \
    template <class T, class Real = __cuda_rt_real<T>>                                      \
    __device__ inline bool name(T x) { return ::name(Real(x)); }                            \
    }                                                                                       \
    namespace std {                                                                         \
    using __cuda_rt::name;                                                                  \
    template <class T, typename __cuda_rt_if<__is_class(T)>::type = 0>                      \
    __device__ inline auto name(T x) -> decltype(bool(::name(x))) { return ::name(x); }     \
    }
CUDA_RT_TEST(isfinite) CUDA_RT_TEST(isinf) CUDA_RT_TEST(isnan) CUDA_RT_TEST(signbit)

namespace __cuda_rt {
template <class T, class U, class Real = __cuda_rt_real<T, U>>
__device__ inline Real pow(T x, U y) { return ::pow(Real(x), Real(y)); }
}
namespace std {
using __cuda_rt::pow;
template <class T, class U, typename __cuda_rt_if<__is_class(T) || __is_class(U)>::type = 0>
__device__ inline auto pow(T x, U y) -> decltype(::pow(x, y)) { return ::pow(x, y); }
}

#undef CUDA_RT_TEST
#undef CUDA_RT_COMPARISON
#undef CUDA_RT_WITH_EXPONENT
#undef CUDA_RT_BINARY
#undef CUDA_RT_UNARY
#undef CUDA_RT_PLAIN
#undef CUDA_RT_OURS_IN_STD
#undef CUDA_RT_IN_STD

#endif
