// The types are those that libcu++ and the toolkit's other headers choose under NVRTC, so int64_t
// is long long on every system.
#ifndef CUDA_RT_STDINT_H
#define CUDA_RT_STDINT_H

#define CUDA_RT_INTEGER(name, type) \
    typedef signed type name;       \
    typedef unsigned type u##name;  \
    namespace std {                 \
    using ::name;                   \
    using ::u##name;                \
    }
#define CUDA_RT_INTEGERS(bits, type)           \
    CUDA_RT_INTEGER(int##bits##_t, type)       \
    CUDA_RT_INTEGER(int_least##bits##_t, type) \
    CUDA_RT_INTEGER(int_fast##bits##_t, type)
CUDA_RT_INTEGERS(8, char)
CUDA_RT_INTEGERS(16, short)
CUDA_RT_INTEGERS(32, int)
CUDA_RT_INTEGERS(64, long long)
CUDA_RT_INTEGER(intptr_t, long long)
CUDA_RT_INTEGER(intmax_t, long long)
#undef CUDA_RT_INTEGERS
#undef CUDA_RT_INTEGER

#define INT8_MAX 127
#define INT8_MIN (-INT8_MAX - 1)
#define UINT8_MAX 255
#define INT8_C(value) value
#define UINT8_C(value) value
#define INT_LEAST8_MAX INT8_MAX
#define INT_LEAST8_MIN INT8_MIN
#define UINT_LEAST8_MAX UINT8_MAX
#define INT_FAST8_MAX INT8_MAX
#define INT_FAST8_MIN INT8_MIN
#define UINT_FAST8_MAX UINT8_MAX

#define INT16_MAX 32767
#define INT16_MIN (-INT16_MAX - 1)
#define UINT16_MAX 65535
#define INT16_C(value) value
#define UINT16_C(value) value
#define INT_LEAST16_MAX INT16_MAX
#define INT_LEAST16_MIN INT16_MIN
#define UINT_LEAST16_MAX UINT16_MAX
#define INT_FAST16_MAX INT16_MAX
#define INT_FAST16_MIN INT16_MIN
#define UINT_FAST16_MAX UINT16_MAX

#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
#define UINT32_MAX 4294967295U
#define INT32_C(value) value
#define UINT32_C(value) value##U
#define INT_LEAST32_MAX INT32_MAX
#define INT_LEAST32_MIN INT32_MIN
#define UINT_LEAST32_MAX UINT32_MAX
#define INT_FAST32_MAX INT32_MAX
#define INT_FAST32_MIN INT32_MIN
#define UINT_FAST32_MAX UINT32_MAX

#define INT64_MAX 9223372036854775807LL
#define INT64_MIN (-INT64_MAX - 1)
#define UINT64_MAX 18446744073709551615ULL
#define INT64_C(value) value##LL
#define UINT64_C(value) value##ULL
#define INT_LEAST64_MAX INT64_MAX
#define INT_LEAST64_MIN INT64_MIN
#define UINT_LEAST64_MAX UINT64_MAX
#define INT_FAST64_MAX INT64_MAX
#define INT_FAST64_MIN INT64_MIN
#define UINT_FAST64_MAX UINT64_MAX

#define INTPTR_MAX INT64_MAX
#define INTPTR_MIN INT64_MIN
#define UINTPTR_MAX UINT64_MAX
#define INTMAX_MAX INT64_MAX
#define INTMAX_MIN INT64_MIN
#define UINTMAX_MAX UINT64_MAX
#define INTMAX_C(value) value##LL
#define UINTMAX_C(value) value##ULL
#define PTRDIFF_MAX INT64_MAX
#define PTRDIFF_MIN INT64_MIN
#ifdef __LP64__
#define SIZE_MAX 18446744073709551615UL
#else
#define SIZE_MAX UINT64_MAX
#endif

#endif
