// sys/types.h. On Linux stdlib.h brings these too, and much device code counts on that.
#ifndef CUDA_RT_TYPES_H
#define CUDA_RT_TYPES_H

#ifdef __LP64__
typedef long ssize_t;
typedef long off_t;
#if !defined(ushort) && !defined(uint) && !defined(ulong)
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
#endif
#endif

#endif
