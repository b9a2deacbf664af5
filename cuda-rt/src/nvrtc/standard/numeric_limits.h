// A template of its own, not libcu++'s, so that a program can specialize both, as under nvcc.
#ifndef CUDA_RT_NUMERIC_LIMITS_H
#define CUDA_RT_NUMERIC_LIMITS_H

namespace std {
enum float_round_style {
    round_indeterminate = -1,
    round_toward_zero,
    round_to_nearest,
    round_toward_infinity,
    round_toward_neg_infinity
};
enum float_denorm_style { denorm_indeterminate = -1, denorm_absent, denorm_present };

#define CUDA_RT_VALUE(T, name, value) \
    __host__ __device__ static constexpr T name() noexcept { return value; }

template <class T> struct __cuda_rt_limits {
    static constexpr bool is_specialized = false, is_signed = false, is_integer = false,
                          is_exact = false, is_bounded = false, is_modulo = false,
                          is_iec559 = false, has_infinity = false, has_quiet_NaN = false,
                          has_signaling_NaN = false, has_denorm_loss = false, traps = false,
                          tinyness_before = false;
    static constexpr int radix = 0, digits = 0, digits10 = 0, max_digits10 = 0, min_exponent = 0,
                         max_exponent = 0, min_exponent10 = 0, max_exponent10 = 0;
    static constexpr float_denorm_style has_denorm = denorm_absent;
    static constexpr float_round_style round_style = round_toward_zero;
    CUDA_RT_VALUE(T, min, T())
    CUDA_RT_VALUE(T, max, T())
    CUDA_RT_VALUE(T, lowest, T())
    CUDA_RT_VALUE(T, epsilon, T())
    CUDA_RT_VALUE(T, round_error, T())
    CUDA_RT_VALUE(T, denorm_min, T())
    CUDA_RT_VALUE(T, infinity, T())
    CUDA_RT_VALUE(T, quiet_NaN, T())
    CUDA_RT_VALUE(T, signaling_NaN, T())
};

template <class T, int Bits> struct __cuda_rt_integer_limits : __cuda_rt_limits<T> {
    static constexpr bool is_specialized = true, is_signed = T(-1) < T(1), is_integer = true,
                          is_exact = true, is_bounded = true, is_modulo = !is_signed && Bits > 1;
    static constexpr int radix = 2, digits = Bits - is_signed, digits10 = digits * 30103 / 100000;
    CUDA_RT_VALUE(T, max, T(((T(1) << (digits - 1)) - 1) * 2 + 1))
    CUDA_RT_VALUE(T, min, T(is_signed ? T(0) - max() - 1 : 0))
    CUDA_RT_VALUE(T, lowest, min())
};

template <class T> struct numeric_limits : __cuda_rt_limits<T> {};
template <class T> struct numeric_limits<const T> : numeric_limits<T> {};
template <class T> struct numeric_limits<volatile T> : numeric_limits<T> {};
template <class T> struct numeric_limits<const volatile T> : numeric_limits<T> {};
template <> struct numeric_limits<bool> : __cuda_rt_integer_limits<bool, 1> {};

#define CUDA_RT_INTEGER(T) \
    template <> struct numeric_limits<T> : __cuda_rt_integer_limits<T, 8 * sizeof(T)> {};
#define CUDA_RT_INTEGERS(T) CUDA_RT_INTEGER(signed T) CUDA_RT_INTEGER(unsigned T)
CUDA_RT_INTEGER(char) CUDA_RT_INTEGER(wchar_t) CUDA_RT_INTEGER(char16_t) CUDA_RT_INTEGER(char32_t)
CUDA_RT_INTEGERS(char) CUDA_RT_INTEGERS(short) CUDA_RT_INTEGERS(int) CUDA_RT_INTEGERS(long)
CUDA_RT_INTEGERS(long long)
#ifdef __CUDACC_RTC_INT128__
CUDA_RT_INTEGERS(__int128)
#endif
#ifdef __cpp_char8_t
CUDA_RT_INTEGER(char8_t)
#endif

// Device code has no long double. Using these is an error, where the template would give zeros.
template <> struct numeric_limits<long double>;

#define CUDA_RT_FLOAT(T, P, signaling)                                                          \
    template <> struct numeric_limits<T> : __cuda_rt_limits<T> {                                \
        static constexpr bool is_specialized = true, is_signed = true, is_bounded = true,       \
                              is_iec559 = true, has_infinity = true, has_quiet_NaN = true,      \
                              has_signaling_NaN = true;                                         \
        static constexpr int radix = 2, digits = P##_MANT_DIG, digits10 = P##_DIG,              \
                             max_digits10 = 2 + digits * 30103 / 100000,                        \
                             min_exponent = P##_MIN_EXP, max_exponent = P##_MAX_EXP,            \
                             min_exponent10 = P##_MIN_10_EXP, max_exponent10 = P##_MAX_10_EXP;  \
        static constexpr float_denorm_style has_denorm = denorm_present;                        \
        static constexpr float_round_style round_style = round_to_nearest;                      \
        CUDA_RT_VALUE(T, min, P##_MIN)                                                          \
        CUDA_RT_VALUE(T, max, P##_MAX)                                                          \
        CUDA_RT_VALUE(T, lowest, -P##_MAX)                                                      \
        CUDA_RT_VALUE(T, epsilon, P##_EPSILON)                                                  \
        CUDA_RT_VALUE(T, round_error, 0.5)                                                      \
        CUDA_RT_VALUE(T, denorm_min, P##_TRUE_MIN)                                              \
        CUDA_RT_VALUE(T, infinity, __INFINITY__)                                                \
        CUDA_RT_VALUE(T, quiet_NaN, __NAN__)                                                    \
        __device__ static T signaling_NaN() noexcept { return signaling; }                      \
    };
CUDA_RT_FLOAT(float, FLT, __int_as_float(0x7fa00000))
CUDA_RT_FLOAT(double, DBL, __longlong_as_double(0x7ff4000000000000))

#undef CUDA_RT_FLOAT
#undef CUDA_RT_INTEGERS
#undef CUDA_RT_INTEGER
#undef CUDA_RT_VALUE
}

#endif
