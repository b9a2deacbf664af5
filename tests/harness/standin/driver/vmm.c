/* Virtual memory. A reserved range is one region, so a use may span adjacent chunks. A chunk is a
 * memory file, so another process can map it. Races through two mappings of one chunk are not seen.
 */
#define _GNU_SOURCE
#include "standin.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { GRANULE = 2 << 20, GARBAGE = 0xcd };
#define NO_MEMORY (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

typedef struct {
    Handle handle;
    int device, file, mappings;
    size_t size;
    bool is_shareable, is_imported;
} Chunk;

struct Mapping {
    CUdeviceptr start;
    Chunk *chunk;
    bool allowed[DEVICES];
};

static struct Mapping *mapping_at(const Region *range, CUdeviceptr address) {
    for (size_t i = 0; i < range->mapping_count; i++)
        if (address - range->mappings[i].start < range->mappings[i].chunk->size) return &range->mappings[i];
    return NULL;
}

/* Visits the mappings behind some addresses, and a null one for a hole, which must end the loop. */
#define EACH_MAPPING(mapping, range, from, bytes) \
    for (CUdeviceptr at_ = (from), end_ = at_ + (bytes); at_ < end_ && ((mapping = mapping_at(range, at_)), 1); \
         at_ = mapping->start + mapping->chunk->size)

bool is_mapped(const Region *region, Span span) {
    if (region->origin != VIRTUAL) return true;
    struct Mapping *mapping;
    EACH_MAPPING(mapping, region, span.start, extent(span))
        if (!mapping || !mapping->allowed[mapping->chunk->device]) return false;
    return true;
}

bool is_mapped_for(const Region *range, int device) {
    for (size_t i = 0; i < range->mapping_count; i++) {
        const struct Mapping *mapping = &range->mappings[i];
        /* One that nobody may use yet is being added by another thread. */
        if (!mapping->allowed[device] && mapping->allowed[mapping->chunk->device]) return false;
    }
    return true;
}

static CUresult get_range(Region **range, CUdeviceptr start, size_t size) {
    *range = find_region(start);
    if (!*range || (*range)->origin != VIRTUAL || (*range)->freed
        || size > (*range)->start + (*range)->size - start)
        return object("%s: %zu bytes at %#llx are not reserved", this_call, size, start);
    REQUIRE(size && size % GRANULE == 0 && start % GRANULE == 0);
    return CUDA_SUCCESS;
}

static CUresult check_properties(const CUmemAllocationProp *properties) {
    if (!attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
    REQUIRE(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    REQUIRE(properties->location.id >= 0 && properties->location.id < DEVICES);
    REQUIRE(!properties->allocFlags.gpuDirectRDMACapable
            || attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED));
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    ENTER();
    TRY(check_properties(properties));
    *granularity = GRANULE;
    return CUDA_SUCCESS;
}

static size_t addresses_reserved;

/* An integrated device has few addresses. */
static size_t addresses_left(void) {
    size_t most = attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED) ? 12 * DEVICE_BYTES : (size_t)1 << 44;
    return most - addresses_reserved;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    ENTER_CONTEXT();
    if (wanted || alignment > GRANULE) return UNMODELLED("choosing the address");
    REQUIRE(size && size % GRANULE == 0 && !flags);
    void *bytes = size > addresses_left() ? MAP_FAILED : mmap(NULL, size, PROT_NONE, NO_MEMORY, -1, 0);
    if (bytes == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    addresses_reserved += size;
    *start = add_device_region(VIRTUAL, bytes, size, GRANULE, context)->start;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
    ENTER();
    Region *range;
    TRY(get_range(&range, start, size));
    if (size != range->size || range->mapping_count)
        return object("cuMemAddressFree: %#llx is a part of a range, or still mapped", start);
    munmap(range->bytes, size);
    addresses_reserved -= size;
    range->freed = range->free_queued = true;
    live[MEMORY]--;
    return CUDA_SUCCESS;
}

static CUmemGenericAllocationHandle add_chunk(int device, int file, size_t size, bool is_shareable,
                                              bool is_imported) {
    Chunk *chunk = create(MEMORY, sizeof *chunk, NULL);
    *chunk = (Chunk){chunk->handle, device, file, 0, size, is_shareable, is_imported};
    if (!is_imported) bytes_taken[device] += size;
    return (uintptr_t)chunk;
}

static void free_if_unused(Chunk *chunk) {
    if (chunk->handle.destroyed && !chunk->mappings && !chunk->is_imported)
        bytes_taken[chunk->device] -= chunk->size;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    ENTER();
    TRY(check_properties(properties));
    REQUIRE(size && size % GRANULE == 0 && !flags);
    int device = properties->location.id;
    if (size > DEVICE_BYTES - bytes_taken[device]) return CUDA_ERROR_OUT_OF_MEMORY;
    int file = memfd_create("chunk", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, size)) return object("cuMemCreate: no memory file could be made");
    void *bytes = mmap(NULL, size, PROT_WRITE, MAP_SHARED, file, 0);
    munmap(memset(bytes, GARBAGE, size), size);
    bool is_shareable = properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    *handle = add_chunk(device, file, size, is_shareable, false);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER();
    Chunk *chunk = (Chunk *)handle;
    TRY(check(chunk, MEMORY));
    close(chunk->file);
    destroy(chunk);
    free_if_unused(chunk);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    ENTER();
    Region *range;
    Chunk *chunk = (Chunk *)handle;
    TRY(check(chunk, MEMORY));
    TRY(get_range(&range, start, size));
    REQUIRE(!offset && !flags && size == chunk->size);
    for (CUdeviceptr at = start; at < start + size; at += GRANULE)
        if (mapping_at(range, at)) return object("cuMemMap: %#llx is mapped already", at);
    mmap(bytes_at(start), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, chunk->file, 0);
    APPEND(range->mappings, range->mapping_count, ((struct Mapping){start, chunk}));
    chunk->mappings++;
    live[MEMORY]++;
    return CUDA_SUCCESS;
}

