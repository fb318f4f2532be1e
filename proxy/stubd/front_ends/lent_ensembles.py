"""The core's side of the ensembles that a front end has copied (see ensemble_copies.py)."""

from __future__ import annotations

import asyncio
import itertools
from contextlib import suppress
from time import monotonic_ns
from typing import NamedTuple
from weakref import WeakValueDictionary

from stubd.base.errors import ServingError
from stubd.ensembles.model import Ensemble
from stubd.front_ends.peer import Peer
from stubd.inference.gateway import CoreGateway


class _Loan(NamedTuple):
    """One front end's copies of one ensemble."""

    peer: Peer
    number: int

    async def drain(self, seconds: float) -> None:
        with suppress(asyncio.TimeoutError):  # the front end may be stopped
            await asyncio.wait_for(self.peer.ask("drain_ensemble", self.number, seconds), seconds)

    def abort(self, error: ServingError) -> None:
        self.peer.tell("abort_ensemble", self.number, error)


class LentEnsembles:
    def __init__(self, peer: Peer, row: int, gateway: CoreGateway) -> None:
        self._peer, self._row, self._gateway = peer, row, gateway
        self._lent: WeakValueDictionary[int, Ensemble] = WeakValueDictionary()  # by number
        self._numbers = itertools.count()
        peer.methods |= {"borrow_ensemble": self._lend, "count_ensembles": self._count}

    def _lend(self, name: str, version: str, revision: int) -> tuple[int, bytes] | None:
        """An ensemble's number and config, unless its requests must all pass through the core."""
        model = self._gateway.lendable(name, version)
        if not isinstance(model, Ensemble) or model.info.revision != revision:
            return None
        if model.layers or model.gates or model.uses_devices:
            return None  # only the core has the cache, traces, steps' limits and the GPUs
        loan = model.copies.get(self._row)
        if not isinstance(loan, _Loan) or loan.peer is not self._peer:
            loan = model.copies[self._row] = _Loan(self._peer, next(self._numbers))
            self._lent[loan.number] = model
        return loan.number, model.config.SerializeToString()

    def _count(
        self,
        successes: dict[tuple[int, int], list[int]],
        failures: list[tuple[int, ServingError, int, int]],
    ) -> None:
        for (number, rows), durations in successes.items():
            if model := self._lent.get(number):
                model.statistics.record_unbatched(rows, durations)
        for number, error, took_ns, failed_steps in failures:
            if model := self._lent.get(number):
                model.statistics.touch(monotonic_ns())
                model.statistics.record_failure(error, took_ns)
                model.statistics.failures["OTHER"] += failed_steps
