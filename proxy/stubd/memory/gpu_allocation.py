"""GPU memory that other processes can open, from CuPy. The first call imports CuPy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from stubd_shm import cuda


def start(device: int) -> None:
    """Imports CuPy and makes a context on the GPU, which takes seconds."""
    _runtime()
    cuda.synchronize(device)


def memory_in_use(device: int) -> tuple[int, int]:
    """Returns the bytes that all processes together use of a GPU, and its total bytes."""
    with _runtime_on(device) as runtime:
        available, total = runtime.memGetInfo()
    return total - available, total


def allocate_shared(device: int, size: int) -> tuple[int, bytes]:
    """Allocates GPU memory. Returns its pointer, and a handle for other processes to open."""
    with _runtime_on(device) as runtime:
        pointer = runtime.malloc(size)
        try:
            return pointer, runtime.ipcGetMemHandle(pointer)
        except runtime.CUDARuntimeError:
            runtime.free(pointer)
            raise


def free_shared(device: int, pointer: int) -> None:
    """Frees shared GPU memory. The result is undefined while another process has it open."""
    with _runtime_on(device) as runtime:
        runtime.free(pointer)


@contextmanager
def _runtime_on(device: int) -> Iterator[Any]:
    """Yields CUDA's runtime, which works in whichever context is the thread's current one."""
    runtime = _runtime()
    try:
        with cuda.OnDevice(device):
            yield runtime
    except (runtime.CUDARuntimeError, OverflowError) as error:
        raise cuda.CudaError(f"CUDA failed on GPU {device}: {error}") from None


@cache
def _runtime() -> Any:
    try:
        from cupy.cuda import runtime
    except ImportError as error:
        raise cuda.CudaError(
            "a GPU's pool needs CuPy in the server's environment: pip install cupy-cuda12x, or "
            f"cupy-cuda13x for CUDA 13 ({error})"
        ) from None
    return runtime
