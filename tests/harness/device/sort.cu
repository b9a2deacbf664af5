// Sorts 512 numbers with one block of 128 threads. It takes seconds to compile.
#include <cub/block/block_radix_sort.cuh>
#include <stdint.h>

extern "C" __global__ void sort(uint32_t (*numbers)[4]) {
    cub::BlockRadixSort<uint32_t, 128, 4>().Sort(numbers[threadIdx.x]);
}
