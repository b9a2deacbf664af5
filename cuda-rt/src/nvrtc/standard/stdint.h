// int64_t and the types that follow it are long long on every system, as libcu++ and the toolkit's
// other headers have them under NVRTC. The other types are the host's, as under nvcc.
#ifndef CUDA_RT_STDINT_H
#define CUDA_RT_STDINT_H

// Under NVRTC, libcu++ makes int_fast16_t and int_fast32_t narrower than the host does, so a struct
// that holds one would have another layout. In a program that may include libcu++, we let it declare
// its types first, and then turn their names into macros for ours. From CUDA 13 it needs C++17.
#if defined(CUDA_RT_LIBCUDACXX_STDINT) && (__cplusplus >= 201703L || __CUDACC_VER_MAJOR__ < 13)
#include CUDA_RT_LIBCUDACXX_STDINT
#define int_fast16_t __cuda_rt_int_fast16_t
#define uint_fast16_t __cuda_rt_uint_fast16_t
#define int_fast32_t __cuda_rt_int_fast32_t
#define uint_fast32_t __cuda_rt_uint_fast32_t
#endif

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef signed short int16_t;
typedef unsigned short uint16_t;
typedef signed int int32_t;
typedef unsigned int uint32_t;
typedef signed long long int64_t;
typedef unsigned long long uint64_t;
typedef signed char int_least8_t;
typedef unsigned char uint_least8_t;
typedef signed short int_least16_t;
typedef unsigned short uint_least16_t;
typedef signed int int_least32_t;
typedef unsigned int uint_least32_t;
typedef signed long long int_least64_t;
typedef unsigned long long uint_least64_t;
typedef signed char int_fast8_t;
typedef unsigned char uint_fast8_t;
typedef signed long long int_fast64_t;
typedef unsigned long long uint_fast64_t;
typedef signed long long intptr_t;
typedef unsigned long long uintptr_t;
typedef signed long long intmax_t;
typedef unsigned long long uintmax_t;
#ifdef __LP64__
typedef long int_fast16_t, int_fast32_t;
typedef unsigned long uint_fast16_t, uint_fast32_t;
#else
typedef int int_fast16_t, int_fast32_t;
typedef unsigned int uint_fast16_t, uint_fast32_t;
#endif

namespace std {
using ::int8_t; using ::uint8_t;
using ::int16_t; using ::uint16_t;
using ::int32_t; using ::uint32_t;
using ::int64_t; using ::uint64_t;
using ::int_least8_t; using ::uint_least8_t;
using ::int_least16_t; using ::uint_least16_t;
using ::int_least32_t; using ::uint_least32_t;
using ::int_least64_t; using ::uint_least64_t;
using ::int_fast8_t; using ::uint_fast8_t;
using ::int_fast64_t; using ::uint_fast64_t;
using ::intptr_t; using ::uintptr_t;
using ::intmax_t; using ::uintmax_t;
using ::int_fast16_t; using ::uint_fast16_t;
using ::int_fast32_t; using ::uint_fast32_t;
}

#ifdef int_fast16_t
namespace cuda { namespace std {
using ::int_fast16_t; using ::uint_fast16_t;
using ::int_fast32_t; using ::uint_fast32_t;
} }
#endif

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

#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
#define UINT32_MAX 4294967295U
#define INT32_C(value) value
#define UINT32_C(value) value##U
#define INT_LEAST32_MAX INT32_MAX
#define INT_LEAST32_MIN INT32_MIN
#define UINT_LEAST32_MAX UINT32_MAX

#define INT64_MAX 9223372036854775807LL
#define INT64_MIN (-INT64_MAX - 1)
#define UINT64_MAX 18446744073709551615ULL
#define INT64_C(value) value##LL
#define UINT64_C(value) value##ULL
#define INT_LEAST64_MAX INT64_MAX
#define INT_LEAST64_MIN INT64_MIN
#define UINT_LEAST64_MAX UINT64_MAX

#define INTPTR_MAX INT64_MAX
#define INTPTR_MIN INT64_MIN
#define UINTPTR_MAX UINT64_MAX
#define INTMAX_MAX INT64_MAX
#define INTMAX_MIN INT64_MIN
#define UINTMAX_MAX UINT64_MAX
#define INTMAX_C(value) value##LL
#define UINTMAX_C(value) value##ULL
#define INT_FAST64_MAX INT64_MAX
#define INT_FAST64_MIN INT64_MIN
#define UINT_FAST64_MAX UINT64_MAX

// libcu++ gives these other types or values.
#undef PTRDIFF_MAX
#undef PTRDIFF_MIN
#undef SIZE_MAX
#undef INT_FAST16_MAX
#undef INT_FAST16_MIN
#undef UINT_FAST16_MAX
#undef INT_FAST32_MAX
#undef INT_FAST32_MIN
#undef UINT_FAST32_MAX
#ifdef __LP64__
#define PTRDIFF_MAX 9223372036854775807L
#define SIZE_MAX 18446744073709551615UL
#define INT_FAST32_MAX PTRDIFF_MAX
#define UINT_FAST32_MAX SIZE_MAX
#else
#define PTRDIFF_MAX INT64_MAX
#define SIZE_MAX UINT64_MAX
#define INT_FAST32_MAX INT32_MAX
#define UINT_FAST32_MAX UINT32_MAX
#endif
#define PTRDIFF_MIN (-PTRDIFF_MAX - 1)
#define INT_FAST32_MIN (-INT_FAST32_MAX - 1)
#define INT_FAST16_MAX INT_FAST32_MAX
#define INT_FAST16_MIN INT_FAST32_MIN
#define UINT_FAST16_MAX UINT_FAST32_MAX

#endif
