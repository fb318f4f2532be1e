"""The health record at the start of a stub's segment: native 64-bit integers.

    0        8         16               24
    +--------+---------+----------------+
    | flag   | state   | state since ns |
    +--------+---------+----------------+

The proxy clears the flag and a stub that is free to work sets it again. All else is the stub's
alone. Times are CLOCK_MONOTONIC, which every process on the host shares.
"""

from enum import IntEnum

RECORD_BYTES = 64
_FLAG, _STATE, _SINCE = range(3)


class StubState(IntEnum):
    STARTING = 0
    INITIALIZING = 1
    IDLE = 2
    EXECUTING = 3
    FINALIZING = 4


class HealthRecord:
    __slots__ = ("_fields",)

    def __init__(self, buffer: memoryview) -> None:
        self._fields = buffer[:RECORD_BYTES].cast("q")

    def answer(self) -> None:
        self._fields[_FLAG] = 1

    def take_answer(self) -> bool:
        """Whether the stub has answered since the last call."""
        answered = self._fields[_FLAG]
        self._fields[_FLAG] = 0
        return bool(answered)

    def enter(self, state: StubState, now_ns: int) -> None:
        fields = self._fields
        fields[_SINCE] = now_ns
        fields[_STATE] = state
        fields[_FLAG] = 1

    @property
    def state(self) -> StubState:
        return StubState(self._fields[_STATE])

    @property
    def state_since_ns(self) -> int:
        return self._fields[_SINCE]
