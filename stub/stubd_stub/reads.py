"""Tells the proxy which files this process has read, so that it can see when stubs differ.

It wraps `open`, which the import system calls too, and `os.open`. Of the files that native code or
a bare `io.FileIO` opens, only those that are still mapped after `initialize` can be seen. The other
end is stubd/stubs/reads.py.

An audit hook would need no wrappers, but it cannot be removed, and it slows every audited call:
`id`, and with it `copy.deepcopy`.

This module must not import NumPy, whose files count too.
"""

from __future__ import annotations

import functools
import io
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

_reported: dict[str, int] = {}  # by path: the file's state when it was read, or WRITTEN
# Bytes, since a stub that went through its template's objects would copy every page that has one.
_unsent = bytearray()
_tell: Callable[[str, bytes], None] | None = None


class _Watched:
    """Stands in for a built-in function. Like one, it does not become a method in a class."""

    def __init__(self, real: Callable[..., Any], note: Callable[..., None]) -> None:
        functools.update_wrapper(self, real)
        self._real, self._note = real, note

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        # The model's own call must go on, and fail in its own way if the file is not there.
        with suppress(Exception):
            self._note(*arguments, **keywords)
        return self._real(*arguments, **keywords)

    def __reduce__(self) -> str:
        return self._real.__name__


def watch_reads() -> None:
    holders = [sys.modules[name] for name in ("builtins", "io", "_io", "os", "posix")]
    # Python 3.10's pathlib, which a .pth file may have imported, keeps the functions in a class.
    holders.append(getattr(sys.modules.get("pathlib"), "_NormalAccessor", os))
    notes: dict[Any, Callable[..., None]] = {io.open: _on_open, os.open: _on_os_open}
    notes |= {os.rename: _on_rename, os.replace: _on_rename}
    for real, note in notes.items():
        name, watched = real.__name__, _Watched(real, note)
        for holder in holders:
            if getattr(holder, name, None) is real:
                setattr(holder, name, watched)
        if real in os.supports_dir_fd:  # or `shutil.rmtree` would take its unsafe way
            os.supports_dir_fd.add(watched)


def report_reads(tell: Callable[[str, bytes], None]) -> None:
    """Reports the files so far, and each further one before its content can reach a response."""
    global _tell
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            fields = line.rstrip(b"\n").split(maxsplit=5)
            if fields[-1].startswith(b"/") and fields[1] != b"rw-s":
                with suppress(OSError, ValueError):  # such as a file that has been deleted
                    _note(fields[-1], is_write=False)
    _tell = tell
    records = bytes(_unsent)
    del _unsent[: len(records)]
    tell("files_read", records)


def _on_open(file: Any, mode: str = "r", *_rest: Any, **_named: Any) -> None:
    # "r+b" is the default of np.memmap, but text is opened with "r+" only to be changed.
    is_update = "+" in mode and "b" not in mode
    if is_update:
        _note(file, is_write=False)
    _note(file, is_write=is_update or "r" not in mode)


def _on_os_open(path: Any, flags: int, *_rest: Any, dir_fd: int | None = None, **_: Any) -> None:
    if dir_fd is None:
        _note(path, is_write=bool(flags & _WRITING))


def _on_rename(src: Any, dst: Any, **_named: Any) -> None:
    _note(dst, is_write=True)


def _note(file: Any, *, is_write: bool) -> None:
    if isinstance(file, int):
        return
    path = os.path.abspath(os.fsdecode(file))
    if "/__pycache__/" in path or (sys.pycache_prefix and path.startswith(sys.pycache_prefix)):
        if is_write:
            return
        path = source_from_cache(path)
    before = _reported.get(path)
    if before == messages.WRITTEN or not _counts(path):
        return
    if not is_write:
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            # Not ctime, which changes when uv links the same file into another environment.
            mark = hash((status.st_ino, status.st_size, status.st_mtime_ns))
            if before is None:
                _report(path, mark, status.st_ctime_ns)
            elif before != mark and _tell is not None:
                _report(path, messages.WRITTEN, 0)  # the model follows this file's changes itself
    elif _tell is not None or before is not None:  # a file fetched at the start is data
        _report(path, messages.WRITTEN, 0)


def _counts(path: str) -> bool:
    is_standard = path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path
    return not (is_standard or path.startswith(_NOT_DATA) or path.startswith(_OURS))


def _report(path: str, mark: int, changed_ns: int) -> None:
    if len(_reported) >= _MOST_REMEMBERED:
        _reported.clear()
    _reported[path] = mark
    record = b"%s\0%d\0%d\0" % (os.fsencode(path), mark, changed_ns)
    if _tell is None:
        _unsent.extend(record)
    else:
        _tell("files_read", record)
