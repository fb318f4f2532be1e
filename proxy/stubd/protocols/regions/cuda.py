"""The CUDA shared-memory extension: a client's allocation, opened by its handle."""

from __future__ import annotations

from typing import Any, ClassVar

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.memory.device_data import DeviceData
from stubd_shm import cuda


class CudaRegion:
    kind: ClassVar[str] = "cuda"

    def __init__(
        self, name: str, handle: bytes, device: int, byte_size: int, others: list[CudaRegion]
    ) -> None:
        """Opens the handle, unless one of the `others` has already opened it."""
        self.name, self.handle, self.device, self.byte_size = name, handle, device, byte_size
        self._pointer: int | None = None
        same = [each for each in others if each.handle == handle]
        self._aliases: list[CudaRegion] = same[0]._aliases if same else []
        try:
            if self._aliases and self._aliases[0].device != device:
                raise cuda.CudaError(f"its handle is registered for GPU {self._aliases[0].device}")
            self._pointer = (
                self._aliases[0].pointer if self._aliases else cuda.open_handle(device, handle)
            )
            self._aliases.append(self)
            # Beyond its end may lie the pool, with other clients' tensors.
            if not 0 <= byte_size <= (size := cuda.bytes_from(device, self._pointer)):
                raise cuda.CudaError(f"{byte_size} bytes do not lie within its {size}")
        except cuda.CudaError as error:
            self.close()
            raise ServingError(
                f"failed to register shared memory region '{name}': invalid args: {error}"
            ) from None

    @property
    def pointer(self) -> int:
        if self._pointer is None:
            raise ServingError(f"shared memory region '{self.name}' was unregistered while in use")
        return self._pointer

    def status(self) -> dict[str, Any]:
        return {"name": self.name, "device_id": self.device, "byte_size": self.byte_size}

    def read(self, offset: int, size: int) -> Any:
        """Gives a view of the region. `GpuMemory.admit` copies that to where the model wants it."""
        return DeviceData(self, offset, size)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        DeviceData(self, offset, len(data)).fill_from(data)

    def close(self) -> None:
        pointer, self._pointer = self._pointer, None
        if pointer is None:
            return
        self._aliases.remove(self)
        try:
            if not self._aliases:
                cuda.close_handle(self.device, pointer)
        except cuda.CudaError as error:
            log.warning(f"cannot close shared memory region {self.name!r}: {error}")
