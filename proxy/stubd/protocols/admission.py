"""Which connections stay open, within --max-connections and the limit on file descriptors."""

from __future__ import annotations

import os
import resource
from collections import OrderedDict
from typing import TYPE_CHECKING

from stubd.base.settings import Settings

if TYPE_CHECKING:
    from stubd.protocols.connection import ClientConnection

_SPARE_DESCRIPTORS = 64  # for stubs that have to be replaced, and for refusals
_MOST_REFUSED = 8  # that stay open until their clients have read the reason
_FEWEST_CONNECTIONS = 8  # probes must get through even if models hold all but the spare descriptors
_DESCRIPTORS = "/proc/self/fd"


class Admission:
    def __init__(self, settings: Settings) -> None:
        self.admitted: set[ClientConnection] = set()
        # Longest idle first. A connection that turns busy stays here until a search meets it,
        # so neither a request nor a search costs more when there are more connections.
        self.idle: OrderedDict[ClientConnection, None] = OrderedDict()
        self._refused: dict[ClientConnection, None] = {}
        self._settings = settings
        self._other_descriptors = 0  # that were open at the last count

    def everyone(self) -> list[ClientConnection]:
        return [*self.admitted, *self._refused]

    def admit(self, connection: ClientConnection) -> str | None:
        """Closes idle connections to make room. Gives the reason if there is still none."""
        self.admitted.add(connection)
        self._count(connection, 1)
        # The kernel gives out the lowest free number, so all below this one are in use.
        if connection.descriptor >= _usable_descriptors() >= self._open_descriptors():
            self.count_descriptors()
        if reason := self.make_room():
            self.forget(connection)
            self._refused[connection] = None
            if len(self._refused) > _MOST_REFUSED:
                # Not one that has just been greeted: see `GrpcConnection._is_greeting`.
                oldest = next((each for each in self._refused if not each.is_busy()), connection)
                self.forget(oldest)
                oldest.abort()
        else:
            self.idle[connection] = None
        return reason

    def forget(self, connection: ClientConnection) -> None:
        if connection in self.admitted:
            self.admitted.remove(connection)
            self._count(connection, -1)
        self.idle.pop(connection, None)
        self._refused.pop(connection, None)

    def make_room(self, arriving: int = 0) -> str | None:
        """Closes the longest idle connections. Names the limit that is exceeded even so."""
        while (reason := self._exceeded_limit(arriving)) and self.idle:
            connection, _ = self.idle.popitem(last=False)
            if connection in self.admitted:
                connection.close_if_idle()
        return reason

    def count_descriptors(self) -> None:
        try:
            # Since Linux 6.2 the folder's size is the count, which spares listing it.
            count = os.stat(_DESCRIPTORS).st_size or len(os.listdir(_DESCRIPTORS))
        except OSError:
            count = _usable_descriptors() + 1  # there is not even one to list them with
        self._other_descriptors = count - len(self.admitted) - len(self._refused)

    def _open_descriptors(self) -> int:
        return self._other_descriptors + len(self.admitted)

    def _count(self, connection: ClientConnection, change: int) -> None:
        """Notes that a connection has come or gone. A front end tells the other processes."""

    def _in_whole_server(self) -> int:
        return len(self.admitted)

    def _exceeded_limit(self, arriving: int) -> str | None:
        if self._in_whole_server() + arriving > (most := self._settings.max_connections):
            return f"the server has {most} connections, and none is idle (--max-connections)"
        is_few = len(self.admitted) + arriving <= _FEWEST_CONNECTIONS
        if not is_few and self._open_descriptors() + arriving > _usable_descriptors():
            most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            return f"the server is near its limit of {most} file descriptors (ulimit -n)"
        return None


def _usable_descriptors() -> int:
    most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return most - min(_SPARE_DESCRIPTORS, most // 3)
