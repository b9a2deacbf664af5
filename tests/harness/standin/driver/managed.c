/* Hints for managed memory, which has only one place here. */
#include "standin.h"

static CUresult check_managed(CUdeviceptr start, size_t size, CUdevice device) {
    TRY(check_span(span(start, size, false)));
    REQUIRE(size && find_region(start)->origin == MANAGED && device >= CU_DEVICE_CPU && device < DEVICES);
    return CUDA_SUCCESS;
}

CUresult cuMemAdvise(CUdeviceptr start, size_t size, CUmem_advise advice, CUdevice device) {
    ENTER_CONTEXT();
    return check_managed(start, size, device);
}

CUresult cuMemPrefetchAsync(CUdeviceptr start, size_t size, CUdevice device, CUstream stream) {
    ENTER();
    TRY(find_current_stream(&stream));
    if (stream->capture) return break_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    TRY(check_managed(start, size, device));
    enqueue(stream, (Op){COPY, .spans = {span(start, size, false)}});
    return CUDA_SUCCESS;
}
