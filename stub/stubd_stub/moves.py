"""Whether a block may leave with a message, on the host and on a GPU alike.

Note: move or copy
------------------
A large tensor lies in a block, which the proxy lent or this process allocated. On its way out the
block *moves* if nobody here can see it any more, and is copied otherwise. Say `execute` returns its
16 MB input, lent at address A. `describe` notes A and copies nothing. The caller then drops the
requests and responses, and `settle` looks at a weak reference to the block. Dead: the message says
A, and the lease ends with it. Alive, because the model kept a view: the message names a copy, and A
stays as it is until that view dies. A sender that is called with a response cannot know what its
caller keeps, so it always copies.
"""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

Record = list[Any]  # a message's tensor, its data still open to change


class Leased(Protocol):
    address: int
    release: Callable[[int], object] | None

    @property
    def size(self) -> int: ...


B = TypeVar("B", bound=Leased)


class Departure:
    """A block that will move if it dies, and the tensors in it. Meanwhile its death is silent."""

    # Waits for work that outlives the block's last view. It gives the reason if that work failed.
    fence: Callable[[], str | None] | None = None

    def __init__(self, block: Leased, mover: Mover[Any]) -> None:
        self.reference = weakref.ref(block)
        self.mover = mover
        self.size = block.size
        self.release, block.release = block.release, None
        self.spans: list[tuple[int, int, Record]] = []  # (start, end, record), sorted

    def add(self, start: int, end: int, record: Record) -> bool:
        """Refuses a span that overlaps another: two consumers would share those bytes."""
        index = bisect_left(self.spans, (start,))
        neighbours = self.spans[max(index - 1, 0) : index + 1]
        if any(start < other_end and other < end for other, other_end, _ in neighbours):
            return False
        self.spans.insert(index, (start, end, record))
        return True


Movable = dict[int, Departure]  # by address


class Mover(ABC, Generic[B]):
    """Knows the live blocks of one kind of memory by pointer.

    An array that went through torch no longer leads to its block in any other way.
    """

    def __init__(self) -> None:
        self._blocks: weakref.WeakValueDictionary[int, B] = weakref.WeakValueDictionary()
        self._pointers: list[int] = []  # keys of `_blocks`, sorted; dead ones are swept in bulk
        self.tracking = threading.RLock()  # while it is held, no block appears or starts to move

    @abstractmethod
    def send_part(self, block: B, start: int, end: int) -> object:
        """Copies part of a block, and returns the data field of its record in a message."""

    def _track(self, block: B, pointer: int) -> B:
        with self.tracking:
            if len(self._pointers) > 2 * len(self._blocks):
                self._pointers = sorted(self._blocks)
            # Dead blocks that began inside this one would hide it from the search.
            first = bisect_left(self._pointers, pointer)
            self._pointers[first : bisect_left(self._pointers, pointer + block.size)] = [pointer]
            self._blocks[pointer] = block
        return block

    def _find(self, pointer: int, size: int) -> tuple[B, int] | None:
        """The block that holds all of a range, and where in it the range starts."""
        with self.tracking:
            index = bisect_right(self._pointers, pointer) - 1
            start = self._pointers[index] if index >= 0 else 0
            block = self._blocks.get(start)
        if block is None or pointer + size > start + block.size:
            return None
        return block, pointer - start

    def _note(self, block: B, start: int, size: int, record: Record, movable: Movable) -> bool:
        """Leaves a record for `settle` to complete, unless the tensor must be copied now."""
        if block.address not in movable:
            if block.release is None:
                return False  # another thread's batch is about to send it
            movable[block.address] = Departure(block, self)
        return movable[block.address].add(start, start + size, record)


def settle(movable: Movable) -> None:
    """Moves each block that nobody can see, and copies from the rest."""
    for address, departure in movable.items():
        block = departure.reference()
        if block is not None:
            block.release = departure.release
            for start, end, record in departure.spans:
                record[3] = departure.mover.send_part(block, start, end)
        elif departure.fence is not None and (failure := departure.fence()):
            for _, _, record in departure.spans:
                record[3] = failure
        else:
            for start, end, record in departure.spans:
                record[3] = address, departure.size, start, end - start
