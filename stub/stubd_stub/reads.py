"""Tells the proxy which files this process has read, so that it can see when stubs differ.

An audit hook sees every file that Python opens, modules included. Of those that native code opens,
only the ones that are still mapped after `initialize` can be seen. The other end is
stubd/stubs/reads.py.

The hook adds 0.1 µs to every audited call, such as `id`. Wrapping `open` would spare those, but a
model could see the wrapper, and it would miss `io.FileIO` and the import system.

This module must not import NumPy, whose files count too.
"""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import source_from_cache
from typing import Any

from stubd_shm import messages

_MOST_REMEMBERED = 50_000  # a model may open a new file for each request
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC  # not O_RDWR, which is np.memmap's default
_NOT_DATA = "/proc/", "/sys/", "/dev/", "/run/", "/var/run/"  # the last two have rotating tokens
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_OURS = os.path.dirname(__file__) + "/", os.path.dirname(messages.__file__) + "/"

_was_written: dict[str, bool] = {}  # by the path of each file that has been reported
# Bytes, since a stub that went through its template's objects would copy every page that has one.
_unsent = bytearray()
_tell: Callable[[str, bytes], None] | None = None


def watch_reads() -> None:
    sys.addaudithook(_on_event)


def report_reads(tell: Callable[[str, bytes], None]) -> None:
    """Reports the files so far, and each further one before its content can reach a response."""
    global _tell
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            fields = line.rstrip(b"\n").split(maxsplit=5)
            if fields[-1].startswith(b"/") and fields[1] != b"rw-s":
                _note(fields[-1], is_write=False)
    _tell = tell
    records = bytes(_unsent)
    del _unsent[: len(records)]
    tell("files_read", records)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        _note(arguments[0], is_write=bool(arguments[2] & _WRITING))
    elif event == "os.rename":
        _note(arguments[1], is_write=True)


def _note(file: Any, *, is_write: bool) -> None:
    if isinstance(file, int):
        return
    # The model's own call must go on, and fail in its own way if the file is not there.
    with suppress(Exception):
        path = os.path.abspath(os.fsdecode(file))
        if "/__pycache__/" in path or (sys.pycache_prefix and path.startswith(sys.pycache_prefix)):
            if is_write:
                return
            path = source_from_cache(path)
        if _was_written.get(path) in (True, is_write) or not _counts(path):
            return
        if not is_write:
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                # Not ctime, which changes when uv links the same file into another environment.
                mark = hash((status.st_ino, status.st_size, status.st_mtime_ns))
                _report(path, mark, status.st_ctime_ns)
        elif _tell is not None or path in _was_written:  # a file fetched at the start is data
            _report(path, messages.WRITTEN, 0)


def _counts(path: str) -> bool:
    is_standard = path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path
    return not (is_standard or path.startswith(_NOT_DATA) or path.startswith(_OURS))


def _report(path: str, mark: int, changed_ns: int) -> None:
    if len(_was_written) >= _MOST_REMEMBERED:
        _was_written.clear()
    _was_written[path] = mark == messages.WRITTEN
    record = b"%s\0%d\0%d\0" % (os.fsencode(path), mark, changed_ns)
    if _tell is None:
        _unsent.extend(record)
    else:
        _tell("files_read", record)
