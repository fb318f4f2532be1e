"""Finds the thread pools of the OpenMP and BLAS libraries that this process has loaded.

threadpoolctl does the same, but a stub may ask nothing of its environment beyond NumPy.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

OPENMP_VARIABLE = "OMP_NUM_THREADS"  # which all of these read, unless a variable of theirs is set
_LIBRARY = re.compile(rb" (/.*/lib[^/\n]*\.so[^/\n]*)\n")  # in /proc/self/maps


class _Kind(NamedTuple):
    file: str  # how its name starts
    functions: list[tuple[str, str]]  # the names that its getter and its setter may have
    variables: tuple[str, ...] = ()


# Wheels bring their own OpenBLAS, each with its symbols renamed in one of these ways.
_OPENBLAS = [
    (f"{prefix}openblas_get_num_threads{suffix}", f"{prefix}openblas_set_num_threads{suffix}")
    for prefix in ("", "scipy_")
    for suffix in ("", "64_", "_64")
]
_BLIS = [("bli_thread_get_num_threads", "bli_thread_set_num_threads")]
_KINDS = [
    _Kind("lib[gi]?omp", [("omp_get_max_threads", "omp_set_num_threads")]),
    _Kind("lib(scipy_)?openblas", _OPENBLAS, ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS")),
    _Kind("libmkl_rt", [("MKL_Get_Max_Threads", "MKL_Set_Num_Threads")], ("MKL_NUM_THREADS",)),
    _Kind("libblis", _BLIS, ("BLIS_NUM_THREADS",)),
]


class NativePool(NamedTuple):
    path: str
    variables: tuple[str, ...]  # from which it took its size
    size: Callable[[], int]
    resize: Callable[[int], object]
    end_threads: Callable[[], object]  # until they are next needed; only while it is not in use


def loaded_pools() -> Iterator[NativePool]:
    with open("/proc/self/maps", "rb") as mappings:
        paths = set(_LIBRARY.findall(mappings.read()))
    for path in paths:
        yield from _pools_in(path)


@cache
def _pools_in(path: bytes) -> list[NativePool]:
    name = os.fsdecode(os.path.basename(path))
    kinds = (kind for kind in _KINDS if re.match(kind.file, name))
    return [pool for kind in kinds for pool in _pool_in(os.fsdecode(path), kind)]


def _pool_in(path: str, kind: _Kind) -> Iterator[NativePool]:
    try:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:  # its file has been deleted
        return
    for getter, setter in kind.functions:
        if hasattr(library, getter):
            variables = OPENMP_VARIABLE, *kind.variables
            end_threads = getattr(library, "blas_thread_shutdown_", lambda: None)
            yield NativePool(path, variables, library[getter], library[setter], end_threads)
            return
