/* Legacy handles, each of which opens as a new allocation. Sharing by file descriptor is in vmm.c. */
#include "standin.h"

enum { OPENED_BYTES = 4096 };

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    ENTER_CONTEXT();
    REQUIRE(handle.reserved[0]);
    *address = new_region(PLAIN, OPENED_BYTES, context)->start;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    ENTER_CONTEXT();
    TRY(check_span(span(address, 1, false)));
    if (start) *start = find_region(address)->start;
    if (size) *size = find_region(address)->size;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER_CONTEXT();
    TRY(check_span(span(address, OPENED_BYTES, false)));
    TRY(wait_implicitly(context));
    check_unused(find_region(address));
    release_region(find_region(address));
    live[MEMORY]--;
    return CUDA_SUCCESS;
}
