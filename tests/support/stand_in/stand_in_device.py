"""Two GPUs over host memory that real processes share, as strict as CUDA or stricter.

An allocation is a file in TEST_SCRATCH, mapped twice: where its pointer says, with no access, so
that touching it from the host is a segfault; and somewhere else, for the "device". A process that
has a handle open holds a shared lock on the file, which the kernel drops when it dies. Work on a
stream happens only when something waits for it. What CUDA leaves undefined is written to
`cuda-violations`, and every allocation, opening and copy to `cuda-calls`. While a graph is being
captured, waiting for the device or allocating, on any thread, fails and ruins the capture.
"""

import ctypes
import fcntl
import itertools
import mmap
import os
import secrets
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

DEVICES, DEVICE_BYTES = 2, int(os.environ.get("STAND_IN_BYTES", 1 << 30))
NAMES = {
    1: "cudaErrorInvalidValue",
    2: "cudaErrorMemoryAllocation",
    3: "cudaErrorInitializationError",
    101: "cudaErrorInvalidDevice",
    201: "cudaErrorDeviceUninitialized",
    400: "cudaErrorInvalidResourceHandle",
    700: "cudaErrorIllegalAddress",
    900: "cudaErrorStreamCaptureUnsupported",
    901: "cudaErrorStreamCaptureInvalidated",
}
_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.mmap.restype = ctypes.c_size_t


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(NAMES[status])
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
_captures = {}  # whether each is ruined, by its thread
new_stream = itertools.count(1).__next__


def _scratch():
    return Path(os.environ["TEST_SCRATCH"])


def note(file, *words):
    with open(_scratch() / file, "a") as notes:
        notes.write(" ".join(map(str, [os.getpid(), *words])) + "\n")


def violation(what, status=1):
    note("cuda-violations", what)
    return CUDARuntimeError(status)


def context_stack():
    """The devices whose contexts this thread has pushed. The last is the current one."""
    return vars(_thread).setdefault("stack", [])


def has_current_context():
    return bool(context_stack())


def make_context(device):
    global _started_in
    _started_in = _started_in or os.getpid()
    if _started_in != os.getpid():
        raise CUDARuntimeError(3)
    if device not in contexts:
        contexts.add(device)
        note("cuda-calls", "context", device)


def _enter():
    device = getDevice()
    make_context(device)
    setDevice(device)  # the runtime makes its context the current one
    if device in sticky:
        raise CUDARuntimeError(sticky[device])
    return device


@contextmanager
def capturing():
    _enter()
    _captures[threading.get_ident()] = False
    try:
        yield
    finally:
        if _captures.pop(threading.get_ident()):
            raise CUDARuntimeError(901)


def ruin_captures():
    _captures.update(dict.fromkeys(_captures, True))


def _refuse_during_capture():
    if _captures:
        ruin_captures()
        raise CUDARuntimeError(900)


def _add(allocation):
    size = len(allocation.memory)
    pointer = _libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    _allocations[pointer] = allocation
    return pointer


def allocation_at(pointer):
    for start, allocation in list(_allocations.items()):
        if start <= pointer < start + len(allocation.memory):
            return start, allocation
    raise violation(f"{pointer:#x} is no device pointer")


def memory_at(pointer, size):
    if not size:
        return np.empty(0, np.uint8)
    start, allocation = allocation_at(pointer)
    if pointer + size > start + len(allocation.memory):
        raise violation("a range runs past the end of its allocation")
    return allocation.memory[pointer - start :][:size]


def private_memory(size):
    """For arrays. It is never freed."""
    return _add(Allocation(_enter(), np.full(size or 1, 0xAB, np.uint8)))


def pointer_over(memory):
    """Gives bytes that a framework has computed an address on the device."""
    return _add(Allocation(_enter(), memory if len(memory) else np.empty(1, np.uint8)))


def launch(work, stream=0):
    with _running:
        _pending.setdefault((_enter(), stream), []).append(work)


def streamSynchronize(stream):
    _refuse_during_capture()
    with _running:
        for work in _pending.pop((_enter(), stream), []):
            work()
    _enter()


def deviceSynchronize():
    device = _enter()
    _refuse_during_capture()
    with _running:
        for stream in sorted(stream for each, stream in _pending if each == device):
            streamSynchronize(stream)


def getDevice():
    return (context_stack() or [0])[-1]


def setDevice(device):
    if not 0 <= device < DEVICES:
        raise CUDARuntimeError(101)
    context_stack()[-1:] = [device]


def memGetInfo():
    used = sum(path.stat().st_size for path in _scratch().glob(f"cuda-memory-{_enter()}-*"))
    return DEVICE_BYTES - used, DEVICE_BYTES


def malloc(size):
    device = _enter()
    _refuse_during_capture()
    if size > memGetInfo()[0]:
        raise CUDARuntimeError(2)
    path = _scratch() / f"cuda-memory-{device}-{os.getpid()}-{secrets.token_hex(4)}"
    note("cuda-calls", "malloc", size)
    return _add(Allocation(device, np.memmap(path, np.uint8, "w+", shape=size), path))


def free(pointer):
    deviceSynchronize()
    allocation = _allocations[pointer]
    if allocation.lock is not None:
        raise violation("freed what it had only opened")
    with open(allocation.path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise violation("freed an allocation that is open elsewhere") from None
        _allocations.pop(pointer).path.unlink()
    note("cuda-calls", "free", len(allocation.memory))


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
        raise violation("opened its own handle, or one that it has open", 201)
    lock = os.open(path, os.O_WRONLY)  # a file that a stub only reads counts as its model's data
    fcntl.flock(lock, fcntl.LOCK_SH)
    note("cuda-calls", "open", name)
    return _add(Allocation(device, np.memmap(path, np.uint8, "r+"), path, lock))


def ipcCloseMemHandle(pointer):
    _enter()
    if pointer not in _allocations or _allocations[pointer].lock is None:
        raise violation("closed what it does not have open")
    os.close(_allocations.pop(pointer).lock)


def hostAlloc(size):
    _enter()
    _refuse_during_capture()
    memory = np.empty(size, np.uint8)
    _pinned[memory.ctypes.data] = memory
    return memory.ctypes.data


def _pinned_at(pointer, size):
    for start, memory in _pinned.items():
        if start <= pointer <= pointer + size <= start + len(memory):
            return memory[pointer - start :][:size]
    raise violation("copied through pageable memory")


def memset(pointer, value, size):
    memory = memory_at(pointer, size)
    launch(lambda: memory.fill(value))


def copy(target, source, size):
    note("cuda-calls", "device_copy", size)
    into, out_of = memory_at(target, size), memory_at(source, size)
    launch(lambda: np.copyto(into, out_of))


def download(target, source, size):
    streamSynchronize(0)
    note("cuda-calls", "download", size)
    _pinned_at(target, size)[:] = memory_at(source, size)


def upload(target, source, size, stream):
    """The pinned memory is read only when the stream runs."""
    note("cuda-calls", "upload", size)
    into, out_of = memory_at(target, size), _pinned_at(source, size)
    launch(lambda: np.copyto(into, out_of), stream)
