"""Takes a fingerprint of a model's folder, to tell later whether its files have changed."""

from __future__ import annotations

import errno
import os
import re
from pathlib import Path

from stubd.base.faults import as_serving_error

# Cached bytecode, Git's files, and what editors leave while they save (4913 is Vim's write test).
_LITTER = re.compile(r"__pycache__|\.git|.*(\.sw.|\.tmp|\.bak|~|___jb_\w+___)|#.*#|4913")
_LITTER_OR_HIDDEN = re.compile(rf"\..*|{_LITTER.pattern}")
_CONFIGS = re.compile(r"config\.pbtxt|configs(/[^/]*\.pbtxt)?")
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}

Fingerprint = dict[str, tuple[int, int, int]]  # path in the folder -> inode, size, time of change


def fingerprint(folder: Path, *, hidden: bool = False) -> Fingerprint:
    ignored = _LITTER if hidden else _LITTER_OR_HIDDEN
    found: Fingerprint = {}
    seen: set[str] = set()
    for parent, folders, files in os.walk(folder, onerror=_raise_shortage, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or _ENVIRONMENT_MARKS.intersection(folders + files):
            folders.clear()  # a loop of links, or tens of thousands of installed files
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not ignored.fullmatch(name))
        inside = os.path.relpath(parent, folder)
        found[inside] = (0, 0, 0)  # an empty version folder counts
        for name in files:
            if not ignored.fullmatch(name) and not _is_cached_bytecode(name, files):
                try:
                    status = os.stat(os.path.join(parent, name))
                except OSError:
                    continue  # a dangling link, or gone since it was listed
                path = os.path.normpath(os.path.join(inside, name))
                # Not mtime, which `cp -p` and image builds set back, and `chmod` leaves alone.
                found[path] = status.st_ino, status.st_size, status.st_ctime_ns
    return found


def differences(before: Fingerprint, after: Fingerprint) -> set[str]:
    """The paths that were added, changed or removed."""
    return {path for path, _ in before.items() ^ after.items()}


def _raise_shortage(error: OSError) -> None:
    """A folder that cannot be listed for want of descriptors has not become empty."""
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        raise as_serving_error(error)


def _is_cached_bytecode(name: str, siblings: list[str]) -> bool:
    """With no source beside it, a .pyc file is the model's code."""
    return name.endswith(".pyc") and name[:-1] in siblings


def without_configs(files: Fingerprint) -> Fingerprint:
    return {path: mark for path, mark in files.items() if not _CONFIGS.fullmatch(path)}
