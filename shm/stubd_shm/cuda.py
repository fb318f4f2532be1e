"""Every CUDA call that stubd makes. CuPy is imported by the first one that needs it.

Each function has finished its work on the device when it returns. CUDA's own calls promise less: a
copy within a device and a memset only join the default stream, and that stream does not wait for
the non-blocking ones that PyTorch makes. So the fence is always the whole device.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

HANDLE_BYTES = 64
ALIGNMENT = 256  # what cudaMalloc gives, and so what a kernel may assume of any tensor
# A handle exposes whole pages of this size, and cudaMalloc packs smaller allocations into one.
GRANULE_BYTES = 2 << 20

_DRIVER = "libcuda.so.1"
_STAGING_BYTES = 8 << 20
# The errors that every later call in the context repeats. Only a new process is rid of them.
_STICKY = {
    214: "an uncorrectable ECC error",
    700: "an illegal memory access",
    702: "a kernel that timed out",
    710: "a device-side assert",
    714: "a hardware stack error",
    715: "an illegal instruction",
    716: "a misaligned address",
    717: "an invalid address space",
    718: "an invalid program counter",
    719: "a launch failure",
}
_staging_lock = threading.Lock()


class CudaError(Exception):
    """A failed CUDA call, with a message that is fit for a client to read."""


@contextmanager
def on_device(device: int) -> Iterator[Any]:
    """Selects a GPU and yields CuPy's runtime. Afterwards the model's own choice is restored."""
    runtime = _runtime()
    try:
        previous = runtime.getDevice()
        runtime.setDevice(device)
        try:
            yield runtime
        finally:
            if previous != device:
                runtime.setDevice(previous)
    except (runtime.CUDARuntimeError, OverflowError) as error:
        raise CudaError(f"CUDA failed on GPU {device}: {error}") from None


def synchronize(device: int) -> None:
    """Waits for all work that this process has started on a GPU, on any stream."""
    with on_device(device) as runtime:
        runtime.deviceSynchronize()


def memory_in_use(device: int) -> tuple[int, int]:
    """Returns the bytes that all processes together use of a GPU, and its total bytes."""
    with on_device(device) as runtime:
        free, total = runtime.memGetInfo()
    return total - free, total


def allocate_shared(device: int, size: int) -> tuple[int, bytes]:
    """Allocates GPU memory. Returns its pointer, and a handle for other processes to open."""
    with on_device(device) as runtime:
        pointer = runtime.malloc(size)
        try:
            return pointer, runtime.ipcGetMemHandle(pointer)
        except runtime.CUDARuntimeError:
            runtime.free(pointer)
            raise


def free(device: int, pointer: int) -> None:
    """Frees shared GPU memory. The result is undefined while another process has it open."""
    with on_device(device) as runtime:
        runtime.free(pointer)


def open_handle(device: int, handle: bytes) -> int:
    with on_device(device) as runtime:
        return int(runtime.ipcOpenMemHandle(handle))


def close_handle(device: int, pointer: int) -> None:
    with on_device(device) as runtime:
        runtime.ipcCloseMemHandle(pointer)


def bytes_from(device: int, pointer: int) -> int:
    """Returns the bytes from a pointer to its allocation's end, which only the driver knows."""
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    with on_device(device):
        status = ctypes.CDLL(_DRIVER).cuMemGetAddressRange_v2(
            ctypes.pointer(base), ctypes.pointer(size), ctypes.c_uint64(pointer)
        )
    if status:
        raise CudaError(f"CUDA cannot tell the size of an allocation on GPU {device}: {status}")
    return base.value + size.value - pointer


def zero(device: int, pointer: int, size: int) -> None:
    with on_device(device) as runtime:
        runtime.memset(pointer, 0, size)
        runtime.deviceSynchronize()


def copy(device: int, target: int, source: int, size: int) -> None:
    """Copies to `device` from any GPU. Work on the source must be over."""
    with on_device(device) as runtime:
        if size:
            runtime.memcpy(target, source, size, runtime.memcpyDefault)
            runtime.deviceSynchronize()


def download(device: int, target: memoryview, source: int) -> None:
    """Copies from a GPU to the host. Work on the source must be over."""
    with on_device(device) as runtime, _staging_lock:
        pinned, staging = _staging()
        for start in range(0, len(target), _STAGING_BYTES):
            piece = target[start : start + _STAGING_BYTES]
            runtime.memcpy(pinned, source + start, len(piece), runtime.memcpyDeviceToHost)
            piece[:] = staging[: len(piece)]


def upload(device: int, target: int, source: memoryview) -> None:
    with on_device(device) as runtime, _staging_lock:
        pinned, staging = _staging()
        for start in range(0, len(source), _STAGING_BYTES):
            piece = source[start : start + _STAGING_BYTES]
            staging[: len(piece)] = piece
            runtime.memcpy(target + start, pinned, len(piece), runtime.memcpyHostToDevice)
        runtime.deviceSynchronize()


def sticky_error() -> str | None:
    """Returns the error that has made a CUDA context of this process unusable, if any.

    It asks the driver, which every framework shares, so it needs no CuPy. It loads nothing, makes
    no context and waits for no kernel.
    """
    try:
        driver = ctypes.CDLL(_DRIVER, os.RTLD_NOLOAD)
    except OSError:
        return None
    count, device, flags, active = (ctypes.c_int() for _ in range(4))
    context = ctypes.c_void_p()
    driver.cuDeviceGetCount(ctypes.pointer(count))  # stays 0 if CUDA was never started
    for number in range(count.value):
        driver.cuDeviceGet(ctypes.pointer(device), number)
        if driver.cuDevicePrimaryCtxGetState(device, ctypes.pointer(flags), ctypes.pointer(active)):
            continue
        if not active.value:
            continue
        if not (status := driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), device)):
            if not (status := driver.cuCtxPushCurrent_v2(context)):
                status = driver.cuStreamQuery(None)
                driver.cuCtxPopCurrent_v2(ctypes.pointer(context))
            driver.cuDevicePrimaryCtxRelease_v2(device)
        if status in _STICKY:
            return f"{_STICKY[status]} on GPU {number} (CUDA error {status})"
    return None


@cache
def _runtime() -> Any:
    try:
        from cupy.cuda import runtime
    except ImportError as error:
        raise CudaError(
            "GPU tensors need CuPy, both in the server's environment and in the model's: pip "
            f"install cupy-cuda12x, or cupy-cuda13x for CUDA 13 (Python {sys.version_info[0]}."
            f"{sys.version_info[1]} says: {error})"
        ) from None
    return runtime


@cache
def _staging() -> tuple[int, memoryview]:
    """Returns a buffer that is pinned once. Pinning each tensor would be slower than copying."""
    runtime = _runtime()
    pointer = runtime.hostAlloc(_STAGING_BYTES, 1)  # cudaHostAllocPortable: for every device
    return pointer, memoryview((ctypes.c_char * _STAGING_BYTES).from_address(pointer)).cast("B")
