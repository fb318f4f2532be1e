"""Loads a model with one setting after another, in a private server, and measures each."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic, monotonic_ns
from typing import cast

import numpy as np
import psutil
from google.protobuf import json_format

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig
from stubd.base.settings import Settings
from stubd.cli.on_demand import OnDemandRepository
from stubd.cli.tuning.search import Measurement, Setting
from stubd.config.overrides import Override
from stubd.inference.request import Request, Response, Tensor
from stubd.instances.stub_model import StubModel
from stubd.server.core import Core

Sample = Sequence[Tensor]

_WARM_UP_SHARE = 0.2  # of a measurement's seconds
_SLOW_MS = 20.0  # beyond this, an instance loses next to nothing between two batches
_LEAST_ROUNDS = 2  # answers to each client in a measurement
_MOST_CLIENTS = 1024  # of a model whose calls overlap
_WORTH_MORE_CLIENTS = 1.25  # times the rate of a quarter of them
_SILENT_SECONDS = 120.0
_MEMORY_SHARE = 0.7  # of what is available, that further instances may take


class _Call(Request):
    __slots__ = ("began_ns", "clients")

    def __init__(self, clients: _Clients, sample: Sample, began_ns: int) -> None:
        Request.__init__(self)
        self.clients, self.inputs, self.began_ns = clients, sample, began_ns

    def deliver(self, response: Response) -> None:
        if response.error is not None:
            self.clients.error = self.clients.error or response.error
        if response.final:
            self.clients.on_answer(self)


class _Clients:
    """Clients that each send their next request as soon as the last is answered."""

    def __init__(self, submit: Callable[[Request], None], samples: Sequence[Sample]) -> None:
        self.error: ServingError | None = None
        self.count = 0
        self._submit = submit
        self._samples = itertools.cycle(samples)
        self._loop = asyncio.get_running_loop()
        self._open: set[_Call] = set()
        self._latencies_ns: list[int] = []
        self._is_sending = True

    def grow_to(self, count: int) -> None:
        for _ in range(count - self.count):
            self._send(monotonic_ns())
        self.count = count

    def on_answer(self, call: _Call) -> None:
        now_ns = monotonic_ns()
        self._open.discard(call)
        self._latencies_ns.append(now_ns - call.began_ns)
        if self._is_sending and self.error is None:
            self._send(now_ns)

    async def latencies_ns(self, seconds: float, least: int) -> list[int]:
        """Those of the requests that end from now on, for `seconds` and until there are enough."""
        self._latencies_ns = []
        deadline = monotonic() + seconds
        while self.error is None:
            if monotonic() >= deadline and len(self._latencies_ns) >= least:
                return self._latencies_ns
            if monotonic_ns() - min(call.began_ns for call in self._open) > _SILENT_SECONDS * 1e9:
                raise ServingError(f"a request had no answer for {_SILENT_SECONDS:g} s")
            await asyncio.sleep(0.01)
        raise ServingError(self.error.message)

    def stop(self) -> None:
        self._is_sending = False
        for call in list(self._open):
            call.cancel()

    def _send(self, began_ns: int) -> None:
        self._open.add(call := _Call(self, next(self._samples), began_ns))
        self._loop.call_soon(self._submit, call)


class Trials:
    """A server with no sockets. Make it inside a running event loop, and always `close` it."""

    model: StubModel

    def __init__(self, settings: Settings, name: str) -> None:
        self._core = Core(settings, OnDemandRepository)
        self._name = name

    async def load(self, config: ModelConfig | None) -> None:
        """The old stubs end first, so that two loads never need memory at once."""
        repository = self._core.repository
        await repository.unload(self._name)
        await asyncio.gather(*(entry.wait_until_stopped() for entry in repository.entries))
        text = "" if config is None else json_format.MessageToJson(config)
        await repository.load(self._name, Override(text))
        self.model = cast(StubModel, repository.find(self._name))

    def instances_that_fit(self) -> int:
        """How many times the loaded stubs' memory there is room for, counting themselves."""
        used = sum(each.memory_bytes for each in self.model.status().instances)
        return 1 + int(psutil.virtual_memory().available * _MEMORY_SHARE / max(used, 1))

    async def measure(
        self, setting: Setting, samples: Sequence[Sample], seconds: float, p99_ms: float
    ) -> list[Measurement]:
        """Measures with a full batch for each instance, and then with more clients."""
        gateway, name = self._core.gateway, self._name
        serving = [each for each in self.model.status().instances if each.state == "ready"]
        rows = np.mean([rows_of(sample) for sample in samples])
        enough = max(len(serving), 1) * max(math.ceil(setting.batch_size / rows), 1)
        clients = _Clients(lambda request: gateway.submit(request, name), samples)
        measurements: list[Measurement] = []
        count = enough
        try:
            while count > clients.count:
                clients.grow_to(count)
                await clients.latencies_ns(seconds * _WARM_UP_SHARE, count)
                began, cpu_before = monotonic(), _cpu_seconds()
                took = np.array(await clients.latencies_ns(seconds, _LEAST_ROUNDS * count)) / 1e6
                # Little's law. Counting answers instead would be off by up to a batch at each end.
                rate = float(count / took.mean() * 1000)
                p50, p99 = np.percentile(took, [50, 99], method="higher").tolist()
                cores = (_cpu_seconds() - cpu_before) / (monotonic() - began)
                measurements.append(Measurement(setting, count, rate, p50, p99, cores))
                if p99 <= p99_ms:
                    count = self._clients_after(measurements)
        finally:
            clients.stop()
        return measurements

    def _clients_after(self, measurements: list[Measurement]) -> int:
        """How many clients to try next. A count that is no higher than the last ends the trial."""
        model, first, last = self.model, measurements[0], measurements[-1]
        overlap = max((stub.concurrency for stub in model.stubs), default=1)
        execute_ms = (model.statistics.usual_execute_seconds or 0) * 1000
        if model.decoupled and 2 * execute_ms < first.p50_ms:  # it leaves its requests to threads
            overlap = _MOST_CLIENTS
        if overlap == 1:
            return 2 * first.clients if first.p50_ms <= _SLOW_MS else 0
        rate_before = 0 if last is first else measurements[-2].requests_per_second
        if last.requests_per_second < rate_before * _WORTH_MORE_CLIENTS:
            return 0
        return min(4 * last.clients, overlap * first.clients, _MOST_CLIENTS)

    async def close(self) -> None:
        try:
            await self._core.repository.stop()
        finally:
            self._core.close()


def _cpu_seconds() -> float:
    """Of this process, the stubs and their workers."""
    server, seconds = psutil.Process(), 0.0
    for process in server, *server.children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:2])
    return seconds


def rows_of(sample: Sample) -> int:
    return max(sample[0][2][0], 1) if sample and sample[0][2] else 1
