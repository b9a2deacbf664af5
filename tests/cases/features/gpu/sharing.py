"""The other process of the cases in sharing.rs. Its standard input is a socket."""

import socket
import struct
import sys
from typing import Any

import cupy
import torch
from cuda.bindings import driver

GRANULE = 2 << 20
peer = socket.socket(fileno=0)


def call(name: str, *arguments: Any) -> Any:
    code, *outputs = getattr(driver, name)(*arguments)
    assert code == driver.CUresult.CUDA_SUCCESS, f"{name}: {code}"
    return outputs[0] if outputs else None


def double_our_buffer() -> None:
    torch.zeros(1, device="cuda")
    message, (fd,), _, _ = socket.recv_fds(peer, 8, 1)
    (size,) = struct.unpack("<Q", message)
    mapped = -(-size // GRANULE) * GRANULE
    kind = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    address = call("cuMemAddressReserve", mapped, 0, 0, 0)
    call("cuMemMap", address, mapped, 0, call("cuMemImportFromShareableHandle", fd, kind), 0)
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    call("cuMemSetAccess", address, mapped, [access], 1)
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(int(address), size, None, 0), 0)
    torch.as_tensor(cupy.ndarray(size // 4, cupy.int32, memory), device="cuda").mul_(2)
    torch.cuda.synchronize()


def share_a_tensor() -> None:
    _before = torch.ones(1000, device="cuda")
    tensor = torch.arange(1000, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    _, handle, _, offset, *_ = tensor.untyped_storage()._share_cuda_()
    peer.sendall(struct.pack("<Q", offset) + handle)
    peer.shutdown(socket.SHUT_WR)
    assert peer.recv(1) == b"!"
    assert tensor.tolist() == [5 * element + 1 for element in range(1000)]


def compile_a_kernel() -> None:
    source = 'extern "C" __global__ void put(int *out) { *out = 42; }'
    cupy.RawKernel(source, "put").compile()


{"import": double_our_buffer, "export": share_a_tensor, "compile": compile_a_kernel}[sys.argv[1]]()
