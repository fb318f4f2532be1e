"""The shared-memory extensions: regions that clients register, read and written by name.

A client can shrink its region at any time, and touching a mapping past the end is a SIGBUS. So the
proxy never maps one. It uses `preadv` and `pwrite`, which report a short file as an ordinary
result, and leaves large tensors to a process that it can afford to lose.
"""

from __future__ import annotations

import asyncio
import os
import stat
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import posix_ipc

from stubd.base.errors import ServingError
from stubd.base.settings import Settings
from stubd.memory.segments import PREFIX
from stubd.memory.tensor_memory import TensorMemory
from stubd.protocols.regions.copier import Copier, Job
from stubd.protocols.regions.cuda import CudaRegion
from stubd.protocols.slicing import COPIED_BYTES_PER_COST, COPY_STEP_BYTES, LIGHT_COST, Steps
from stubd_shm.allocator import Allocator
from stubd_shm.codes import Code
from stubd_shm.cuda import HANDLE_BYTES
from stubd_shm.heap import address_of
from stubd_shm.messages import INLINE_BYTES

_MOST_REGIONS = 4096
_COPIER_BYTES = 1 << 20  # below this, waking another process costs more than it saves


class SystemRegion:
    kind: ClassVar[str] = "system"

    def __init__(
        self,
        copier: Copier,
        heap: Allocator,
        descriptor: int,
        name: str,
        key: str,
        offset: int,
        byte_size: int,
    ) -> None:
        self._copier, self._heap = copier, heap
        self.descriptor: int | None = descriptor
        self.name, self.key, self.offset, self.byte_size = name, key, offset, byte_size

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

    def status(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "key": self.key,
            "offset": self.offset,
            "byte_size": self.byte_size,
        }

    def buffer_for(self, size: int) -> memoryview:
        small = size <= INLINE_BYTES
        return memoryview(bytearray(size)) if small else self._heap.allocate(size).data

    def read_into(self, offset: int, rest: memoryview) -> None:
        position = self.offset + offset
        descriptor = self._open(position + len(rest))
        if not self._left_to_copier(descriptor, position, rest, into_region=False):
            while rest:
                if not (count := os.preadv(descriptor, [rest], position)):
                    raise self._shrunk()
                rest, position = rest[count:], position + count

    def write(self, offset: int, data: bytes | memoryview) -> None:
        rest, start = memoryview(data), self.offset + offset
        descriptor = self._open(start + len(data))
        if self._left_to_copier(descriptor, start, rest, into_region=True):
            return
        try:
            while rest:
                rest = rest[os.pwrite(descriptor, rest, start + len(data) - len(rest)) :]
        except OSError as error:
            message = f"cannot write to shared memory region '{self.name}': {error.strerror}"
            raise ServingError(message, Code.INTERNAL) from None

    def _left_to_copier(
        self, descriptor: int, position: int, memory: memoryview, *, into_region: bool
    ) -> bool:
        if len(memory) < _COPIER_BYTES or (address := address_of(memory)) is None:
            return False
        if not self._copier.copy(Job(address, len(memory), position, into_region), descriptor):
            raise ServingError(
                f"cannot reach all of shared memory region '{self.name}': it has shrunk "
                "since it was registered, or /dev/shm is full"
            )
        return True

    def _open(self, end: int) -> int:
        if self.descriptor is None:
            raise ServingError(f"shared memory region '{self.name}' was unregistered while in use")
        if os.fstat(self.descriptor).st_size < end:
            raise self._shrunk()
        return self.descriptor

    def _shrunk(self) -> ServingError:
        return ServingError(
            f"shared memory region '{self.name}' has shrunk since it was registered"
        )


class Place(NamedTuple):
    """Where in a region a tensor is, or is to go."""

    region: SystemRegion | CudaRegion
    offset: int
    size: int

    def write(self, name: str, data: bytes | memoryview) -> Steps[None]:
        if len(data) > self.size:
            raise ServingError(
                f"shared memory size specified with the request for output '{name}' ({self.size} "
                f"bytes) should be at least {len(data)} bytes to hold the results",
                Code.INTERNAL,
            )
        whole = memoryview(data) if type(data) is bytes else data
        yield from copy_in_steps(self.region.write, self.offset, whole)


