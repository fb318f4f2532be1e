"""What a GPU tensor lies in: a block of the proxy's pool, or memory of the model's own."""

from __future__ import annotations

from collections.abc import Callable


class DeviceBlock:
    """The one owner of a lent range of a pool. Its arena is opened when a pointer is needed."""

    def __init__(
        self,
        place: tuple[int, int, int, str, bytes],
        locate: Callable[[DeviceBlock], int],
        give_back: Callable[[int, int | None], None],
    ) -> None:
        self.address, self.size, self.device, self.bus_id, self.handle = place
        self._locate = locate
        self._pointer: int | None = None
        # Holds the device once this process may have started work on the block. It is a list of
        # its own because that work outlives the block.
        busy: list[int | None] = [None]
        self.busy = busy
        self.release: Callable[[int], object] | None = lambda address: give_back(address, busy[0])

    def __del__(self) -> None:
        if self.release is not None:
            self.release(self.address)

    @property
    def pointer(self) -> int:
        if self._pointer is None:
            self._pointer = self._locate(self)
            self.busy[0] = self.device
        return self._pointer


class DeviceMemory:
    """Contiguous bytes on a GPU, kept alive by `owner`."""

    __slots__ = ("_pointer", "device", "is_quiet", "nbytes", "owner")

    def __init__(self, device: int, nbytes: int, owner: object, pointer: int = 0) -> None:
        """If `owner` is a block, the memory is all of that block and needs no `pointer`."""
        self.device = device
        self.nbytes = nbytes
        self.owner = owner
        self._pointer = pointer
        self.is_quiet = isinstance(owner, DeviceBlock)  # no stream can have work for it yet

    @property
    def pointer(self) -> int:
        return self.owner.pointer if isinstance(self.owner, DeviceBlock) else self._pointer

    def part(self, start: int, size: int) -> DeviceMemory:
        return DeviceMemory(self.device, size, self, self.pointer + start)
