"""GPU memory of this process's own, for joined batches. It is reused, since allocating is slow."""

from __future__ import annotations

import threading

from stubd_shm import cuda
from stubd_stub.device_memory import DeviceMemory

_LARGEST_STEP_BYTES = 64 << 20

_Buffer = tuple[int, int, int]  # size, device, pointer
_idle: list[_Buffer] = []
_taking = threading.Lock()


class _Lease:
    __slots__ = ("_buffer", "_give_back")

    def __init__(self, buffer: _Buffer) -> None:
        self._buffer, self._give_back = buffer, _idle.append

    def __del__(self) -> None:
        self._give_back(self._buffer)  # no CUDA call: see "dropped blocks" in device_transfer.py


def take_buffer(device: int, size: int) -> DeviceMemory:
    """Returns memory with old bytes in it. All earlier work on the GPU is over by then."""
    with _taking:
        idle = sorted(each for each in _idle if each[1] == device)
        buffer = next((each for each in idle if each[0] >= size), None)
        if buffer is not None:
            _idle.remove(buffer)
        else:
            for too_small in idle:
                _idle.remove(too_small)
                cuda.free(device, too_small[2])
            step = min(1 << max(size - 1, 0).bit_length(), _LARGEST_STEP_BYTES)
            rounded = max(size + -size % step, cuda.ALIGNMENT)
            buffer = rounded, device, cuda.allocate(device, rounded)
    memory = DeviceMemory(device, size, _Lease(buffer), buffer[2])
    cuda.synchronize(device)  # kernels may still be reading the last batch in it
    return memory
