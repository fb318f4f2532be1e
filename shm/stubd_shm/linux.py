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
_MAP_FIXED = 0x10
_TFD_TIMER_ABSTIME = 0x01
_ITIMERSPEC = struct.Struct("4q")  # interval, then expiry; each as seconds and nanoseconds

libc = ctypes.CDLL(None, use_errno=True)
libc.fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64
libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
libc.mmap.restype = ctypes.c_ssize_t


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def memfd_create(name: str) -> int:
    return _checked(libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked(libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def timerfd_create() -> int:
    return _checked(libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC))


def timerfd_set(descriptor: int, due_ns: int) -> None:
    expiry = _ITIMERSPEC.pack(0, 0, *divmod(due_ns, 1_000_000_000))
    _checked(libc.timerfd_settime(descriptor, _TFD_TIMER_ABSTIME, expiry, None))


def punch_hole(descriptor: int, offset: int, size: int) -> None:
    _checked(libc.fallocate(descriptor, _PUNCH_HOLE, offset, size))


def remap_private(pointer: int, size: int, descriptor: int, offset: int) -> None:
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    _checked(libc.mmap(pointer, size, protection, flags, descriptor, offset))
