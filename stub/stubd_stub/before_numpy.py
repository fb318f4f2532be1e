"""Keeps what a model does to its process before it imports NumPy.

NumPy and its BLAS library read variables such as OMP_NUM_THREADS once, as they are imported. A stub
has imported them before the model's first line runs. So the stub notes what the model has changed
by the time that it asks for NumPy, and the proxy starts the model again from a template that makes
those changes first. The same goes for the modules that --preload names.

This module must not import NumPy.
"""

from __future__ import annotations

import builtins
import ctypes
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from itertools import takewhile
from typing import Any

from stubd_shm.linux import libc
from stubd_shm.messages import BEFORE_NUMPY, PRELOAD

_IMPORT_NUMPY = {"numpy", "triton_python_backend_utils"}
PRELOADED = [name for name in os.environ.pop(PRELOAD, "").split(",") if name]

_were_applied = False


@contextmanager
def changes_applied() -> Iterator[None]:
    """In a template: makes the changes that the proxy passed on, and undoes them afterwards."""
    global _were_applied
    _were_applied = BEFORE_NUMPY in os.environ
    changes = json.loads(os.environ.pop(BEFORE_NUMPY, "{}"))
    original = _state()
    variables = original["variables"] | changes.pop("variables", {})
    _enter(original | changes | {"variables": variables})
    yield
    if _were_applied:
        _enter(original)  # the model will make them again, and may append to what it finds


@contextmanager
def changes_noted(changes: dict[str, Any]) -> Iterator[None]:
    """In a stub: fills `changes` with what the model has changed when it first imports NumPy."""
    original, real_import = _state(), builtins.__import__
    preloaded = {name.partition(".")[0] for name in PRELOADED} & sys.modules.keys()
    awaited = set() if _were_applied else {"numpy", *preloaded}

    def note(packages: set[str]) -> None:
        is_news = not awaited.isdisjoint(packages)
        awaited.difference_update(packages)
        if not awaited and builtins.__import__ is watching_import:
            builtins.__import__ = real_import
        if is_news:
            changes.clear()
            changes.update((key, now) for key, now in _state().items() if now != original[key])
            if "variables" in changes:  # only the difference: one variable can hold only 128 KiB
                was, now = original["variables"], changes["variables"]
                changes["variables"] = {
                    name: now.get(name) for name, _ in was.items() ^ now.items()
                }
            # The model may put its own copies on the path.
            if not any(map(_is_shadowed, ["numpy", "msgpack", *preloaded])):
                changes.pop("path", None)

    def watching_import(name: str, *arguments: Any, **keywords: Any) -> Any:
        if (package := name.partition(".")[0]) in _IMPORT_NUMPY or package in awaited:
            note({"numpy", package})
        return real_import(name, *arguments, **keywords)

    if awaited:
        builtins.__import__ = watching_import
    try:
        yield
    finally:
        note(set(awaited))  # which `initialize` may import


def _is_shadowed(package: str) -> bool:
    spec = PathFinder.find_spec(package)
    return spec is not None and spec.origin not in (None, sys.modules[package].__file__)


def _state() -> dict[str, Any]:
    return {
        "variables": _variables(),
        "path": [str(entry) for entry in sys.path],
        "cores": sorted(os.sched_getaffinity(0)),
    }


def _variables() -> dict[str, str]:
    """As C code sees them. `os.environ` misses what `os.putenv` sets."""
    environ: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ")
    entries: Iterator[bytes] = takewhile(bool, environ)
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries)


def _enter(state: dict[str, Any]) -> None:
    variables = {name: value for name, value in state["variables"].items() if value is not None}
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
    sys.path[:] = state["path"]
    if set(state["cores"]) != os.sched_getaffinity(0):
        os.sched_setaffinity(0, state["cores"])