/* Objects unless the addresses are those of whole, adjacent mappings. */
static CUresult get_mapped_range(Region **range, CUdeviceptr start, size_t size) {
    TRY(get_range(range, start, size));
    struct Mapping *mapping;
    EACH_MAPPING(mapping, *range, start, size)
        if (!mapping || mapping->start < start || mapping->start + mapping->chunk->size > start + size)
            return object("%s: %zu bytes at %#llx are not whole mappings", this_call, size, start);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *access, size_t count) {
    ENTER();
    Region *range;
    TRY(get_mapped_range(&range, start, size));
    for (const CUmemAccessDesc *each = access; each < access + count; each++) {
        REQUIRE(each->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
        REQUIRE(each->location.id >= 0 && each->location.id < DEVICES);
        struct Mapping *mapping;
        EACH_MAPPING(mapping, range, start, size)
            mapping->allowed[each->location.id] = each->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    }
    return CUDA_SUCCESS;
}

/* It waits for nothing. Work that has not run by now objects when it does. */
CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    ENTER();
    Region *range;
    TRY(get_mapped_range(&range, start, size));
    /* After a fault nothing runs, and the host learns nothing. */
    if (!range->context->fault) check_part_unused(range, start, start + size);
    for (CUdeviceptr at = start; at < start + size;) {
        struct Mapping *mapping = mapping_at(range, at);
        at += mapping->chunk->size;
        mapping->chunk->mappings--;
        free_if_unused(mapping->chunk);
        *mapping = range->mappings[--range->mapping_count];
        live[MEMORY]--;
    }
    mmap(bytes_at(start), size, PROT_NONE, NO_MEMORY | MAP_FIXED, -1, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *file, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER();
    Chunk *chunk = (Chunk *)handle;
    TRY(check(chunk, MEMORY));
    REQUIRE(chunk->is_shareable && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
    *(int *)file = fcntl(chunk->file, F_DUPFD_CLOEXEC, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *file,
                                        CUmemAllocationHandleType type) {
    ENTER_CONTEXT();
    struct stat status;
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !fstat((intptr_t)file, &status));
    REQUIRE(status.st_size && status.st_size % GRANULE == 0 && fcntl((intptr_t)file, F_GET_SEALS) >= 0);
    *handle = add_chunk(context->device, fcntl((intptr_t)file, F_DUPFD_CLOEXEC, 0), status.st_size, true, true);
    return CUDA_SUCCESS;
}
