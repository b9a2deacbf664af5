#!/usr/bin/env python3
"""Exchanges tensors between PyTorch and cuda-rt through DLPack, and works beside its captures.

usage: pytorch.py [LIBRARY]     (default: libpeers.so, beside this script)
"""

import ctypes
import itertools
import sys
from ctypes import c_bool, c_char_p, c_size_t, c_void_p, py_object
from pathlib import Path

import torch
import torch.utils.dlpack

ROWS, COLUMNS = 32, 48
SLOW_CYCLES = 600_000_000

# A capsule keeps only a pointer to its name, so the names live here. All by `versioned`.
NAME = {True: b"dltensor_versioned", False: b"dltensor"}
USED_NAME = {True: b"used_dltensor_versioned", False: b"used_dltensor"}
DATA_OFFSET = {True: 32, False: 0}
DELETER_OFFSET = {True: 16, False: 56}

Deleter = ctypes.CFUNCTYPE(None, c_void_p)
new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
open_capsule = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
rename_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)

default_library = Path(__file__).resolve().with_name("libpeers.so")
library = ctypes.CDLL(sys.argv[1] if len(sys.argv) > 1 else str(default_library))
library.last_error.restype = c_char_p


class RustError(Exception):
    """An error of cuda-rt."""


def rust(name: str, *arguments: int) -> int:
    function = getattr(library, name)
    function.restype = c_size_t
    result: int = function(*(c_bool(a) if isinstance(a, bool) else c_size_t(a) for a in arguments))
    if result == 0:
        raise RustError(library.last_error().decode())
    return result


def settle() -> tuple[int, int]:
    """Waits for both sides, and gives the device bytes that PyTorch and cuda-rt have in use."""
    torch.cuda.synchronize()
    ours = rust("settle") - 1
    return torch.cuda.memory_allocated(), ours


def current_stream() -> int:
    """PyTorch's stream as DLPack numbers it."""
    return int(torch.cuda.current_stream().cuda_stream) or 1


class Deletions:
    """Counts the calls of a managed tensor's deleter."""

    # C code may hold a callback for longer than the test does.
    alive: list["Deletions"] = []

    def __init__(self, managed: int, versioned: bool) -> None:
        slot = c_void_p.from_address(managed + DELETER_OFFSET[versioned])
        assert slot.value
        self.count = 0
        self.original = Deleter(slot.value)
        self.callback = Deleter(self.delete)
        slot.value = ctypes.cast(self.callback, c_void_p).value
        self.alive.append(self)

    def delete(self, managed: int) -> None:
        self.count += 1
        self.original(managed)


def take(tensor: torch.Tensor, versioned: bool) -> tuple[int, Deletions]:
    """Asks PyTorch for a managed tensor that is ready on our stream."""
    capsule = tensor.__dlpack__(
        stream=rust("our_stream") if tensor.is_cuda else None,
        max_version=(1, 0) if versioned else None,
    )
    managed: int = open_capsule(capsule, NAME[versioned])
    rename_capsule(capsule, USED_NAME[versioned])
    return managed, Deletions(managed, versioned)


class RustTensor:
    """A producer for `torch.from_dlpack`, whose elements count from `first`."""

    address: int | None
    deletions: Deletions

    def __init__(self, first: int, versioned: bool) -> None:
        self.first = first
        self.versioned = versioned

    def __dlpack_device__(self) -> tuple[int, int]:
        return (2, 0)

    def __dlpack__(self, stream: int | None = None, **_: object) -> object:
        managed = rust("produce", ROWS, COLUMNS, self.first, self.versioned, stream or 1)
        self.address = c_void_p.from_address(managed + DATA_OFFSET[self.versioned]).value
        self.deletions = Deletions(managed, self.versioned)
        return new_capsule(managed, NAME[self.versioned], None)


def counting(first: int) -> torch.Tensor:
    return torch.arange(first, first + ROWS * COLUMNS, dtype=torch.float32).view(ROWS, COLUMNS)


