"""The data of a tensor that lies on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from stubd.base.errors import ServingError
from stubd_shm import cuda
from stubd_shm.codes import Code
from stubd_shm.copying import copy_into


@contextmanager
def cuda_errors() -> Iterator[None]:
    try:
        yield
    except cuda.CudaError as error:
        raise ServingError(str(error), Code.INTERNAL) from None


class Allocation(Protocol):
    """GPU memory that tensors lie in: an arena of a pool, or a client's region."""

    device: int

    @property
    def pointer(self) -> int: ...


class DeviceData:
    """A GPU tensor's data. Like a host tensor's memoryview, it keeps its block alive."""

    __slots__ = ("_release", "_size", "_whole", "allocation", "offset")

    def __init__(
        self,
        allocation: Allocation,
        offset: int,
        size: int,
        release: Callable[[], object] | None = None,
        whole: DeviceData | None = None,
    ) -> None:
        self.allocation = allocation
        self.offset = offset
        self._size = size
        self._release = release
        self._whole = whole

    def __del__(self) -> None:
        if self._release is not None:
            self._release()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> DeviceData:
        whole = self if self._whole is None else self._whole
        start, stop, _ = span.indices(self._size)
        return DeviceData(self.allocation, self.offset + start, stop - start, whole=whole)

    def __bytes__(self) -> bytes:
        copy = memoryview(bytearray(self._size))
        self.read_into(copy)
        return bytes(copy)

    @property
    def device(self) -> int:
        return self.allocation.device

    @property
    def pointer(self) -> int:
        return self.allocation.pointer + self.offset

    def read_into(self, target: memoryview) -> None:
        with cuda_errors():
            cuda.download(self.device, target, self.pointer)

    def fill_from(self, source: bytes | memoryview | DeviceData) -> None:
        with cuda_errors():
            if isinstance(source, DeviceData):
                cuda.copy(self.device, (self.pointer, source.pointer, len(source)))
            else:
                cuda.upload(self.device, self.pointer, memoryview(source))


def copy_to_host(target: memoryview, source: bytes | memoryview | DeviceData) -> None:
    if isinstance(source, DeviceData):
        source.read_into(target)
    else:
        copy_into(target, source)


def first_bytes(data: bytes | memoryview | DeviceData, count: int) -> bytes:
    """Returns the start of a tensor's data, or nothing if its GPU has failed."""
    try:
        return bytes(data[:count])
    except ServingError:
        return b""
