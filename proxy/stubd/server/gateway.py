"""The gateway to the models of this process. inference/gateway.py says what each method does."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.settings import Settings
from stubd.inference.budget import Budget
from stubd.inference.gateway import ModelInfo, Operation
from stubd.inference.model import Model
from stubd.inference.parcel import Parcel
from stubd.inference.request import Request
from stubd.memory.gpu_memory import GpuMemory
from stubd.repository.catalog import StillLoading
from stubd.repository.repository import Repository
from stubd.server.controls import Controls
from stubd.tracing.tracer import Tracer


class _Waiting:
    """Holds the requests for one model while it loads, in the order in which they came."""

    def __init__(self, repository: Repository, name: str) -> None:
        self.requests: dict[Request, tuple[str, str]] = {}  # with the version and the namespace
        self._repository = repository
        self._name = name

    def withdraw(self, request: Request) -> None:
        self.requests.pop(request, None)

    def is_stuck(self, request: Request, stuck: Container[Any]) -> bool:
        return self._repository.is_stuck_loading(self._name, stuck)


class LocalGateway:
    repository: Repository
    controls: Controls

    def __init__(self, settings: Settings, budget: Budget, gpu: GpuMemory, tracer: Tracer) -> None:
        self.budget = budget
        self._settings = settings
        self._gpu = gpu
        self._tracer = tracer
        self._waiting: dict[str, _Waiting] = {}  # by model

    def describe(self, name: str, version: str = "", namespace: str = "") -> ModelInfo | None:
        if model := self.repository.serving.get((name, version)):
            return model.info
        try:
            return self.repository.find(name, version, namespace).info
        except StillLoading:
            return None

    def problem(self, name: str, version: str = "", namespace: str = "") -> str | None:
        try:
            return self.repository.find(name, version, namespace).problem()
        except StillLoading:
            return "it is loading"

    def submit(self, request: Request, name: str, version: str = "", namespace: str = "") -> None:
        if request.ended:
            return None
        model = self.repository.serving.get((name, version))
        if model is None and (model := self._find_for(request, name, version, namespace)) is None:
            return None
        try:
            if self._waiting and name in self._waiting:
                self._release(name, self._waiting[name])  # or this one would overtake them
            if model.inherited_sequences:
                model = model.owner_of_sequence(request)
            request.model = model.info
            if model.decoupled:
                request.check_can_take(model.info)
            if request.envelope.wants_timings:
                self._time(request)
            if request.may_be_on_device:  # the cache's key is made of the inputs' bytes
                takes_device = model.takes_device_inputs and not model.is_cached
                self._gpu.admit(request, takes_device=takes_device)
            return model.infer(request)
        except Exception as error:
            return request.cancel(as_serving_error(error))

    def submit_parcel(self, parcel: Parcel, name: str, version: str) -> int:
        model = self.repository.serving.get((name, version))
        if model is None or model.info.revision != parcel.revision or name in self._waiting:
            return 0
        return model.take_parcel(parcel)

    def lendable(self, name: str, version: str) -> Model | None:
        if self._settings.model_control_mode == "on-demand":
            return None  # a request in a front end would not keep the model from being unloaded
        return self.repository.serving.get((name, version))

    def when_queued(self, action: Callable[[], object]) -> None:
        action()

    async def control(self, operation: Operation, *arguments: Any) -> Any:
        return await getattr(self.controls, operation)(*arguments)

    def _find_for(self, request: Request, name: str, version: str, namespace: str) -> Model | None:
        """The request's model. Without one, the request has been failed or is being held."""
        try:
            return self.repository.find(name, version, namespace)
        except (ServingError, StillLoading) as error:
            load = error.demand() if isinstance(error, StillLoading) else None
            lent = self.repository.load_under_way(name) if request.is_from_warm_up else None
            if (load := load or lent) is None:
                assert isinstance(error, ServingError)
                request.fail(error)
                return None
        if (waiting := self._waiting.get(name)) is None:
            self._waiting[name] = waiting = made = _Waiting(self.repository, name)
            load.add_done_callback(lambda _: self._release(name, made))
        request.holder, waiting.requests[request] = waiting, (version, namespace)
        return None

    def _release(self, name: str, waiting: _Waiting) -> None:
        if self._waiting.get(name) is waiting:
            del self._waiting[name]
            for request, (version, namespace) in list(waiting.requests.items()):
                request.holder = None
                self.submit(request, name, version, namespace)

    def _time(self, request: Request) -> None:
        settings = self._settings
        if "statistics" in settings.http_restricted_api | settings.grpc_restricted_protocol:
            raise ServingError("stubd_timings is off, since this server restricts its statistics")
        self._tracer.time(request)
