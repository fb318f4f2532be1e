"""The calls of CUDA's driver that the proxy and the stubs make. They need only libcuda.so.1.

They use each GPU's primary context, as CUDA's runtime does, and so PyTorch, CuPy and ONNX Runtime.

Each function has finished its work on the device when it returns. CUDA's own calls promise less: a
copy within a device and a memset only join the default stream, and that stream does not wait for
the non-blocking ones that PyTorch makes. So the fence is always the whole device.
"""

from __future__ import annotations

import ctypes
import os
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

HANDLE_BYTES = 64
ALIGNMENT = 256  # what cudaMalloc gives, and so what a kernel may assume of any tensor
# A handle exposes whole pages of this size, and cudaMalloc packs smaller allocations into one.
GRANULE_BYTES = 2 << 20

_DRIVER = "libcuda.so.1"
_STAGING_BYTES = 8 << 20
_PIECE_BYTES = 1 << 20  # the device fetches one piece while the host stages the next
_LAZY_ENABLE_PEER_ACCESS = 1  # the only flag with which a handle may be opened
_PORTABLE = 1  # memory that is pinned for every device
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


class _Handle(ctypes.Structure):
    """CUipcMemHandle, which is passed by value."""

    _fields_ = (("reserved", c_ubyte * HANDLE_BYTES),)


