/* Another API's memory and semaphores. Each is a file, which a case reads and writes in that API's place.
 * A semaphore's file holds its value, in 64 bits.
 *
 * An import keeps its file descriptor until it is destroyed, so that a second close is seen.
 */
#include "standin.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { ALIGNMENT = 512 };

typedef struct {
    Handle handle;
    int fd;
    ino_t inode;
    unsigned char *bytes;
    size_t size;
} File;

struct CUextMemory_st {
    File file;
    Region *mapping;
};

struct CUextSemaphore_st {
    File file;
    Region *word;
    bool is_binary;
};

/* Makes an object of `object_size` that starts with a `File`. */
static CUresult import(void *result, size_t object_size, int fd, size_t size, CUcontext context) {
    struct stat status;
    if (fstat(fd, &status)) return object("%s got a closed file descriptor", this_call);
    REQUIRE(size && size <= (size_t)status.st_size);
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED) return CUDA_ERROR_OPERATING_SYSTEM;
    File *file = create(MEMORY, object_size, context);
    *file = (File){file->handle, fd, status.st_ino, bytes, size};
    memcpy(result, &file, sizeof file);
    return CUDA_SUCCESS;
}

static CUresult release(File *file) {
    struct stat status;
    if (fstat(file->fd, &status) || status.st_ino != file->inode)
        return object("%s: the program has closed a file descriptor that the driver owned", this_call);
    close(file->fd);
    munmap(file->bytes, file->size);
    destroy(file);
    return CUDA_SUCCESS;
}

CUresult cuImportExternalMemory(CUexternalMemory *memory, const CUDA_EXTERNAL_MEMORY_HANDLE_DESC *d) {
    ENTER_CONTEXT();
    if (d->type != CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD) return UNMODELLED("this type of handle");
    return import(memory, sizeof **memory, d->handle.fd, d->size, context);
}

CUresult cuExternalMemoryGetMappedBuffer(CUdeviceptr *address, CUexternalMemory memory,
                                         const CUDA_EXTERNAL_MEMORY_BUFFER_DESC *d) {
    ENTER_CONTEXT();
    TRY(check_current(memory, MEMORY));
    if (memory->mapping) return UNMODELLED("a second mapping");
    REQUIRE(d->size && d->offset % ALIGNMENT == 0 && d->offset + d->size <= memory->file.size && !d->flags);
    memory->mapping = add_device_region(IMPORTED, memory->file.bytes + d->offset, d->size, ALIGNMENT, context);
    *address = memory->mapping->start;
    return CUDA_SUCCESS;
}

CUresult cuExternalMemoryGetMappedMipmappedArray(CUmipmappedArray *mipmap, CUexternalMemory memory,
                                                 const CUDA_EXTERNAL_MEMORY_MIPMAPPED_ARRAY_DESC *d) {
    ENTER();
    TRY(check_current(memory, MEMORY));
    if (memory->mapping) return UNMODELLED("a second mapping");
    return map_mipmap(mipmap, &d->arrayDesc, d->numLevels, memory->file.bytes + d->offset, &memory->mapping);
}

CUresult cuDestroyExternalMemory(CUexternalMemory memory) {
    ENTER();
    TRY(check_current(memory, MEMORY));
    if (memory->mapping && !memory->mapping->freed) return object("cuDestroyExternalMemory: it is still mapped");
    TRY(wait_implicitly(memory->file.handle.context));
    return release(&memory->file);
}

CUresult cuImportExternalSemaphore(CUexternalSemaphore *semaphore, const CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC *d) {
    ENTER_CONTEXT();
    bool is_binary = d->type == CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD;
    if (!is_binary && d->type != CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_FD)
        return UNMODELLED("this type of handle");
    TRY(import(semaphore, sizeof **semaphore, d->handle.fd, sizeof(uint64_t), context));
    (*semaphore)->is_binary = is_binary;
    (*semaphore)->word = add_device_region(HOST, (*semaphore)->file.bytes, sizeof(uint64_t), ALIGNMENT, context);
    return CUDA_SUCCESS;
}

CUresult cuDestroyExternalSemaphore(CUexternalSemaphore semaphore) {
    ENTER();
    TRY(check_current(semaphore, MEMORY));
    /* An operation that is still queued objects when it finds the word gone. */
    release_region(semaphore->word);
    live[MEMORY]--;
    TRY(wait_implicitly(semaphore->file.handle.context));
    return release(&semaphore->file);
}

static void run_binary_wait(Op *op) {
    run_wait(op);
    __atomic_store_n((uint64_t *)bytes_at(op->word.address), 0, __ATOMIC_RELEASE);
}

static CUresult queue(Op op, const CUexternalSemaphore *semaphores, unsigned count, uint64_t value, CUstream stream) {
    TRY(check_current(stream, STREAM));
    if (count != 1 || stream->capture) return object("%s: a batch or a capture is not modelled", this_call);
    CUexternalSemaphore semaphore = *semaphores;
    TRY(check_current(semaphore, MEMORY));
    op.word.address = semaphore->word->start;
    op.word.value = semaphore->is_binary ? 1 : value;
    op.word.size = sizeof(uint64_t);
    op.word.test = CU_STREAM_WAIT_VALUE_GEQ;
    if (semaphore->is_binary && op.kind == WAIT_VALUE) op.run = run_binary_wait;
    enqueue(stream, op);
    return CUDA_SUCCESS;
}

CUresult cuWaitExternalSemaphoresAsync(const CUexternalSemaphore *semaphores,
                                       const CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS *p, unsigned count, CUstream stream) {
    ENTER();
    return queue((Op){WAIT_VALUE, .run = run_wait}, semaphores, count, p->params.fence.value, stream);
}

CUresult cuSignalExternalSemaphoresAsync(const CUexternalSemaphore *semaphores,
                                         const CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS *p, unsigned count,
                                         CUstream stream) {
    ENTER();
    return queue((Op){WRITE_VALUE, .run = run_write}, semaphores, count, p->params.fence.value, stream);
}
