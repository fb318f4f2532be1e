"""Imports a model's own modules as they were when the model was loaded.

The proxy keeps their bytes (stubd/stubs/pinned_code.py). Each import shows the proxy what is
on disk, and gets the pinned bytes back if they differ. So a stub that replaces a dead one runs the
same code as its siblings, even if the files were edited or deleted since.

This covers the model's folder, and any folder that the model adds to `sys.path`. Installed
packages are left to Python.
"""

from __future__ import annotations

import importlib.util
import linecache
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import machinery
from types import CodeType, ModuleType
from typing import Any

from stubd_shm import linux
from stubd_shm.messages import MOST_PINNED_BYTES
from stubd_stub.context import context

SUFFIXES = *machinery.EXTENSION_SUFFIXES, *machinery.SOURCE_SUFFIXES, *machinery.BYTECODE_SUFFIXES

_pinned: set[str] = set()  # absolute paths of modules
_imported: set[str] = set()  # those that this stub has run
_folders: set[str] = set()  # that hold those, at any depth


def pin_modules(model_folder: str, paths: Iterable[str]) -> None:
    """`paths` are the modules that the proxy has, or will have."""
    _pinned.update(paths)
    for path in _pinned:
        while (path := os.path.dirname(path)) not in _folders:
            _folders.add(path)
    installed = tuple(os.path.join(entry, "") for entry in sys.path if os.path.isabs(entry))

    def finder_for(path: str) -> _Finder:
        is_models = os.path.join(path, "").startswith(model_folder + os.sep)
        is_installed = os.path.join(path, "").startswith(installed) and not is_models
        if is_installed or "site-packages" in path or "dist-packages" in path:
            raise ImportError("left to the usual hooks")
        if not os.path.isdir(path) and os.path.normpath(path) not in _folders:
            raise ImportError("not a folder")
        return _Finder(
            path,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_SourceLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    sys.path_hooks.insert(0, finder_for)


def is_there(path: str) -> bool:
    return os.path.normpath(path) in _pinned or os.path.isfile(path)


def spec_for(name: str, path: str) -> machinery.ModuleSpec | None:
    """How to import the module at `path`; None if it is neither pinned nor on disk."""
    changed_ns, on_disk, pinned = _changed_ns(path), _read(path), None
    if (key := os.path.normpath(path)) not in _imported:  # a second import wants the file as it is
        pinned = context.connection("Importing").ask("pin_module", key, on_disk)
    if pinned is None and not os.path.isfile(path):
        return None
    loader: Any
    if path.endswith(tuple(machinery.EXTENSION_SUFFIXES)):
        loader = _ExtensionLoader(name, path)
    elif path.endswith(tuple(machinery.BYTECODE_SUFFIXES)):
        loader = _BytecodeLoader(name, path)
    else:
        loader = _SourceLoader(name, path)
    loader.pinned, loader.checked = pinned, (changed_ns, on_disk)
    is_package = os.path.basename(path).startswith("__init__.")
    return importlib.util.spec_from_file_location(
        name,
        path,
        loader=loader,
        submodule_search_locations=[os.path.dirname(path)] if is_package else None,
    )


def _changed_ns(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None


def _is_pinned_elsewhere(name: str) -> bool:
    stems = (os.path.normpath(os.path.join(entry, name)) for entry in map(str, sys.path))
    return any(stem + end in _pinned for stem in stems for end in (*SUFFIXES, "/__init__.py"))


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read() if os.fstat(file.fileno()).st_size <= MOST_PINNED_BYTES else None
    except OSError:
        return None


class _Finder(machinery.FileFinder):
    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        if target is not None:  # importlib.reload, which asks for the file as it is now
            return super().find_spec(fullname, target)
        base = os.path.join(self.path, fullname.rpartition(".")[2])
        for stem in os.path.join(base, "__init__"), base:
            for path in (stem + suffix for suffix in SUFFIXES):
                if os.path.normpath(path) in _pinned and (spec := spec_for(fullname, path)):
                    return spec
        spec = super().find_spec(fullname)
        if spec is not None and spec.origin is not None:
            # A file that was added later must not hide the module that was loaded.
            is_late = "." not in fullname and _is_pinned_elsewhere(fullname)
            return None if is_late else spec_for(fullname, spec.origin)
        if spec is None and os.path.normpath(base) in _folders:  # a deleted namespace package
            spec = machinery.ModuleSpec(fullname, None)
            spec.submodule_search_locations = [base]
        return spec


class _SourceLoader(machinery.SourceFileLoader):
    pinned: bytes | None = None  # the source to run, if the file has another
    checked: tuple[int | None, bytes | None] = None, None  # the file, as the proxy was shown it

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _imported.add(os.path.normpath(self.path))

    def get_code(self, fullname: str) -> CodeType | None:
        changed_ns, source = self.checked
        if self.pinned is None and source is None:
            return super().get_code(fullname)
        if self.pinned is None:
            with suppress(OSError, SyntaxError):  # it may have been edited since it was checked
                code = super().get_code(fullname)  # which can use cached bytecode
                if _changed_ns(self.path) == changed_ns:
                    return code
        self.pinned = (source or b"") if self.pinned is None else self.pinned
        # Tracebacks and inspect.getsource must show the lines that run. With no time, they stay.
        lines = importlib.util.decode_source(self.pinned).splitlines(keepends=True)
        linecache.cache[self.path] = len(self.pinned), None, lines, self.path
        return self.source_to_code(self.pinned, self.path)

    def get_data(self, path: str) -> bytes:
        # Python matches bytecode to its source by size and whole seconds, which hides a quick edit.
        if path.endswith(".pyc") and os.stat(path).st_mtime_ns <= os.stat(self.path).st_ctime_ns:
            raise FileNotFoundError(path)
        return super().get_data(path)


class _BytecodeLoader(machinery.SourcelessFileLoader):
    pinned: bytes | None = None

    def get_data(self, path: str) -> bytes:
        return self.pinned if self.pinned and path == self.path else super().get_data(path)


class _ExtensionLoader(machinery.ExtensionFileLoader):
    pinned: bytes | None = None

    def create_module(self, spec: machinery.ModuleSpec) -> ModuleType:
        if self.pinned is not None:
            # The descriptor stays open, because the dynamic linker tells libraries apart by path.
            descriptor = linux.memfd_create(spec.name)
            with open(descriptor, "wb", closefd=False) as file:
                file.write(self.pinned)
            spec = machinery.ModuleSpec(spec.name, self, origin=f"/proc/self/fd/{descriptor}")
        return super().create_module(spec)
