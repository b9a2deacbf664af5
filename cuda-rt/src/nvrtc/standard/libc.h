// The parts of stdio.h, stdlib.h, string.h, stdarg.h and time.h that device code can use. NVRTC has
// the functions built in.
#ifndef CUDA_RT_LIBC_H
#define CUDA_RT_LIBC_H

#define EXIT_SUCCESS 0
#define EXIT_FAILURE 1
#define EOF (-1)
#ifdef __LP64__
#define RAND_MAX 2147483647
#else
#define RAND_MAX 32767
#endif

namespace std {
using ::abs;
using ::clock;
using ::clock_t;
using ::free;
using ::labs;
using ::llabs;
using ::malloc;
using ::memcpy;
using ::memset;
using ::printf;
using ::va_list;
}

#endif
