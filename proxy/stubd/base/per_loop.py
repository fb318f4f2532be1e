"""Holds one object for each server in a process, such as a descriptor that its parts share."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> None: ...


_Shared = TypeVar("_Shared", bound=_Closable)


class PerLoop(Generic[_Shared]):
    """A reference-counted object for each event loop. Every server has a loop of its own."""

    def __init__(self, make: Callable[[], _Shared]) -> None:
        self._make = make
        self._shared: dict[asyncio.AbstractEventLoop, _Shared] = {}
        self._users: Counter[asyncio.AbstractEventLoop] = Counter()

    @contextmanager
    def use(self) -> Iterator[_Shared]:
        """The first user on the running loop makes the object, and the last one closes it."""
        loop = asyncio.get_running_loop()
        if loop not in self._shared:
            self._shared[loop] = self._make()
        self._users[loop] += 1
        try:
            yield self._shared[loop]
        finally:
            self._users[loop] -= 1
            if not self._users[loop]:
                del self._users[loop]
                self._shared.pop(loop).close()
