/* Green contexts. Their streams belong to the primary context, but are counted apart. */
#include "standin.h"

enum { GROUP = 2 };
/* A remainder has this in the first byte of its padding. */
enum { REMAINDER = 1 };

struct CUgreenCtx_st {
    Handle handle;
    int streams;
};

CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource *resource, CUdevResourceType type) {
    ENTER();
    *resource = (CUdevResource){type, .sm = {attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)}};
    return CUDA_SUCCESS;
}

CUresult cuDevSmResourceSplitByCount(CUdevResource *groups, unsigned *count, const CUdevResource *all,
                                     CUdevResource *rest, unsigned flags, unsigned least) {
    ENTER();
    if (flags || least > GROUP) return UNMODELLED("a split that is not the finest");
    if (*count > all->sm.smCount / GROUP) *count = all->sm.smCount / GROUP;
    for (unsigned i = 0; i < *count; i++) groups[i] = (CUdevResource){all->type, .sm = {GROUP}};
    *rest = (CUdevResource){all->type, {REMAINDER}, .sm = {all->sm.smCount - *count * GROUP}};
    return CUDA_SUCCESS;
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *description, CUdevResource *resources, unsigned count) {
    ENTER();
    REQUIRE(count);
    for (unsigned i = 0; i < count; i++) {
        bool is_remainder = resources[i]._internal_padding[0] == REMAINDER;
        if (is_remainder && count > 1 && settings.version >= 13010) return CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION;
    }
    *description = (CUdevResourceDesc)resources;
    return CUDA_SUCCESS;
}

CUresult cuGreenCtxCreate(CUgreenCtx *green, CUdevResourceDesc description, CUdevice device, unsigned flags) {
    ENTER();
    REQUIRE(flags == CU_GREEN_CTX_DEFAULT_STREAM);
    TRY(wait_implicitly(&primaries[device]));
    *green = create(CONTEXT, sizeof **green, &primaries[device]);
    return CUDA_SUCCESS;
}

CUresult cuCtxFromGreenCtx(CUcontext *context, CUgreenCtx green) {
    ENTER();
    TRY(check(green, CONTEXT));
    *context = green->handle.context;
    return CUDA_SUCCESS;
}

CUresult cuGreenCtxStreamCreate(CUstream *stream, CUgreenCtx green, unsigned flags, int priority) {
    ENTER();
    TRY(check(green, CONTEXT));
    return create_stream_in(green->handle.context, &green->streams, stream, flags, priority);
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
    ENTER();
    TRY(check(green, CONTEXT));
    if (green->streams) return object("a green context was destroyed before its streams");
    destroy(green);
    return CUDA_SUCCESS;
}
