"""The one interface of everything that serves, and the one path that every request takes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from stubd.base.errors import ModelError, Rejection, ServingError
from stubd.base.faults import as_serving_error
from stubd.base.schemas import ModelConfig
from stubd.base.tasks import Progress
from stubd.config.reading import read_labels
from stubd.inference.request import SEQUENCE_START, Request, Response
from stubd.inference.signature import Signature, TensorSpec
from stubd.inference.statistics import Statistics
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.server.services import Services


class Model(ABC):
    """One loaded version of a model."""

    config: ModelConfig
    signature: Signature
    decoupled: bool
    labels: dict[str, list[str]]  # by output
    takes_device_inputs = False

    def __init__(self, services: Services, name: str, version: int, folder: Path) -> None:
        self.services = services
        self.name = name
        self.version = version
        self.version_text = str(version)
        self.folder = folder
        self.namespace = ""
        self.statistics = Statistics()
        self.load_seconds = 0.0
        self.in_flight = 0
        self.progress = Progress(services.loop)  # of its requests, batches and sequences
        self.notice: str | None = None  # for `stubd health`; unlike a problem, it stops no request
        # Sequences that began before a reload, by id, and the earlier model that finishes each.
        self.inherited_sequences: dict[int | str, Model] = {}
        self.revision = 0  # rises when its answers may change without a reload of its own
        # Each sees an accepted request before it runs, and may answer it: a cache, a tracer.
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

    def infer(self, request: Request) -> None:
        """Raises if the request is malformed. Otherwise it gets exactly one final response."""
        if self.inherited_sequences and (owner := self._owner_of_sequence(request)):
            return owner.infer(request)
        if request.may_be_on_device:
            # The cache's key is made of the inputs' bytes.
            takes_device = self.takes_device_inputs and not self.services.caches(self)
            self.services.memory.gpu.admit(request, takes_device=takes_device)
        self.signature.check(request)
        request.model = self
        request.received_ns = monotonic_ns()
        self.in_flight += 1
        try:
            for layer in self.layers:
                layer(request)
                if request.ended:
                    self.statistics.rows -= request.rows  # a success, but no inference
                    return None
            self._run(request)
        except Exception as error:
            request.cancel(as_serving_error(error))
        return None

    def _owner_of_sequence(self, request: Request) -> Model | None:
        owner = self.inherited_sequences.get(request.correlation_id)
        if owner is not None and request.flags & SEQUENCE_START:
            del self.inherited_sequences[request.correlation_id]  # the id means a new sequence
            return None
        return owner

    def conclude(self, request: Request, response: Response) -> None:
        self.in_flight -= 1
        if self.progress.waiters:
            self.progress.notify()
        statistics = self.statistics
        statistics.last_ns = now_ns = monotonic_ns()
        if response.error is None and not request.failed:
            statistics.successes += 1
            statistics.rows += request.rows
            statistics.success_ns += now_ns - request.received_ns
        else:
            statistics.failures[_failure_reason(response.error)] += 1
            statistics.fail_ns += now_ns - request.received_ns

    @abstractmethod
    def _run(self, request: Request) -> None: ...

    @abstractmethod
    def problem(self) -> str | None:
        """Why it cannot run a request right now; None if it can."""

    async def is_ready(self) -> bool:
        return self.problem() is None

    def sequence_ids(self) -> Collection[int | str]:
        """The sequences that are under way in this model."""
        return ()

    async def drain(self, seconds: float) -> None:
        """Waits until no request is in flight, for at most `seconds`."""
        await self.progress.until(lambda: not self.in_flight, seconds)

    @abstractmethod
    def abort(self, error: ServingError) -> None:
        """Ends every request that it has."""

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


def _failure_reason(error: ServingError | None) -> str:
    if isinstance(error, Rejection):
        return "REJECTED"
    if error is not None and error.code in (Code.CANCELLED, Code.DEADLINE_EXCEEDED):
        return "CANCELED"
    return "BACKEND" if error is None or isinstance(error, ModelError) else "OTHER"
