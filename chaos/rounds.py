"""A run is rounds of load, each checked and forgotten, so that it can go on for any time."""

from __future__ import annotations

import time
from collections.abc import Callable

from chaos.checks import Row, Tally, growth_rows
from chaos.killer import Killer
from chaos.load import PAUSE_SECONDS, Outcome, load
from chaos.server import Server, Usage

_STEADY_SECONDS = 4.5  # idle tensor memory is given back within two trims, 2 s apart
_SECONDS_TO_SETTLE = 40
_LOOK_SECONDS = 0.2


class Rounds:
    def __init__(self, server: Server, seed: int, pause: float = PAUSE_SECONDS) -> None:
        self._server = server
        self._seed = seed
        self._pause = pause
        self._played = 0
        self.tally = Tally()
        self.outcomes: list[Outcome] = []  # of the round under way

    def play(self, meanwhile: Callable[[], object] = lambda: None, **excuses: bool) -> None:
        """Each client asks at least once, and goes on until `meanwhile` returns.

        `excuses` are the keywords of `Tally.add`.
        """
        self._played += 1
        with load(self._server, self._seed << 32 | self._played, self._pause) as self.outcomes:
            meanwhile()
        self.tally.add(self.outcomes, self._server.ledger.take(), **excuses)

    def finish(self, before: Usage, killer: Killer) -> list[Row]:
        self.play()  # every model must serve again
        growth = growth_rows(before, self.usage_at_rest())
        with self._server.log.open(errors="replace") as lines:
            self.tally.add_log(lines, killer.killed_pids)
        return [*self.tally.rows(killer.kills), *growth]

    def usage_at_rest(self) -> Usage:
        """Compare with one taken after a first round, once caches and allocators have filled."""
        began = changed = time.monotonic()
        usage = self._server.usage()
        while time.monotonic() < min(changed + _STEADY_SECONDS, began + _SECONDS_TO_SETTLE):
            time.sleep(_LOOK_SECONDS)
            previous, usage = usage, self._server.usage()
            if usage._replace(memory_bytes=0) != previous._replace(memory_bytes=0):
                changed = time.monotonic()
        return usage
