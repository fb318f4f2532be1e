"""Counts that every process of a server can read, so that its limits are the whole server's.

The table lies in shared memory. It has a row for the core, which is row 0, and one for each front
end. A process writes only its own row, so nothing is locked. A column is contiguous, which makes
its sum cost one or two cache lines.
"""

from __future__ import annotations

import os

from stubd.base.settings import Settings
from stubd.inference.budget import Budget
from stubd.protocols.admission import Admission
from stubd.protocols.connection import ClientConnection
from stubd.protocols.grpc.connection import GrpcConnection
from stubd_shm import linux

_COLUMNS, _CELL_BYTES, _CACHE_LINE_BYTES = 6, 8, 64


class Tallies:
    def __init__(self, front_ends: int, descriptor: int | None = None) -> None:
        """Makes a table of zeros, or maps the one that the descriptor names."""
        self.front_ends = front_ends
        rows = 1 + front_ends
        stride = -(-rows * _CELL_BYTES // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        if descriptor is None:
            descriptor = linux.memfd_create("stubd-tallies")
            os.ftruncate(descriptor, _COLUMNS * stride)
        self.descriptor = descriptor
        table = memoryview(linux.map_shared(descriptor, _COLUMNS * stride))
        self._columns = [
            table[start : start + rows * _CELL_BYTES].cast("q")
            for start in range(0, len(table), stride)
        ]
        (
            self.bytes_in_flight,
            self.http_connections,
            self.grpc_connections,
            self.sockets_taken,  # of those that the core has handed over
            self.beats,  # two a second
            self.model_changes,  # only the core has any
        ) = self._columns

    def clear(self, row: int) -> None:
        for column in self._columns:
            column[row] = 0


class SharedBudget(Budget):
    __slots__ = ("_column", "_row")

    def __init__(self, limit: int, tallies: Tallies, row: int) -> None:
        self._column, self._row = tallies.bytes_in_flight, row
        super().__init__(limit)

    @property
    def used(self) -> int:
        return self._column[self._row]

    @used.setter
    def used(self, size: int) -> None:
        self._column[self._row] = size

    @property
    def total(self) -> int:  # type: ignore[override]
        return sum(self._column)


class SharedAdmission(Admission):
    def __init__(self, settings: Settings, tallies: Tallies, row: int) -> None:
        super().__init__(settings)
        self._tallies, self._row = tallies, row

    def _count(self, connection: ClientConnection, change: int) -> None:
        tallies, is_grpc = self._tallies, isinstance(connection, GrpcConnection)
        (tallies.grpc_connections if is_grpc else tallies.http_connections)[self._row] += change

    def _in_whole_server(self) -> int:
        return sum(self._tallies.http_connections) + sum(self._tallies.grpc_connections)
