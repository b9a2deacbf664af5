// Bulk copies through tensor maps. A block has one thread, and moves one tile of at most 16 KiB.

struct alignas(64) Map { unsigned long long opaque[16]; };

__device__ unsigned shared_address(void *pointer) { return __cvta_generic_to_shared(pointer); }

__device__ void load(const Map &map, void *tile, unsigned bytes, int x, int y, int z) {
    __shared__ unsigned long long word;
    unsigned barrier = shared_address(&word), done;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(shared_address(tile)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier) : "memory");
    do asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                    : "=r"(done) : "r"(barrier) : "memory");
    while (!done);
}

extern "C" {

// Shows a tile as it lies in shared memory.
__global__ void peek(unsigned *out, const __grid_constant__ Map from, unsigned words, int x, int y) {
    __shared__ alignas(1024) unsigned tile[4096];
    load(from, tile, words * 4, x, y, 0);
    for (unsigned i = 0; i < words; i++) out[i] = tile[i];
}

// Each element of `to` becomes that of `from`, times 5 plus `salt`. Tiles are 32 by 16 by 1.
__global__ void stir_tiles(const __grid_constant__ Map to, const __grid_constant__ Map from, unsigned salt) {
    __shared__ alignas(1024) unsigned tile[512];
    int x = blockIdx.x * 32, y = blockIdx.y * 16, z = blockIdx.z;
    load(from, tile, sizeof tile, x, y, z);
    for (unsigned &element : tile) element = element * 5 + salt;
    asm volatile("fence.proxy.async; cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                 ::"l"(&to), "r"(x), "r"(y), "r"(z), "r"(shared_address(tile)) : "memory");
}

}
