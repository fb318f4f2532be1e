"""What every kind of model offers, and the one path that each request takes through a model.

The kinds are `StubModel` (instances/), `Ensemble` (ensembles/) and `UpstreamModel` (upstream/).
Callers do not use this class: they go through a `Gateway`.
"""

from __future__ import annotations

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Iterable
from pathlib import Path
from time import monotonic_ns
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig
from stubd.base.tasks import Progress
from stubd.config.reading import read_labels
from stubd.inference.envelope import SEQUENCE_START
from stubd.inference.gateway import ModelInfo
from stubd.inference.parcel import Parcel
from stubd.inference.request import Request, Response
from stubd.inference.signature import Signature, TensorSpec
from stubd.inference.statistics import Statistics
from stubd.inference.status import ModelStatus
from stubd_shm.codes import Code

_next_revision = itertools.count(1).__next__


class Model(ABC):
    """One loaded version of a model."""

    # For what every request reads. CPython is slower on a dict of 30 attributes or more.
    __slots__ = (
        "__dict__",
        "decoupled",
        "in_flight",
        "info",
        "inherited_sequences",
        "layers",
        "progress",
        "signature",
        "statistics",
    )

    config: ModelConfig
    signature: Signature
    decoupled: bool
    labels: dict[str, list[str]]  # by output
    info: ModelInfo
    takes_device_inputs = False
    may_be_cached = True
    passes_inputs_on = False  # to a stub, as they came; see `ModelInfo.takes_packed`

    def __init__(self, name: str, version: int, folder: Path, namespace: str = "") -> None:
        self.name = name
        self.version = version
        self.version_text = str(version)
        self.folder = folder
        self.namespace = namespace
        self.statistics = Statistics()
        self.load_seconds = 0.0
        self.in_flight = 0
        self.is_cached = False
        self.progress = Progress(asyncio.get_running_loop())  # of requests, batches and sequences
        self.notice: str | None = None  # for `stubd health`; unlike a problem, it stops no request
        self.predecessors: list[Model] = []  # earlier loads of this version that have not stopped
        # Sequences that began before a reload, by id, and the earlier model that finishes each.
        self.inherited_sequences: dict[int | str, Model] = {}
        # Each layer sees an accepted request before it runs, and may answer it: a cache, a tracer.
        self.layers: list[Callable[[Request], None]] = []

    def configure(self, config: ModelConfig) -> None:
        self.config = config
        self.signature = Signature(config)
        self.decoupled = config.model_transaction_policy.decoupled
        self.labels = {
            output.name: read_labels(self.folder / output.label_filename)
            for output in config.output
            if output.label_filename
        }
        self.revise()

    def revise(self) -> None:
        """Makes a new `info`. Call it when the model's signature or answers may have changed."""
        self.info = ModelInfo(
            self.name,
            self.version,
            self.version_text,
            _next_revision(),
            self.signature,
            self.decoupled,
            self.labels,
            {key: value.string_value for key, value in self.config.parameters.items()},
            self.may_be_cached,
            self.takes_device_inputs,
            self.passes_inputs_on
            and not (self.signature.is_open or self.signature.reshapes_inputs)
            and not self.config.HasField("sequence_batching"),
        )

    def owner_of_sequence(self, request: Request) -> Model:
        """This model, or the earlier load in which the request's sequence began."""
        if request.envelope.flags & SEQUENCE_START:
            return self
        return self.inherited_sequences.get(request.envelope.correlation_id, self)

    def infer(self, request: Request) -> None:
        """Checks a request and runs it. If this raises, the gateway ends the request."""
        if request.packed is None or request.checked_revision != self.info.revision:
            self.signature.check(request)
        request.model, request.served_by = self.info, self
        request.received_ns = monotonic_ns()
        self.in_flight += 1
        for layer in self.layers:
            layer(request)
            if request.ended:
                self.statistics.rows -= request.rows  # a success, but no inference
                return
        self._run(request)
        if self.inherited_sequences and request.envelope.flags & SEQUENCE_START:
            # The request was not refused, so from here on its id means a new sequence.
            self.inherited_sequences.pop(request.envelope.correlation_id, None)

    def take_parcel(self, parcel: Parcel) -> int:
        """Takes as many of its first requests as can skip the queue, and says how many that is."""
        return 0

    def conclude(self, request: Request, response: Response) -> None:
        self.in_flight -= 1
        if self.progress.waiters:
            self.progress.notify()
        statistics = self.statistics
        statistics.last_ns = now_ns = monotonic_ns()
        if now_ns >= statistics.slice_end_ns:
            statistics.begin_slice(now_ns)
        if response.error is None and not request.failed:
            statistics.rows += request.rows
            statistics.recent_ns.append(now_ns - request.received_ns)
        else:
            statistics.record_failure(response.error, now_ns - request.received_ns)

    @abstractmethod
    def _run(self, request: Request) -> None: ...

    @abstractmethod
    def problem(self) -> str | None:
        """Why the model cannot run a request right now, or None if it can."""

    async def is_ready(self) -> bool:
        return self.problem() is None

    def status(self) -> ModelStatus:
        return ModelStatus(self.in_flight)

    def is_stuck_loading(self, stuck: Container[Any]) -> bool:
        """Whether the model's load is waiting for one of the `stuck` stubs."""
        return False

    async def restart(self) -> Collection[int | str]:
        """Replaces the model's stubs, if any. Returns the ids of the sequences that this ended."""
        return ()

    def sequence_ids(self) -> Collection[int | str]:
        """The sequences that are under way in this model."""
        return ()

    async def drain(self, seconds: float) -> None:
        """Waits until no request is in flight, for at most `seconds`."""
        await self.progress.until(lambda: not self.in_flight, seconds)

    @abstractmethod
    def abort(self, error: ServingError) -> None:
        """Ends every request that the model has, with this error."""

    async def stop(self) -> None:
        self.abort(ServingError(f"model '{self.name}' was unloaded", Code.UNAVAILABLE))

    async def read_statistics(self) -> dict[str, Any]:
        return self.statistics.as_dict()

    def metadata(self) -> dict[str, Any]:
        return {
            "platform": self.config.platform or self.config.backend,
            "inputs": _described(self.signature.inputs.values()),
            "outputs": _described(self.signature.outputs.values()),
        }


def _described(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": spec.name, "datatype": spec.datatype, "shape": spec.shape} for spec in specs]
