// The functions of complex numbers that share their names with those of <cmath>. A `using` would bring
// libcu++'s overloads for float too, which clash with NVRTC's. These take any complex type, so they
// are less specialized than libcu++'s own, and lose to those where a call finds both.
namespace std {
template <class Z> struct __cuda_rt_complex {};
template <class T> struct __cuda_rt_complex<complex<T>> { typedef int type; };
#define CUDA_RT_COMPLEX(Z) typename __cuda_rt_complex<Z>::type = 0

#define CUDA_RT_OF_COMPLEX(name)                                           \
    template <class Z, CUDA_RT_COMPLEX(Z)>                                 \
    __device__ inline auto name(const Z &z) -> decltype(::cuda::std::name(z)) { \
        return ::cuda::std::name(z);                                       \
    }
CUDA_RT_OF_COMPLEX(abs) CUDA_RT_OF_COMPLEX(exp) CUDA_RT_OF_COMPLEX(log) CUDA_RT_OF_COMPLEX(log10)
CUDA_RT_OF_COMPLEX(sqrt) CUDA_RT_OF_COMPLEX(sin) CUDA_RT_OF_COMPLEX(cos) CUDA_RT_OF_COMPLEX(tan)
CUDA_RT_OF_COMPLEX(asin) CUDA_RT_OF_COMPLEX(acos) CUDA_RT_OF_COMPLEX(atan) CUDA_RT_OF_COMPLEX(sinh)
CUDA_RT_OF_COMPLEX(cosh) CUDA_RT_OF_COMPLEX(tanh) CUDA_RT_OF_COMPLEX(asinh) CUDA_RT_OF_COMPLEX(acosh)
CUDA_RT_OF_COMPLEX(atanh)

template <class Z, class Y, CUDA_RT_COMPLEX(Z)>
__device__ inline auto pow(const Z &z, const Y &y) -> decltype(::cuda::std::pow(z, y)) {
    return ::cuda::std::pow(z, y);
}
template <class X, class Z, CUDA_RT_COMPLEX(Z), typename __cuda_rt_if<!__is_class(X)>::type = 0>
__device__ inline auto pow(const X &x, const Z &z) -> decltype(::cuda::std::pow(x, z)) {
    return ::cuda::std::pow(x, z);
}

#undef CUDA_RT_OF_COMPLEX
#undef CUDA_RT_COMPLEX
}