def copy_in_steps(copy: Callable[[int, Any], None], offset: int, memory: Any) -> Steps[None]:
    """Copies in pieces with a region's `read_into` or `write`, which checks it for each piece."""
    for start in range(0, len(memory) or 1, COPY_STEP_BYTES):
        piece = memory[start : start + COPY_STEP_BYTES]
        if (cost := len(piece) // COPIED_BYTES_PER_COST) > LIGHT_COST:
            yield cost
        copy(offset + start, piece)


class Regions:
    def __init__(self, settings: Settings, memory: TensorMemory, *held: int) -> None:
        """The process that copies large tensors keeps the `held` descriptors open."""
        self._settings = settings
        self._memory = memory
        self._regions: dict[str, SystemRegion | CudaRegion] = {}  # the two kinds share their names
        self._copier = Copier(memory.heap.descriptor, *held)
        self._system_region = partial(SystemRegion, self._copier, memory.allocator)
        # With front ends: has them all forget a name and kind. No name is reused meanwhile.
        self.tell_others: Callable[[str, str], Awaitable[None]] | None = None
        self._changing = asyncio.Lock()

    async def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        async with self._changing:
            self._require_room_for(name)
            descriptor = _open_range(name, key, offset, byte_size)
            self._regions[name] = self._system_region(descriptor, name, key, offset, byte_size)
        if byte_size >= _COPIER_BYTES and self.tell_others is None:
            self._copier.start()

    async def register_cuda(self, name: str, handle: bytes, device: int, byte_size: int) -> None:
        self._require_permission()
        if len(handle) != HANDLE_BYTES:
            raise ServingError(
                f"'raw_handle' must be a valid base64 encoded cudaIpcMemHandle_t, of "
                f"{HANDLE_BYTES} bytes; this one has {len(handle)}"
            )
        try:
            await self._memory.gpu.start(device)
        except ServingError as error:
            message = f"failed to register CUDA shared memory region '{name}': {error.message}"
            raise ServingError(message) from None
        async with self._changing:
            self._require_room_for(name)
            others = [each for each in self._regions.values() if isinstance(each, CudaRegion)]
            self._regions[name] = CudaRegion(name, handle, device, byte_size, others)

    async def unregister(self, name: str, kind: str) -> None:
        """Closes the named region, or with no name every region of that kind, in every process."""
        async with self._changing:
            self.forget(name, kind)
            if self.tell_others is not None:
                await self.tell_others(name, kind)

    def forget(self, name: str, kind: str) -> None:
        for each in [name] if name else list(self._regions):
            if each in self._regions and self._regions[each].kind == kind:
                self._regions.pop(each).close()
        if any(isinstance(each, SystemRegion) for each in self._regions.values()):
            self._copier.unmap()
        else:
            self._copier.stop()

    def status(self, name: str, kind: str) -> list[dict[str, Any]]:
        regions = [each for each in self._regions.values() if each.kind == kind]
        found = [each.status() for each in regions if name in ("", each.name)]
        if name and not found:
            raise _not_found(kind, name)
        return found

    def place(self, tensor: str, parameters: dict[str, Any]) -> Place | None:
        """The place that a tensor's parameters name, if they do."""
        name = parameters.get("shared_memory_region")
        if name is None:
            return None
        self._require_permission()
        offset = parameters.get("shared_memory_offset", 0)
        size = parameters.get("shared_memory_byte_size")
        if type(name) is not str or type(offset) is not int or type(size) is not int:
            raise ServingError(
                f"tensor '{tensor}' needs shared_memory_region as a string, and "
                "shared_memory_byte_size and any shared_memory_offset as integers"
            )
        return self.place_in(name, offset, size)

    def find(self, name: str) -> SystemRegion | CudaRegion:
        if (region := self._regions.get(name)) is None:
            raise _not_found(SystemRegion.kind, name)
        return region

    def place_in(self, name: str, offset: int, size: int) -> Place:
        region = self.find(name)
        if not 0 <= offset <= region.byte_size:
            raise ServingError(f"Invalid offset for shared memory region: '{name}': {offset}")
        if not 0 <= size <= region.byte_size - offset:
            raise ServingError(
                f"Invalid offset + byte size for shared memory region: '{name}': {size} bytes at "
                f"offset {offset}, in a region of {region.byte_size}"
            )
        return Place(region, offset, size)

    def _require_room_for(self, name: str) -> None:
        self._require_permission()
        if name in self._regions:
            raise ServingError(
                f"shared memory region '{name}' already in manager", Code.ALREADY_EXISTS
            )
        if len(self._regions) >= _MOST_REGIONS:
            raise ServingError(f"{_MOST_REGIONS} regions are registered already", Code.OVERLOADED)

    def _require_permission(self) -> None:
        if not self._settings.allow_client_shm:
            raise ServingError(
                "Client shared memory is disabled. Start the server with --allow-client-shm=true "
                "to enable it.",
                Code.FORBIDDEN,
            )


def _open_range(name: str, key: str, offset: int, byte_size: int) -> int:
    """Opens a client's shared memory, and checks that the region lies within it."""
    if PREFIX in key:
        raise ServingError(f"shared memory key '{key}' names one of the server's own segments")
    try:
        descriptor: int = posix_ipc.SharedMemory(key).fd
    except (posix_ipc.Error, OSError, ValueError, TypeError) as error:
        raise ServingError(
            f"Unable to open shared memory region: '{key}': {error}", Code.INTERNAL
        ) from None
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or not 0 <= offset <= offset + byte_size <= status.st_size:
        os.close(descriptor)
        raise ServingError(
            f"failed to register shared memory region '{name}': invalid args: {byte_size} "
            f"bytes at offset {offset} do not lie within the {status.st_size} bytes of '{key}'"
        )
    return descriptor


def _not_found(kind: str, name: str) -> ServingError:
    return ServingError(f"Unable to find {kind} shared memory region: '{name}'", Code.NOT_FOUND)
