/* Primary and foreign contexts, and each thread's stack of them. */
#include "standin.h"

struct CUctx_st primaries[DEVICES] = {{.device = 0}, {.device = 1}};

/* The bottom entry is null until `cuCtxSetCurrent` replaces it. */
static __thread CUcontext stack[16];
static __thread size_t top;

CUresult get_current(CUcontext *context) {
    *context = stack[top];
    if (!*context) return CUDA_ERROR_INVALID_CONTEXT;
    if (!(*context)->retains) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    return (*context)->fault;
}

CUresult check_current(const void *handle, Kind kind) {
    TRY(check(handle, kind));
    if (((const Handle *)handle)->context != stack[top])
        return object("%s was called without its handle's context current", this_call);
    return CUDA_SUCCESS;
}

static CUresult push(CUcontext context) {
    if (top + 1 == COUNT(stack)) return object("contexts are pushed and not popped");
    stack[++top] = context;
    return CUDA_SUCCESS;
}

static void pop(void) {
    stack[top] = NULL;
    if (top) top--;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER();
    REQUIRE(device >= 0 && device < DEVICES);
    *context = &primaries[device];
    (*context)->retains++;
    live[CONTEXT]++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ENTER();
    REQUIRE(device >= 0 && device < DEVICES);
    CUcontext context = &primaries[device];
    if (!context->retains) return object("a primary context was released too often");
    if (context->retains == 1) {
        wait_implicitly(context);
        memset(context->peers, 0, sizeof context->peers);
        for (int other = 0; other < DEVICES; other++) primaries[other].peers[device] = false;
        context->streams = 0;
        context->last_wait = NULL;
    }
    context->retains--;
    live[CONTEXT]--;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER();
    REQUIRE(device >= 0 && device < DEVICES);
    *flags = 0;
    *active = primaries[device].retains > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    ENTER();
    REQUIRE(device >= 0 && device < DEVICES);
    *context = create(CONTEXT, sizeof **context, NULL);
    (*context)->device = device;
    (*context)->retains = 1;
    return push(*context);
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER();
    *context = stack[top];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER();
    if (context) stack[top] = context;
    else pop();
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    ENTER();
    REQUIRE(context);
    return push(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    ENTER();
    if (!stack[top]) return object("a context was popped and none was current");
    if (context) *context = stack[top];
    pop();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER_CONTEXT();
    *device = context->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    ENTER();
    if (!context) TRY(get_current(&context));
    *id = (uintptr_t)context;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    ENTER_CONTEXT();
    CUgraph graph = open_capture(context);
    if (graph) return break_capture(graph, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return synchronize_context(context);
}

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
    ENTER_CONTEXT();
    REQUIRE(limit < CU_LIMIT_MAX);
    *value = context->limits[limit];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    ENTER_CONTEXT();
    REQUIRE(limit < CU_LIMIT_MAX);
    if (limit == CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH) return CUDA_ERROR_UNSUPPORTED_LIMIT;
    TRY(wait_implicitly(context));
    context->limits[limit] = (value + 15) / 16 * 16;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCacheConfig(CUfunc_cache *config) {
    ENTER_CONTEXT();
    *config = context->cache_config;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCacheConfig(CUfunc_cache config) {
    ENTER_CONTEXT();
    context->cache_config = config;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    ENTER_CONTEXT();
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER_CONTEXT();
    REQUIRE(peer && !flags);
    if (peer->device == context->device) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (context->peers[peer->device]) return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    context->peers[peer->device] = true;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    ENTER();
    REQUIRE(device >= 0 && device < DEVICES);
    return primaries[device].retains ? UNMODELLED("resetting a context in use") : CUDA_SUCCESS;
}
