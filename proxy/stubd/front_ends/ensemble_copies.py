"""Runs ensembles in a front end, so that the core only sees their steps.

A front end makes its own copy of an ensemble, and sends the steps to the core as it would a
client's requests. It reports each request to the core before it answers the client, so the
ensemble's statistics are never behind. lent_ensembles.py says which ensembles may be copied.
"""

from __future__ import annotations

from collections.abc import Container
from pathlib import Path
from time import monotonic_ns
from typing import Any, cast

from stubd.base.errors import ServingError
from stubd.base.memo import Memo
from stubd.base.schemas import config_pb
from stubd.base.tasks import Progress, once_a_turn
from stubd.ensembles.model import Ensemble
from stubd.front_ends.core_link import CoreLink
from stubd.inference.gateway import Gateway, ModelInfo
from stubd.inference.request import Request, Response
from stubd.memory.tensor_memory import TensorMemory
from stubd_shm.messages import INLINE_BYTES


def _has_large_input(request: Request) -> bool:
    return any(len(tensor[3]) > INLINE_BYTES for tensor in request.inputs)


class _StepGateway:
    """The gateway of one copy. It notices large tensors, which only the core can pass uncopied."""

    def __init__(self, gateway: Gateway) -> None:
        self.budget, self.describe, self._submit = gateway.budget, gateway.describe, gateway.submit
        self.has_met_large = False

    def submit(self, request: Request, name: str, version: str, namespace: str) -> None:
        self.has_met_large = self.has_met_large or _has_large_input(request)
        request.device_outputs = ()
        self._submit(request, name, version)


class _Copy(Ensemble):
    number: int  # the core's name for the original
    step_gateway: _StepGateway

    def conclude(self, request: Request, response: Response) -> None:
        pass  # the core keeps the statistics


class _Inner(Request):
    """Stands in for a client's request, whose answer must wait until the core has been told."""

    __slots__ = ("copies", "copy", "has_counted_strings", "outer")

    def __init__(self, copies: EnsembleCopies, copy: _Copy, outer: Request) -> None:
        Request.__init__(self)
        self.copies, self.copy, self.outer = copies, copy, outer
        self.id, self.inputs, self.envelope = outer.id, outer.inputs, outer.envelope
        self.form, self.has_counted_strings = outer.form, outer.has_counted_strings
        self.deadline_ns = outer.deadline_ns

    def deliver(self, response: Response) -> None:
        self.copies.on_ended(self, response)

    # As the holder of the client's request.

    def withdraw(self, request: Request) -> None:
        self.cancel()

    def is_stuck(self, request: Request, stuck: Container[Any]) -> bool:
        return False


class EnsembleCopies:
    def __init__(self, core: CoreLink, gateway: Gateway, memory: TensorMemory) -> None:
        self._core, self._gateway, self._memory = core, gateway, memory
        self._copies = Memo[int, _Copy | None]()  # by revision; None if the core keeps it
        self._running: set[_Inner] = set()
        self._ended: list[tuple[_Inner, Response, int]] = []  # with how long each took
        self._report_soon = once_a_turn(core.loop, self._report)
        self._progress = Progress(core.loop)
        core.methods |= {"drain_ensemble": self._drain, "abort_ensemble": self._abort}

    def run(self, request: Request, model: ModelInfo, version: str) -> bool:
        """Starts a request if its model is an ensemble that may run here."""
        if model.revision not in self._copies:
            self._copies.remember(model.revision, self._copy_of(model, version))
        copy = self._copies[model.revision]
        if copy is None or copy.step_gateway.has_met_large or _has_large_input(request):
            return False
        request.holder = inner = _Inner(self, copy, request)
        self._running.add(inner)
        copy.infer(inner)  # if this raises, the gateway's cancellation reaches `inner`
        return True

    def on_ended(self, inner: _Inner, response: Response) -> None:
        self._ended.append((inner, response, monotonic_ns() - inner.received_ns))
        self._report_soon()

    def _copy_of(self, model: ModelInfo, version: str) -> _Copy | None:
        lent, _ = self._core.ask_now("borrow_ensemble", model.name, version, model.revision)
        if lent is None:
            return None
        config, gateway = config_pb.ModelConfig.FromString(lent[1]), _StepGateway(self._gateway)
        for output in config.output:
            output.ClearField("label_filename")  # `model` has the labels
        identity = model.name, model.version, Path(), ""
        copy = _Copy(*identity, config, cast(Gateway, gateway), self._memory, 0)
        try:
            copy.link()
        except ServingError:
            return None  # a step has just changed, so the ensemble is about to be revised
        copy.number, copy.step_gateway = lent[0], gateway
        return None if copy.decoupled else copy

    def _report(self) -> None:
        ended, self._ended = self._ended, []
        successes: dict[tuple[int, int], list[int]] = {}  # by ensemble and rows: each one's time
        failures = []
        for inner, response, took_ns in ended:
            if response.error is None:
                successes.setdefault((inner.copy.number, inner.rows), []).append(took_ns)
            elif inner.was_accepted:
                failed_steps = inner.copy.statistics.failures.pop("OTHER", 0)
                failures.append((inner.copy.number, response.error, took_ns, failed_steps))
        try:
            self._core.tell("count_ensembles", successes, failures)
            self._core.flush()
        finally:
            for inner, response, _ in ended:
                self._running.discard(inner)
                inner.outer.received_ns = inner.received_ns
                inner.outer.respond(response)
        if self._progress.waiters:
            self._progress.notify()

    async def _drain(self, number: int, seconds: float) -> None:
        waiting = [inner for inner in self._running if inner.copy.number == number]

        def have_ended() -> bool:
            while waiting and waiting[-1] not in self._running:
                waiting.pop()
            return not waiting

        await self._progress.until(have_ended, seconds)

    def _abort(self, number: int, error: ServingError) -> None:
        for inner in [each for each in self._running if each.copy.number == number]:
            inner.cancel(error)
