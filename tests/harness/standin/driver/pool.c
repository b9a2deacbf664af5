/* Stream-ordered allocation. Allocating and freeing both count as writes of the whole region. */
#include "standin.h"

static CUmemoryPool *pools;
static size_t pool_count;

/* Frees that have run. Their memory goes back only after a synchronising call that follows them. */
static struct Freed {
    CUmemoryPool pool;
    uint64_t size;
    int lane;
    uint32_t tick;
} *unobserved;
static size_t unobserved_count;

static void trim(CUmemoryPool pool, uint64_t keep) {
    uint64_t held = pool->used + pool->freeing;
    for (size_t i = 0; i < unobserved_count && !pool->is_closing; i++)
        if (unobserved[i].pool == pool) held += unobserved[i].size;
    if (keep < held) keep = held;
    if (keep >= pool->reserved) return;
    bytes_taken[pool->device] -= pool->reserved - keep;
    pool->reserved = keep;
}

void trim_pools_to_thresholds(const Clock *reached) {
    for (size_t i = unobserved_count; i--;)
        if (unobserved[i].tick <= reached->ticks[unobserved[i].lane])
            unobserved[i] = unobserved[--unobserved_count];
    for (size_t i = 0; i < pool_count; i++) trim(pools[i], pools[i]->threshold);
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    ENTER();
    if (!attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)) return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
    REQUIRE(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    REQUIRE(properties->location.id >= 0 && properties->location.id < DEVICES);
    *pool = create(POOL, sizeof **pool, NULL);
    (*pool)->device = properties->location.id;
    APPEND(pools, pool_count, *pool);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
    ENTER();
    TRY(check(pool, POOL));
    pool->is_closing = true;
    trim(pool, pool->threshold = 0);
    destroy(pool);
    return CUDA_SUCCESS;
}

static uint64_t *field(CUmemoryPool pool, CUmemPool_attribute which) {
    switch (which) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: return &pool->threshold;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: return &pool->reserved;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: return &pool->reserved_high;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: return &pool->used;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH: return &pool->used_high;
    default: return NULL;
    }
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value) {
    ENTER();
    TRY(check(pool, POOL));
    if (!field(pool, which)) return UNMODELLED("this attribute");
    *(uint64_t *)value = *field(pool, which);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value) {
    ENTER();
    TRY(check(pool, POOL));
    /* The others say how addresses may be reused, and here none is. */
    if (field(pool, which)) *field(pool, which) = *(uint64_t *)value;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep) {
    ENTER();
    TRY(check(pool, POOL));
    trim(pool, keep);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc *map, size_t count) {
    ENTER();
    TRY(check(pool, POOL));
    for (size_t i = 0; i < count; i++) {
        REQUIRE(map[i].location.type == CU_MEM_LOCATION_TYPE_DEVICE);
        REQUIRE(map[i].location.id >= 0 && map[i].location.id < DEVICES);
        pool->peers[map[i].location.id] = map[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    }
    return CUDA_SUCCESS;
}

static CUresult allocate_in_capture(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream) {
    Region *region = new_region(POOLED, size, stream->handle.context);
    live[MEMORY]--;
    region->pool = pool;
    region->is_of_graph = true;
    *address = region->start;
    enqueue(stream, (Op){ALLOCATE, .spans = {span(*address, size, true)}});
    return CUDA_SUCCESS;
}

CUresult launch_memory_node(const Op *node) {
    if (node->kind != ALLOCATE && node->kind != FREE) return CUDA_SUCCESS;
    Region *region = find_region(node->spans[0].start);
    REQUIRE(region->is_live_in_graph == (node->kind == FREE));
    region->is_live_in_graph = node->kind == ALLOCATE;
    live[MEMORY] += region->is_live_in_graph ? 1 : -1;
    return CUDA_SUCCESS;
}

static CUresult free_graph_memory(const Region *region, CUstream stream) {
    Op op = {FREE, .spans = {span(region->start, region->size, true)}};
    if (!stream->capture) TRY(launch_memory_node(&op));
    enqueue(stream, op);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream) {
    ENTER();
    TRY(check(pool, POOL));
    TRY(find_current_stream(&stream));
    REQUIRE(size);
    if (stream->capture) return allocate_in_capture(address, size, pool, stream);
    /* The real driver reuses a queued free on its own stream, but on no other. */
    uint64_t spare = pool->reserved - pool->used - pool->freeing, growth = size > spare ? size - spare : 0;
    if (growth > DEVICE_BYTES - bytes_taken[pool->device]) return CUDA_ERROR_OUT_OF_MEMORY;
    bytes_taken[pool->device] += growth;
    pool->reserved += growth;
    pool->used += size;
    if (pool->used_high < pool->used) pool->used_high = pool->used;
    if (pool->reserved_high < pool->reserved) pool->reserved_high = pool->reserved;

    Region *region = new_region(POOLED, size, stream->handle.context);
    region->pool = pool;
    *address = region->start;
    enqueue(stream, (Op){ALLOCATE, .spans = {span(*address, size, true)}});
    return CUDA_SUCCESS;
}

static void run_free(Op *op) {
    Region *region = find_region(op->spans[0].start);
    region->pool->freeing -= region->size;
    int lane = op->stream->lane;
    struct Freed freed = {region->pool, region->size, lane, op->clock.ticks[lane]};
    APPEND(unobserved, unobserved_count, freed);
    release_region(region);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    ENTER();
    TRY(find_current_stream(&stream));
    Region *region = find_region(address);
    if (!region || region->start != address || region->free_queued || !region->pool)
        return object("cuMemFreeAsync: %#llx is not a live allocation from a pool", address);
    if (region->is_of_graph) return free_graph_memory(region, stream);
    if (stream->capture) return object("a capture frees %#llx, which no graph allocated", address);
    region->free_queued = true;
    region->pool->used -= region->size;
    region->pool->freeing += region->size;
    live[MEMORY]--;
    enqueue(stream, (Op){FREE, .spans = {span(address, region->size, true)}, .run = run_free});
    return CUDA_SUCCESS;
}
