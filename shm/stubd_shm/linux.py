"""System calls that Python lacks, in every build or in some.

conda's Python is built against a C library so old that it has no `os.memfd_create` and no
`os.pidfd_open`, whatever the machine that it runs on has.
"""

import ctypes
import mmap
import os
import struct
import time

_MFD_CLOEXEC = 0x01
_SYS_PIDFD_OPEN = 434  # on every architecture; glibc has a function for it only from 2.36
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MADV_POPULATE_WRITE = 23
_TFD_TIMER_ABSTIME = 0x01
_ITIMERSPEC = struct.Struct("4q")  # interval, then expiry; each as seconds and nanoseconds

libc = ctypes.CDLL(None, use_errno=True)
libc.fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64
libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
libc.mmap.restype = ctypes.c_ssize_t
libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _checked(call: str, result: int) -> int:
    if result == -1:
        raise OSError(number := ctypes.get_errno(), f"{call}: {os.strerror(number)}")
    return result


def memfd_create(name: str) -> int:
    return _checked("memfd_create", libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked("pidfd_open", libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def timerfd_create() -> int:
    flags = os.O_NONBLOCK | os.O_CLOEXEC
    return _checked("timerfd_create", libc.timerfd_create(time.CLOCK_MONOTONIC, flags))


def timerfd_set(descriptor: int, due_ns: int) -> None:
    expiry = _ITIMERSPEC.pack(0, 0, *divmod(due_ns, 1_000_000_000))
    _checked("timerfd_settime", libc.timerfd_settime(descriptor, _TFD_TIMER_ABSTIME, expiry, None))


def punch_hole(descriptor: int, offset: int, size: int) -> None:
    _checked("fallocate", libc.fallocate(descriptor, _PUNCH_HOLE, offset, size))


def map_shared(descriptor: int, size: int, offset: int = 0) -> mmap.mmap:
    """Maps a file without the duplicate descriptor that `mmap.mmap` would open and keep.

    Python maps anonymous memory, and unmaps it in the end. The file takes that memory's place.
    """
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    pointer = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    _map_over(pointer, size, mmap.MAP_SHARED, descriptor, offset)
    return mapping


def remap_private(pointer: int, size: int, descriptor: int, offset: int) -> None:
    """Makes a range copy-on-write. A page that is not yet written still follows the file."""
    _map_over(pointer, size, mmap.MAP_PRIVATE, descriptor, offset)


def copy_pages(pointer: int, size: int) -> None:
    """Gives a copy-on-write range its own copy of every page."""
    if libc.madvise(pointer, size, _MADV_POPULATE_WRITE) == -1:  # before Linux 5.14
        pages = memoryview((ctypes.c_char * size).from_address(pointer)).cast("B")
        for start in range(0, size, mmap.PAGESIZE):
            pages[start] = pages[start]


def drop_pages(pointer: int, size: int) -> None:
    """Frees the private copies of the pages that lie wholly within a range."""
    slack = -pointer % mmap.PAGESIZE
    if (whole := (size - slack) // mmap.PAGESIZE) > 0:
        libc.madvise(pointer + slack, whole * mmap.PAGESIZE, mmap.MADV_DONTNEED)


def _map_over(pointer: int, size: int, sharing: int, descriptor: int, offset: int) -> None:
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    _checked("mmap", libc.mmap(pointer, size, protection, sharing | _MAP_FIXED, descriptor, offset))
