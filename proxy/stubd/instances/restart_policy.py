"""When to start an instance's next stub, and when to call the instance broken."""

from __future__ import annotations

_PROVEN_SECONDS = 10.0
_FREE_TRIES = 2
_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.1, 30.0
_DEATHS_WHEN_BROKEN = 5


class RestartPolicy:
    """A stub that took up any work is replaced at once, so a poison request never earns a delay."""

    def __init__(self) -> None:
        self._futile = 0  # stubs in a row that came to nothing
        self._raised = False

    def died(self, *, worked: bool, ready_seconds: float) -> None:
        self._futile = 0 if worked or ready_seconds >= _PROVEN_SECONDS else self._futile + 1
        self._raised = False

    def failed_to_start(self, *, raised: bool) -> None:
        """Notes a failed start. An exception will likely recur; a death may be a stray `kill`."""
        self._futile += 1
        self._raised = raised

    @property
    def delay_seconds(self) -> float:
        if self._futile <= _FREE_TRIES:
            return 0.0
        doublings = min(self._futile - _FREE_TRIES - 1, 16)
        return float(min(_FIRST_DELAY_SECONDS * 2**doublings, _LONGEST_DELAY_SECONDS))

    @property
    def is_broken(self) -> bool:
        return self._raised or self._futile >= _DEATHS_WHEN_BROKEN