def our_kernel_changes_their_tensor(versioned: bool, value: int) -> None:
    # A view that starts inside its allocation, and is written late.
    tensor = torch.zeros(ROWS + 1, COLUMNS, device="cuda")[1:]
    torch.cuda._sleep(SLOW_CYCLES)
    tensor.fill_(value)
    managed, deletions = take(tensor, versioned)
    assert rust("change", managed, versioned, current_stream()) == tensor.data_ptr()
    result = tensor.clone()
    del tensor
    assert deletions.count == 0, "deleted while our kernel was pending"
    assert torch.equal(result.cpu(), counting(3 * value))
    settle()
    assert deletions.count == 1


def they_read_our_buffer(versioned: bool, value: int) -> None:
    producer = RustTensor(value, versioned)
    tensor = torch.from_dlpack(producer)
    assert tensor.data_ptr() == producer.address
    assert tensor.shape == (ROWS, COLUMNS) and tensor.dtype == torch.float32
    early = tensor.clone()
    torch.cuda._sleep(SLOW_CYCLES)
    late = tensor.clone()
    assert producer.deletions.count == 0
    del tensor
    assert producer.deletions.count == 1
    # This would overwrite the memory if its free had not waited for the late read.
    successor = torch.from_dlpack(RustTensor(0, versioned))
    assert torch.equal(early.cpu(), counting(value))
    assert torch.equal(late.cpu(), counting(value))
    assert torch.equal(successor.cpu(), counting(0))
    assert producer.deletions.count == 1


def bad_tensors_are_refused(versioned: bool, value: int) -> None:
    good = torch.full((ROWS, COLUMNS), float(value), device="cuda")
    for tensor, words in [
        (good.cpu(), "on the CPU"),
        (good.T, "contiguous"),
        (good[:, ::2], "contiguous"),
        (good.bfloat16(), "holds bfloat16, not float32"),
    ]:
        managed, deletions = take(tensor, versioned)
        try:
            rust("change", managed, versioned, current_stream())
        except RustError as error:
            assert words in str(error), error
        else:
            raise AssertionError(f"accepted, but expected: {words}")
        settle()
        assert deletions.count == 1


def any_stream_number_is_served(versioned: bool, value: int) -> None:
    """2 is the per-thread stream, and -1 asks for no hand-over."""
    for number in [2, -1]:
        capsule = RustTensor(value, versioned).__dlpack__(stream=number)
        if number == -1:
            settle()
        per_thread = torch.cuda.ExternalStream(2)
        with torch.cuda.stream(per_thread):
            assert torch.equal(torch.utils.dlpack.from_dlpack(capsule).cpu(), counting(value))


def their_capture_survives_our_work(versioned: bool, value: int) -> None:
    x = torch.zeros(ROWS, COLUMNS, device="cuda")
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        producers = [RustTensor(value, versioned), RustTensor(value, versioned)]
        on_the_captured_stream = torch.from_dlpack(producers[0])
    on_another = torch.from_dlpack(producers[1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        x += 1
        del on_the_captured_stream, on_another
        assert rust("serve") == 2 * (2 + 3 + 4 + 5)
        x += value
    assert [producer.deletions.count for producer in producers] == [1, 1]
    graph.replay()
    graph.replay()
    assert torch.equal(x.cpu(), torch.full((ROWS, COLUMNS), 2.0 * (1 + value)))


def main() -> None:
    tests = [
        our_kernel_changes_their_tensor,
        they_read_our_buffer,
        bad_tensors_are_refused,
        any_stream_number_is_served,
        their_capture_survives_our_work,
    ]
    streams = {"default": torch.cuda.default_stream(), "side": torch.cuda.Stream()}
    before = settle()
    cases = itertools.product(tests, streams, [True, False])
    for value, (test, stream, versioned) in enumerate(cases, start=1):
        with torch.cuda.stream(streams[stream]):
            test(versioned, value)
        after = settle()
        assert after == before, f"bytes in use went from {before} to {after}"
        form = "versioned" if versioned else "legacy"
        print(f"ok {test.__name__}, {form}, {stream} stream", flush=True)


if __name__ == "__main__":
    main()
