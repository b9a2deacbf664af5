/* Allocations. The host cannot follow a device address: its bytes lie elsewhere. */
#include "standin.h"

enum { ALIGNMENT = 512, GARBAGE = 0xcd };
#define FIRST_DEVICE_ADDRESS 0x0100000000000000ull

size_t bytes_taken[DEVICES];

/* In the order of their addresses. Freed ones stay. */
static Region **device_regions;
static size_t device_count;
/* Only live ones, since the process reuses their addresses. */
static Region **host_regions;
static size_t host_count;

static Region *add_host_region(Origin origin, void *bytes, size_t size, CUcontext context) {
    Region *region = malloc(sizeof *region);
    *region = (Region){origin, (uintptr_t)bytes, size, bytes, context};
    APPEND(host_regions, host_count, region);
    live[origin == HOST ? PINNED : MEMORY]++;
    return region;
}

Region *add_device_region(Origin origin, void *bytes, size_t size, size_t alignment, CUcontext context) {
    static CUdeviceptr next = FIRST_DEVICE_ADDRESS;
    Region *region = malloc(sizeof *region);
    *region = (Region){origin, (next + alignment - 1) / alignment * alignment, size, bytes, context};
    next = region->start + size + 1;
    APPEND(device_regions, device_count, region);
    live[MEMORY] += origin != GLOBAL;
    return region;
}

Region *new_region(Origin origin, size_t size, CUcontext context) {
    size_t padded = (size / ALIGNMENT + 1) * ALIGNMENT;
    void *bytes = aligned_alloc(ALIGNMENT, padded);
    /* Cases that fill the device touch little of it, and writing it all would take them seconds. */
    memset(bytes, GARBAGE, size < 32 << 20 ? size : 1 << 20);
    if (origin == MANAGED) return add_host_region(origin, bytes, size, context);
    return add_device_region(origin, bytes, size, ALIGNMENT, context);
}

void release_region(Region *region) {
    region->freed = region->free_queued = true;
    if (region->origin != HOST && region->origin != IMPORTED) free(region->bytes);
    for (size_t i = 0; i < host_count; i++)
        if (host_regions[i] == region) host_regions[i] = host_regions[--host_count];
}

static bool holds(const Region *region, CUdeviceptr address) {
    return address >= region->start && address - region->start < region->size;
}

static int compare(const void *key, const void *element) {
    CUdeviceptr address = *(const CUdeviceptr *)key;
    const Region *region = *(Region *const *)element;
    return holds(region, address) ? 0 : address < region->start ? -1 : 1;
}

Region *find_region(CUdeviceptr address) {
    for (size_t i = 0; i < host_count; i++)
        if (holds(host_regions[i], address)) return host_regions[i];
    if (!device_count) return NULL;
    Region **found = bsearch(&address, device_regions, device_count, sizeof *found, compare);
    return found ? *found : NULL;
}

unsigned char *bytes_at(CUdeviceptr address) {
    Region *region = find_region(address);
    return region ? region->bytes + (address - region->start) : (unsigned char *)address;
}

CUresult check_span(Span span) {
    if (!extent(span)) return CUDA_SUCCESS;
    Region *region = find_region(span.start);
    if (!region || extent(span) > region->start + region->size - span.start)
        return object("%s: %zu bytes at %#llx are out of bounds", this_call, extent(span), span.start);
    if (region->free_queued) return object("%s uses %#llx after its free", this_call, span.start);
    if (!is_mapped(region, span)) return object("%s uses unmapped memory at %#llx", this_call, span.start);
    return CUDA_SUCCESS;
}

bool reachable(const Region *region, CUcontext from) {
    if (region->origin == HOST || region->origin == MANAGED) return true;
    if (region->origin == VIRTUAL) return is_mapped_for(region, from->device);
    if (region->pool) return region->pool->device == from->device || region->pool->peers[from->device];
    return region->context == from || from->peers[region->context->device];
}

static CUresult allocate(CUdeviceptr *address, size_t size, Origin origin) {
    CUcontext context;
    TRY(get_current(&context));
    REQUIRE(size);
    if (size > DEVICE_BYTES - bytes_taken[context->device]) return CUDA_ERROR_OUT_OF_MEMORY;
    bytes_taken[context->device] += size;
    *address = new_region(origin, size, context)->start;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
    ENTER();
    return allocate(address, size, PLAIN);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags) {
    ENTER();
    if (flags != CU_MEM_ATTACH_GLOBAL) return UNMODELLED("attaching to the host");
    return allocate(address, size, MANAGED);
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    ENTER_CONTEXT();
    Region *region = find_region(address);
    if (!region || region->start != address || region->free_queued)
        return object("cuMemFree: %#llx is not a live allocation", address);
    if (region->origin != PLAIN && region->origin != MANAGED && region->origin != IMPORTED)
        return UNMODELLED("this kind of memory");
    TRY(wait_implicitly(region->context));
    if (region->origin != IMPORTED) bytes_taken[region->context->device] -= region->size;
    live[MEMORY]--;
    check_unused(region);
    release_region(region);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *free, size_t *total) {
    ENTER_CONTEXT();
    *free = DEVICE_BYTES - bytes_taken[context->device];
    /* Such a device shares the host's memory, most of which holds pages that the system can give up. */
    if (attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)) *free /= 8;
    *total = DEVICE_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister_v2(void *bytes, size_t size, unsigned flags) {
    ENTER_CONTEXT();
    REQUIRE(bytes && size);
    for (size_t i = 0; i < host_count; i++)
        if (holds(host_regions[i], (uintptr_t)bytes) || host_regions[i]->start - (uintptr_t)bytes < size)
            return object("pages were registered twice, or freed while registered");
    add_host_region(HOST, bytes, size, context);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *bytes) {
    ENTER_CONTEXT();
    Region *region = find_region((uintptr_t)bytes);
    if (!region || region->origin != HOST || region->bytes != bytes)
        return object("cuMemHostUnregister: %p is not registered", bytes);
    CUresult result = wait_implicitly(region->context);
    if (!result) check_unused(region);
    live[PINNED]--;
    release_region(region);
    return result;
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *bytes, unsigned flags) {
    ENTER_CONTEXT();
    REQUIRE(!flags && find_region((uintptr_t)bytes));
    *address = (uintptr_t)bytes;
    return CUDA_SUCCESS;
}
