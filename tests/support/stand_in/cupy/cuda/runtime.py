"""CUDA's runtime over host memory that real processes share, as strict as CUDA or stricter.

An allocation is a file in TEST_SCRATCH, mapped twice: where its pointer says, with no access, so
that touching it from the host is a segfault; and somewhere else, for the "device". A process that
has a handle open holds a shared lock on the file, which the kernel drops when it dies. Work on a
stream happens only when something waits for it. What CUDA leaves undefined is written to
`cuda-violations`, and every allocation, opening and copy to `cuda-calls`.
"""

import ctypes
import fcntl
import mmap
import os
import secrets
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np

memcpyHostToDevice, memcpyDeviceToHost, memcpyDefault = 1, 2, 4
DEVICES, DEVICE_BYTES = 2, 1 << 30
_NAMES = {
    1: "cudaErrorInvalidValue",
    2: "cudaErrorMemoryAllocation",
    3: "cudaErrorInitializationError",
    101: "cudaErrorInvalidDevice",
    201: "cudaErrorDeviceUninitialized",
    400: "cudaErrorInvalidResourceHandle",
    700: "cudaErrorIllegalAddress",
}
_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.mmap.restype = ctypes.c_size_t


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_NAMES[status])
        self.status = status


class Allocation(NamedTuple):
    device: int
    memory: np.ndarray
    path: Path | None = None
    lock: int | None = None  # if it was opened by its handle


contexts = set()  # devices
sticky = {}  # by device
_allocations = {}  # by pointer
_pinned = {}
_pending = {}  # by device and stream; stream 0 is the default one
_thread = threading.local()
_running = threading.RLock()
_started_in = None


def _scratch():
    return Path(os.environ["TEST_SCRATCH"])


def _note(file, *words):
    with open(_scratch() / file, "a") as notes:
        notes.write(" ".join(map(str, [os.getpid(), *words])) + "\n")


def _violation(what, status=1):
    _note("cuda-violations", what)
    return CUDARuntimeError(status)


def _enter():
    global _started_in
    _started_in = _started_in or os.getpid()
    if _started_in != os.getpid():
        raise CUDARuntimeError(3)
    device = getDevice()
    if device not in contexts:
        contexts.add(device)
        _note("cuda-calls", "context", device)
    if device in sticky:
        raise CUDARuntimeError(sticky[device])
    return device


def _add(allocation):
    size = len(allocation.memory)
    pointer = _libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    _allocations[pointer] = allocation
    return pointer


def allocation_at(pointer):
    for start, allocation in list(_allocations.items()):
        if start <= pointer < start + len(allocation.memory):
            return start, allocation
    raise _violation(f"{pointer:#x} is no device pointer")


def memory_at(pointer, size):
    if not size:
        return np.empty(0, np.uint8)
    start, allocation = allocation_at(pointer)
    if pointer + size > start + len(allocation.memory):
        raise _violation("a range runs past the end of its allocation")
    return allocation.memory[pointer - start :][:size]


def private_memory(size):
    """For arrays. It is never freed."""
    return _add(Allocation(_enter(), np.full(size or 1, 0xAB, np.uint8)))


def launch(work, stream=0):
    with _running:
        _pending.setdefault((_enter(), stream), []).append(work)


def streamSynchronize(stream):
    with _running:
        for work in _pending.pop((_enter(), stream), []):
            work()
    _enter()


def deviceSynchronize():
    device = _enter()
    with _running:
        for stream in sorted(stream for each, stream in _pending if each == device):
            streamSynchronize(stream)


def getDevice():
    return getattr(_thread, "device", 0)


def setDevice(device):
    if not 0 <= device < DEVICES:
        raise CUDARuntimeError(101)
    _thread.device = device


def memGetInfo():
    used = sum(path.stat().st_size for path in _scratch().glob(f"cuda-memory-{_enter()}-*"))
    return DEVICE_BYTES - used, DEVICE_BYTES


def malloc(size):
    device = _enter()
    if size > memGetInfo()[0]:
        raise CUDARuntimeError(2)
    path = _scratch() / f"cuda-memory-{device}-{os.getpid()}-{secrets.token_hex(4)}"
    _note("cuda-calls", "malloc", size)
    return _add(Allocation(device, np.memmap(path, np.uint8, "w+", shape=size), path))


def free(pointer):
    deviceSynchronize()
    allocation = _allocations[pointer]
    if allocation.lock is not None:
        raise _violation("freed what it had only opened")
    with open(allocation.path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _violation("freed an allocation that is open elsewhere") from None
        _allocations.pop(pointer).path.unlink()
    _note("cuda-calls", "free", len(allocation.memory))


def ipcGetMemHandle(pointer):
    _enter()
    return _allocations[pointer].path.name.encode().ljust(64, b"\0")


def ipcOpenMemHandle(handle):
    device = _enter()
    name = handle.rstrip(b"\0").decode("latin-1")
    path = next((each for each in _scratch().glob("cuda-memory-*") if each.name == name), None)
    if path is None or int(name.split("-")[2]) != device:
        raise CUDARuntimeError(400)
    if any(each.path == path for each in list(_allocations.values())):
        raise _violation("opened its own handle, or one that it has open", 201)
    lock = os.open(path, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_SH)
    _note("cuda-calls", "open", name)
    return _add(Allocation(device, np.memmap(path, np.uint8, "r+"), path, lock))


def ipcCloseMemHandle(pointer):
    _enter()
    if pointer not in _allocations or _allocations[pointer].lock is None:
        raise _violation("closed what it does not have open")
    os.close(_allocations.pop(pointer).lock)


def hostAlloc(size, flags):
    _enter()
    memory = np.empty(size, np.uint8)
    _pinned[memory.ctypes.data] = memory
    return memory.ctypes.data


def memset(pointer, value, size):
    memory = memory_at(pointer, size)
    launch(lambda: memory.fill(value))


def memcpy(target, source, size, kind):
    if kind == memcpyDefault:
        _note("cuda-calls", "device_copy", size)
        into, out_of = memory_at(target, size), memory_at(source, size)
        return launch(lambda: np.copyto(into, out_of))
    if (target if kind == memcpyDeviceToHost else source) not in _pinned:
        raise _violation("copied through pageable memory")
    streamSynchronize(0)
    if kind == memcpyDeviceToHost:
        _note("cuda-calls", "download", size)
        _pinned[target][:size] = memory_at(source, size)
    else:
        _note("cuda-calls", "upload", size)
        memory_at(target, size)[:] = _pinned[source][:size]
    return None
