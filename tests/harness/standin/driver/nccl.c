/* A stand-in for libnccl, as one rank sees it. The peers add zeros, and a test can keep them away. */
#include <stdio.h>

#include "standin.h"

enum { PAGE = 4096, FLOAT32 = 7, SUCCESS = 0, UNHANDLED_CUDA_ERROR = 1, INVALID_ARGUMENT = 4 };

typedef struct {
    int rank, ranks;
    /* A pinned word. A collective waits on the device while it is 0. */
    volatile uint32_t *peers_are_there;
    CUdeviceptr address;
    volatile int error;
} Communicator;

typedef struct { char bytes[128]; } UniqueId;

static Communicator *newest;
static char last_error[1024];

/* Whether the newest communicator's collectives can end. */
void standin_nccl_peers(int are_there) { *newest->peers_are_there = are_there; }

/* Has the newest communicator meet an error in the background. */
void standin_nccl_error(int error, const char *text) {
    snprintf(last_error, sizeof last_error, "%s", text);
    newest->error = error;
}

int ncclGetVersion(int *version) {
    const char *chosen = getenv("STANDIN_NCCL_VERSION");
    *version = chosen ? atoi(chosen) : 22809;
    return SUCCESS;
}

const char *ncclGetLastError(Communicator *unused) { return last_error; }

int ncclGetUniqueId(UniqueId *id) {
    *id = (UniqueId){{1}};
    return SUCCESS;
}

int ncclCommInitRankConfig(Communicator **made, int ranks, UniqueId id, int rank, void *config) {
    Communicator *new = calloc(1, sizeof *new);
    void *page = aligned_alloc(PAGE, PAGE);
    *new = (Communicator){rank, ranks, page};
    *new->peers_are_there = 1;
    unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    if (cuMemHostRegister(page, PAGE, flags) || cuMemHostGetDevicePointer(&new->address, page, 0))
        return UNHANDLED_CUDA_ERROR;
    *made = newest = new;
    return SUCCESS;
}

int ncclCommUserRank(Communicator *communicator, int *rank) {
    *rank = communicator->rank;
    return SUCCESS;
}

int ncclCommCount(Communicator *communicator, int *ranks) {
    *ranks = communicator->ranks;
    return SUCCESS;
}

int ncclCommGetAsyncError(Communicator *communicator, int *error) {
    *error = communicator->error;
    return SUCCESS;
}

int ncclCommDestroy(Communicator *communicator) { return SUCCESS; }

void standin_stall_calls(bool stalls);

/* As with the real library, the aborted work then ends as if it had succeeded. */
int ncclCommAbort(Communicator *communicator) {
    *communicator->peers_are_there = 1;
    standin_stall_calls(false);
    return SUCCESS;
}

int ncclGroupStart(void) { return SUCCESS; }
int ncclGroupEnd(void) { return SUCCESS; }

static int collective(Communicator *communicator, const float *from, float *to, size_t count, int type,
                      CUstream stream) {
    if (type != FLOAT32) return INVALID_ARGUMENT;
    CUstreamBatchMemOpParams wait = {.waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_32, communicator->address,
                                                   {.value = 1}, CU_STREAM_WAIT_VALUE_EQ}};
    if (cuStreamBatchMemOp(stream, 1, &wait, 0)) return UNHANDLED_CUDA_ERROR;
    if (from != to && cuMemcpyDtoDAsync((uintptr_t)to, (uintptr_t)from, count * sizeof *to, stream))
        return UNHANDLED_CUDA_ERROR;
    return SUCCESS;
}

int ncclAllReduce(const float *from, float *to, size_t count, int type, int how, Communicator *communicator,
                  CUstream stream) {
    return collective(communicator, from, to, count, type, stream);
}

int ncclAllGather(const float *from, float *to, size_t count, int type, Communicator *communicator,
                  CUstream stream) {
    return collective(communicator, from, to + communicator->rank * count, count, type, stream);
}

int ncclReduceScatter(const float *from, float *to, size_t count, int type, int how,
                      Communicator *communicator, CUstream stream) {
    return collective(communicator, from + communicator->rank * count, to, count, type, stream);
}
