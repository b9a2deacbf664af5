// Every standard header that libcu++ stands behind.
#include <array>
#include <atomic>
#include <bit>
#include <complex>
#include <functional>
#include <iterator>
#include <optional>
#include <ratio>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>

#include <cuda/std/cstdint>
#include <cuda/std/limits>
#include <limits>

static_assert(std::is_same_v<std::int64_t, cuda::std::int64_t>);
static_assert(std::is_same_v<std::make_unsigned_t<int64_t>, uint64_t>);
static_assert(std::is_same_v<std::conditional_t<std::is_floating_point_v<float>, int, void>, int>);
static_assert(std::tuple_size<std::tuple<int, char>>::value == 2);
static_assert(std::ratio_add<std::ratio<1, 2>, std::ratio<1, 3>>::den == 6);
#if __cplusplus >= 202002L
static_assert(std::popcount(7u) == 3 && std::span<int, 2>::extent == 2);
#endif

struct Fixed { int raw; };
namespace std {
template <> struct numeric_limits<Fixed> { static constexpr int digits = 15; };
}

// Given 2, writes 2, 7, 12, 5, 15, 5 and 1.
extern "C" __global__ void forwarded_headers(double *out, int two) {
    using namespace std;
    array<int, 2> pair = {7, two};
    swap(pair[0], pair[1]);
    auto [first, second] = make_tuple(pair[0], move(pair[1]));
    optional<int> product = multiplies<int>()(two, 6);
    out[0] = first;
    out[1] = second;
    out[2] = *product;
    out[3] = sqrt(norm(complex<double>(3, 2 * two)));
    out[4] = numeric_limits<Fixed>::digits;
    out[5] = ::round(std::abs(complex<double>(3, 2 * two)));
    out[6] = std::exp(complex<float>(two - 2, 0)).real();
}
