// Every standard header that needs no toolkit, with the values that C and C++ require of it.
#include <assert.h>
#include <float.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <memory.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <time.h>

#include <algorithm>
#include <cassert>
#include <cfloat>
#include <cinttypes>
#include <climits>
#include <cmath>
#include <cstdarg>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <initializer_list>
#include <limits>
#include <new>

#define HOLDS(...) static_assert(__VA_ARGS__, #__VA_ARGS__)

namespace own {
template <class A, class B> struct same { static constexpr bool value = false; };
template <class A> struct same<A, A> { static constexpr bool value = true; };

template <class T, int bits, class Limit>
__device__ constexpr bool spans(Limit low, Limit high) {
    typedef std::numeric_limits<T> limits;
    return sizeof(T) * CHAR_BIT == bits && limits::min() == low && limits::lowest() == low &&
           limits::max() == high && limits::digits == bits - (low != 0);
}
HOLDS(spans<int8_t, 8>(INT8_MIN, INT8_MAX) && spans<uint8_t, 8, int>(0, UINT8_MAX));
HOLDS(spans<int16_t, 16>(INT16_MIN, INT16_MAX) && spans<uint16_t, 16, int>(0, UINT16_MAX));
HOLDS(spans<int32_t, 32>(INT32_MIN, INT32_MAX) && spans<uint32_t, 32>(0U, UINT32_MAX));
HOLDS(spans<std::int64_t, 64>(INT64_MIN, INT64_MAX) && spans<uint64_t, 64>(0ULL, UINT64_MAX));
HOLDS(spans<intptr_t, 64>(INTPTR_MIN, INTPTR_MAX) && spans<size_t, 64, size_t>(0, SIZE_MAX));
HOLDS(spans<int_least16_t, 16>(INT_LEAST16_MIN, INT_LEAST16_MAX));
HOLDS(spans<char, 8>(CHAR_MIN, CHAR_MAX) && spans<short, 16>(SHRT_MIN, SHRT_MAX));
HOLDS(spans<int, 32>(INT_MIN, INT_MAX) && spans<long long, 64>(LLONG_MIN, LLONG_MAX));
HOLDS(spans<long, 8 * sizeof(long), long>(LONG_MIN, LONG_MAX) && ULONG_MAX + 1 == 0);
HOLDS(UINT64_C(1) << 63 > 0 && std::numeric_limits<const bool>::max());
HOLDS(std::numeric_limits<int>::digits10 == 9 && std::numeric_limits<double>::max_digits10 == 17);

struct Padded { char first; double second; };
HOLDS(offsetof(Padded, second) == 8 && !std::numeric_limits<Padded>::is_specialized);

HOLDS(same<decltype(INFINITY), float>::value && same<decltype(NAN), float>::value);
HOLDS(-INFINITY < -FLT_MAX && HUGE_VAL > DBL_MAX);
HOLDS(1 + FLT_EPSILON > 1 && 1 + DBL_EPSILON > 1 && 1 + DBL_EPSILON / 2 == 1);
HOLDS(same<decltype(std::sqrt(2.0f)), float>::value && same<decltype(std::sqrt(2)), double>::value);
HOLDS(same<decltype(std::fmax(1.0f, 2.0)), double>::value);
HOLDS(std::min(3, 2) == 2 && std::max(2.5, 1.5) == 2.5 && std::clamp(9, 1, 4) == 4);

__device__ float floor_of_scores = -INFINITY;
}

// Given 2, each value is the same as a constant or an expression in Rust.
extern "C" __global__ void own_headers(double *out, int two) {
    using namespace std;
    typedef numeric_limits<float> single;
    assert(two == 2);
    uint32_t bits = 0x3fc00000;
    float punned;
    std::memcpy(&punned, &bits, sizeof bits);
    const double values[] = {
        FLT_MAX, FLT_MIN, FLT_EPSILON, single::denorm_min(), single::lowest(), single::infinity(),
        DBL_MAX, DBL_MIN, DBL_EPSILON, numeric_limits<double>::denorm_min(), own::floor_of_scores,
        M_PI, M_PI_2, M_PI_4, M_1_PI, M_2_PI, M_2_SQRTPI, M_E, M_LOG2E, M_LOG10E, M_LN2, M_LN10,
        M_SQRT2, M_SQRT1_2, sqrt(two), std::fmax(1.5f, two), std::abs(-0.25f * two), punned,
        double(std::min(two, 7)), double(isnan(NAN * two) && std::isnan(single::quiet_NaN())),
        // The square of 4097 is no float.
        ::round(std::pow(4097.0f, two)), std::fma(1.5f, two, 4), std::ldexp(3, two),
        double(fpclassify(DBL_MIN / two) == FP_SUBNORMAL && isnormal(two) && !isnormal(0.0f * two)),
        double(std::isless(1, 1.0f * two) && !islessgreater(NAN, two) && isunordered(two, NAN)),
    };
    for (double value : values) *out++ = value;
}
