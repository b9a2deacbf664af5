/* Initialisation, error names, and two identical devices. */
#include "standin.h"

#include <stdio.h>

#define A(name) CU_DEVICE_ATTRIBUTE_##name
static const int defaults[A(MAX)] = {
    [A(MAX_THREADS_PER_BLOCK)] = 1024,
    [A(MAX_BLOCK_DIM_X)] = 1024,
    [A(MAX_BLOCK_DIM_Y)] = 1024,
    [A(MAX_BLOCK_DIM_Z)] = 64,
    [A(MAX_GRID_DIM_X)] = INT32_MAX,
    [A(MAX_GRID_DIM_Y)] = 65535,
    [A(MAX_GRID_DIM_Z)] = 65535,
    [A(MAX_SHARED_MEMORY_PER_BLOCK)] = 48 << 10,
    [A(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)] = 227 << 10,
    [A(MAX_THREADS_PER_MULTIPROCESSOR)] = 2048,
    [A(MAX_PITCH)] = INT32_MAX,
    [A(TEXTURE_ALIGNMENT)] = 512,
    [A(TEXTURE_PITCH_ALIGNMENT)] = 32,
    [A(MAXIMUM_TEXTURE2D_WIDTH)] = 1 << 15,
    [A(MAXIMUM_TEXTURE2D_HEIGHT)] = 1 << 15,
    [A(MAXIMUM_TEXTURE2D_LINEAR_WIDTH)] = 1 << 15,
    [A(MAXIMUM_TEXTURE2D_LINEAR_HEIGHT)] = 1 << 15,
    [A(MAXIMUM_TEXTURE2D_MIPMAPPED_WIDTH)] = 1 << 15,
    [A(MAXIMUM_TEXTURE2D_MIPMAPPED_HEIGHT)] = 1 << 15,
    [A(MAXIMUM_SURFACE2D_WIDTH)] = 1 << 15,
    [A(MAXIMUM_SURFACE2D_HEIGHT)] = 1 << 15,
    [A(MAXIMUM_TEXTURE2D_LINEAR_PITCH)] = 1 << 20,
    [A(TENSOR_MAP_ACCESS_SUPPORTED)] = 1,
    [A(MAX_ACCESS_POLICY_WINDOW_SIZE)] = 1 << 20,
    [A(WARP_SIZE)] = 32,
    [A(MULTIPROCESSOR_COUNT)] = 4,
    [A(COMPUTE_CAPABILITY_MAJOR)] = 9,
    [A(UNIFIED_ADDRESSING)] = 1,
    [A(CAN_MAP_HOST_MEMORY)] = 1,
    [A(HOST_REGISTER_SUPPORTED)] = 1,
    [A(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)] = 1,
    [A(MANAGED_MEMORY)] = 1,
    [A(CONCURRENT_MANAGED_ACCESS)] = 1,
    [A(STREAM_PRIORITIES_SUPPORTED)] = 1,
    [A(COOPERATIVE_LAUNCH)] = 1,
    [A(CLUSTER_LAUNCH)] = 1,
    [A(MEMORY_POOLS_SUPPORTED)] = 1,
    [A(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)] = 1,
    [A(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)] = 1,
    [A(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)] = 1,
    [A(CAN_USE_64_BIT_STREAM_MEM_OPS)] = 1,
    [A(CAN_USE_STREAM_WAIT_VALUE_NOR)] = 1,
};

int attribute(CUdevice_attribute which) {
    return settings.attributes[which].set ? settings.attributes[which].value : defaults[which];
}

static CUresult check_device(CUdevice device) {
    return device >= 0 && device < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuInit(unsigned flags) {
    ENTER();
    REQUIRE(!flags);
    if (!initialised) start_device_thread();
    initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    ENTER();
    *version = settings.version;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult code, const char **text) {
    *text = code <= CUDA_ERROR_UNKNOWN ? "an error from the stand-in driver" : NULL;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER();
    *count = DEVICES;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER();
    TRY(check_device(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    ENTER();
    TRY(check_device(device));
    snprintf(name, length, "Stand-in %d", device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    ENTER();
    TRY(check_device(device));
    memset(uuid, device + 1, sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    ENTER();
    TRY(check_device(device));
    *bytes = DEVICE_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    ENTER();
    TRY(check_device(device));
    REQUIRE(which > 0 && which < A(MAX));
    *value = attribute(which);
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    ENTER();
    TRY(check_device(device));
    TRY(check_device(peer));
    *can = device != peer;
    return CUDA_SUCCESS;
}

/* Each attribute of a link is the number of the device that it leads to. */
CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute which, CUdevice from, CUdevice to) {
    ENTER();
    TRY(check_device(from));
    TRY(check_device(to));
    *value = to;
    return CUDA_SUCCESS;
}