# As in cuda.h, whose macros add the `_v2`. A pointer on a device is a 64-bit integer.
_ARGUMENTS: dict[str, list[Any]] = {
    "cuCtxGetCurrent": [POINTER(c_void_p)],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxSynchronize": [],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGetPCIBusId": [c_void_p, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuInit": [c_uint],
    "cuIpcCloseMemHandle": [c_uint64],
    "cuIpcOpenMemHandle_v2": [POINTER(c_uint64), _Handle, c_uint],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemGetAddressRange_v2": [POINTER(c_uint64), POINTER(c_size_t), c_uint64],
    "cuMemHostAlloc": [POINTER(c_void_p), c_size_t, c_uint],
    "cuMemcpy": [c_uint64, c_uint64, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemsetD8_v2": [c_uint64, c_ubyte, c_size_t],
}


class OnDevice:
    """Makes a GPU the thread's current one for a `with` block, and then restores the model's."""

    __slots__ = ("_device", "_is_pushed")

    def __init__(self, device: int) -> None:
        self._device = device

    def __enter__(self) -> OnDevice:
        context, current = _primary_context(self._device), c_void_p()
        self.call("cuCtxGetCurrent", current)
        self._is_pushed = current.value != context
        if self._is_pushed:
            self.call("cuCtxPushCurrent_v2", context)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_pushed:
            self.call("cuCtxPopCurrent_v2", c_void_p())

    def call(self, name: str, *arguments: object) -> None:
        driver = _driver()
        if status := driver[name](*arguments):
            text = c_char_p()
            driver["cuGetErrorName"](status, text)
            cause = text.value.decode() if text.value else f"error {status}"
            raise CudaError(f"CUDA failed on GPU {self._device}: {name} gave {cause}")


def synchronize(device: int) -> None:
    """Waits for all work that this process has started on a GPU, on any stream.

    That is illegal while any thread captures a CUDA graph, and ruins the capture.
    """
    with OnDevice(device) as gpu:
        gpu.call("cuCtxSynchronize")


@cache
def bus_id(device: int) -> str:
    """Returns a GPU's PCI address. Unlike its number, that is the same in every process."""
    handle, text = c_int(), ctypes.create_string_buffer(32)
    with OnDevice(device) as gpu:
        gpu.call("cuDeviceGet", handle, device)
        gpu.call("cuDeviceGetPCIBusId", text, len(text), handle)
    return text.value.decode()


def allocate(device: int, size: int) -> int:
    """Allocates GPU memory for this process alone."""
    pointer = c_uint64()
    with OnDevice(device) as gpu:
        gpu.call("cuMemAlloc_v2", pointer, size)
    return pointer.value


def free(device: int, pointer: int) -> None:
    with OnDevice(device) as gpu:
        gpu.call("cuCtxSynchronize")
        gpu.call("cuMemFree_v2", pointer)


def open_handle(device: int, handle: bytes) -> int:
    pointer, by_value = c_uint64(), _Handle.from_buffer_copy(handle)
    with OnDevice(device) as gpu:
        gpu.call("cuIpcOpenMemHandle_v2", pointer, by_value, _LAZY_ENABLE_PEER_ACCESS)
    return pointer.value


def close_handle(device: int, pointer: int) -> None:
    with OnDevice(device) as gpu:
        gpu.call("cuIpcCloseMemHandle", pointer)


def bytes_from(device: int, pointer: int) -> int:
    """Returns the bytes from a pointer to its allocation's end."""
    base, size = c_uint64(), c_size_t()
    with OnDevice(device) as gpu:
        gpu.call("cuMemGetAddressRange_v2", base, size, pointer)
    return base.value + size.value - pointer


def zero(device: int, pointer: int, size: int) -> None:
    with OnDevice(device) as gpu:
        if size:
            gpu.call("cuMemsetD8_v2", pointer, 0, size)
            gpu.call("cuCtxSynchronize")


def copy(device: int, *moves: tuple[int, int, int]) -> None:
    """Copies each (target, source, size) to `device` from any GPU. Work on sources must be over."""
    with OnDevice(device) as gpu:
        for target, source, size in moves:
            if size:
                gpu.call("cuMemcpy", target, source, size)
        gpu.call("cuCtxSynchronize")


def download(device: int, target: memoryview, source: int) -> None:
    """Copies from a GPU to the host. Work on the source must be over."""
    with OnDevice(device) as gpu, _staging_lock:
        pinned, staging = _staging(device)
        for start in range(0, len(target), _STAGING_BYTES):
            piece = target[start : start + _STAGING_BYTES]
            gpu.call("cuMemcpyDtoH_v2", pinned, source + start, len(piece))
            piece[:] = staging[: len(piece)]


def upload(device: int, target: int, *sources: memoryview) -> None:
    """Copies bytes from the host to a GPU, end to end. Small sources share one transfer."""
    with OnDevice(device) as gpu, _staging_lock:
        pinned, staging = _staging(device)
        sent = filled = 0  # offsets in `staging`: what lies between them is yet to be sent

        def send() -> None:
            nonlocal target, sent
            if size := filled - sent:
                gpu.call("cuMemcpyHtoDAsync_v2", target, pinned + sent, size, None)
                target, sent = target + size, filled

        for source in sources:
            for start in range(0, len(source), _PIECE_BYTES):
                piece = source[start : start + _PIECE_BYTES]
                if filled + len(piece) > _STAGING_BYTES:
                    send()
                    gpu.call("cuCtxSynchronize")  # the device is still reading the buffer
                    sent = filled = 0
                staging[filled : filled + len(piece)] = piece
                filled += len(piece)
                if filled - sent >= _PIECE_BYTES:
                    send()
        send()
        gpu.call("cuCtxSynchronize")


def sticky_error() -> str | None:
    """Returns the error that has made a CUDA context of this process unusable, if any.

    It asks the driver, which every framework shares. It loads nothing, makes no context and waits
    for no kernel.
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
def _driver() -> dict[str, Any]:
    try:
        library = ctypes.CDLL(_DRIVER)
    except OSError as error:
        raise CudaError(f"GPU tensors need NVIDIA's driver: {error}") from None
    functions = {name: getattr(library, name) for name in _ARGUMENTS}
    for name, function in functions.items():
        function.argtypes = _ARGUMENTS[name]
    return functions


@cache
def _primary_context(device: int) -> int | None:
    """Returns a GPU's context, which stays until the process ends. Making it takes seconds."""
    gpu, count, handle, context = OnDevice(device), c_int(), c_int(), c_void_p()
    gpu.call("cuInit", 0)
    gpu.call("cuDeviceGetCount", count)
    if not 0 <= device < count.value:  # ctypes would wrap a huge number round
        raise CudaError(f"CUDA failed on GPU {device}: this process sees {count.value} GPU(s)")
    gpu.call("cuDeviceGet", handle, device)
    gpu.call("cuDevicePrimaryCtxRetain", context, handle)
    return context.value


@cache
def _staging(device: int) -> tuple[int, memoryview]:
    """Returns a buffer that is pinned once. Pinning each tensor would be slower than copying."""
    pinned = c_void_p()
    OnDevice(device).call("cuMemHostAlloc", pinned, _STAGING_BYTES, _PORTABLE)
    pointer = pinned.value or 0
    return pointer, memoryview((ctypes.c_char * _STAGING_BYTES).from_address(pointer)).cast("B")
