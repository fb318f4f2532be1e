"""A byte queue in shared memory, with one writer and one reader.

    0        tail                 head               capacity
    +--------+--------------------+------------------+
    |  free  | published, unread  |       free       |      wraps at the end
    +--------+--------------------+------------------+

Neither position is shared. The writer copies bytes in, then adds their count to the `filled`
eventfd; the reader takes exactly as many bytes as that counter gives it, and returns them through
the `freed` eventfd. So the system call is the memory barrier, on Arm too; a writer killed half-way
has published nothing; and one wake-up covers everything written since the last.

A writer that has more work at hand may publish *quietly*, through a second eventfd that nobody
polls. Its next usual count then carries a flag, which has the reader take the quiet count too.
"""

import os

_AFTER_QUIET = 1 << 32  # above any count of bytes


def take_count(eventfd: int) -> int:
    """Reads a non-blocking eventfd, giving 0 when it is empty."""
    try:
        return os.eventfd_read(eventfd)
    except BlockingIOError:
        return 0


class RingWriter:
    __slots__ = ("_buffer", "_capacity", "_filled", "_flag", "_head", "_quiet", "_room", "freed")

    def __init__(self, buffer: memoryview, filled: int, freed: int, quiet: int = -1) -> None:
        self._buffer = buffer
        self._capacity = self._room = len(buffer)
        self._head = self._flag = 0
        self._quiet = quiet
        self._filled = filled
        self.freed = freed

    def write(self, data: bytes | memoryview, quietly: bool = False) -> int:
        """Publishes as much as fits and says how much. For the rest, wait on `freed`."""
        size = len(data)
        if size > self._room:
            self._room += take_count(self.freed)
            size, quietly = min(size, self._room), False  # the reader must make room
            data = memoryview(data)[:size]
        head = self._head
        end = head + size
        if end <= self._capacity:
            self._buffer[head:end] = data
        else:
            end -= self._capacity
            self._buffer[head:] = data[: size - end]
            self._buffer[:end] = data[size - end :]
        self._head = end
        self._room -= size
        if quietly:
            os.eventfd_write(self._quiet, size)
            self._flag = _AFTER_QUIET
        else:
            os.eventfd_write(self._filled, size + self._flag)
            self._flag = 0
        return size


class RingReader:
    __slots__ = ("_buffer", "_capacity", "_freed", "_quiet", "_tail", "_unreported", "filled")

    def __init__(self, buffer: memoryview, filled: int, freed: int, quiet: int = -1) -> None:
        self._quiet = quiet
        self._buffer = buffer
        self._capacity = len(buffer)
        self._tail = self._unreported = 0
        self.filled = filled
        self._freed = freed

    def expect_quiet(self) -> None:
        """Has the next `read` take what was published quietly, even with nothing after it."""
        os.eventfd_write(self.filled, _AFTER_QUIET)

    def read(self) -> bytes:
        """Returns all bytes that have been published and not yet read."""
        size = take_count(self.filled)
        if size >= _AFTER_QUIET:
            size = size % _AFTER_QUIET + take_count(self._quiet)
        tail = self._tail
        end = tail + size
        if end <= self._capacity:
            data = self._buffer[tail:end].tobytes()
        elif size <= self._capacity:
            end -= self._capacity
            data = b"".join((self._buffer[tail:], self._buffer[:end]))
        else:
            raise ValueError(f"{size} bytes published in a ring of {self._capacity}")
        self._tail = end
        # A writer can only be waiting once the whole ring is unreported, so small amounts keep.
        self._unreported += size
        if self._unreported >= self._capacity // 4:
            os.eventfd_write(self._freed, self._unreported)
            self._unreported = 0
        return data
