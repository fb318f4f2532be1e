"""One request to an ensemble: it sends the steps that its flow makes ready to their models."""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import partial
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.ensembles.flow import Flow, Frame, Work
from stubd.ensembles.graph import Plan, Step
from stubd.inference.budget import REQUEST_OVERHEAD_BYTES
from stubd.inference.envelope import SEQUENCE_END, SEQUENCE_START, Envelope
from stubd.inference.request import Request, Response, Tensor
from stubd.inference.signature import TensorSpec
from stubd.memory.device_data import DeviceData
from stubd_shm.messages import INLINE_BYTES

if TYPE_CHECKING:
    from stubd.ensembles.model import Ensemble


class _StepRequest(Request):
    __slots__ = ("frame", "run", "step")
    is_step = True

    def __init__(self, run: Run, frame: Frame, step: Step) -> None:
        Request.__init__(self)
        whole = run.request
        self.id, self.from_model, self.trace = whole.id, whole.from_model, whole.trace
        self.envelope, self.deadline_ns = step.envelope, whole.deadline_ns
        if run.inherited:
            self.envelope = Envelope(step.envelope.outputs, *run.inherited)
        self.device_outputs = True if whole.device_outputs else step.device_outputs
        if run.gpu.pools:
            self.may_be_on_device = True
        self.run = run
        self.frame = frame
        self.step = step

    def deliver(self, response: Response) -> None:
        self.run.on_response(self, response)

    def backlog(self) -> int:
        whole = self.run.request
        return whole.backlog() + whole.held_bytes

    def serves(self, other: Request) -> bool:
        return self is other or self.run.request.serves(other)

    def is_throttled(self) -> bool:
        return self.run.is_behind(self.step) or self.run.request.is_throttled()


class Run:
    """One request to an ensemble."""

    __slots__ = (
        "_charged",
        "_ensemble",
        "_own_bytes",
        "_plan",
        "_steps",
        "_work",
        "flow",
        "gpu",
        "inherited",
        "request",
    )

    def __init__(self, ensemble: Ensemble, request: Request, plan: Plan) -> None:
        self._ensemble = ensemble
        self._plan = plan
        self._steps: dict[_StepRequest, None] = {}
        self._work: list[Work] | None = None  # while its steps are being sent
        self.request = request
        self.inherited = request.envelope.for_steps()
        self.gpu = ensemble.memory.gpu
        self.flow = Flow(plan, self._copy)
        request.holder = self
        ensemble.runs.add(self)
        inputs, request.inputs = request.inputs, ()
        self._charged = self._own_bytes = 0  # the request's sender has counted its own inputs
        for tensor in inputs:
            self._own_bytes += len(tensor[3])
        self._go_on(self.flow.begin(inputs, ensemble.signature.inputs))

    def on_response(self, step: _StepRequest, response: Response) -> None:
        if response.final:
            self._steps.pop(step, None)
            if gates := self._ensemble.gates:
                gates[step.step.index].leave(step)
        if self.request.ended:
            return
        if error := response.error:
            # Triton's metric counts a step's failure for the ensemble too, beside the request's.
            self._ensemble.statistics.failures["OTHER"] += 1
            place = "" if step.was_accepted else f"{step.step}: "
            message = f"in ensemble '{self._ensemble.name}', {place}{error.message}"
            self.request.cancel(ServingError(message, error.code))
            return
        try:
            outputs = response.outputs
            work = self.flow.receive(step.frame, step.step, outputs, response.final)
            if self.request.ended:  # a tensor could not be copied for its next step
                return
            for tensor in outputs or ():
                if len(tensor[3]) > REQUEST_OVERHEAD_BYTES or self._charged or step.step.streams:
                    self._charge(work, may_refuse=not step.step.streams and not step.step.scope)
                    break
            self._go_on(work)
        except Exception as fault:
            self.request.cancel(as_serving_error(fault))

    def is_behind(self, step: Step) -> bool:
        """Whether the steps after a streaming one have enough of its responses to work on."""
        budget, gates = self._ensemble.gateway.budget, self._ensemble.gates
        buffered = self.flow.buffered.get(step.index, 0)
        is_short = budget.total > budget.limit
        is_gated = gates and any(gate.waiting for gate in gates)
        return buffered > (0 if is_short or is_gated else self._ensemble.most_buffered)

    def _charge(self, work: list[Work], *, may_refuse: bool) -> None:
        """Counts the tensors between the steps. A stream is slowed down instead of refused."""
        held = self.flow.held_bytes() - self._own_bytes
        if not self.flow.buffered:  # or the flow has counted the inputs of the steps
            inputs = [*(step.inputs for step in self._steps), *(each for _, _, each in work)]
            held += sum(len(tensor[3]) for each in inputs for tensor in each)
        growth, budget = max(held, 0) - self._charged, self._ensemble.gateway.budget
        if may_refuse and growth > 0 and not self.flow.is_over:
            budget.check_room(growth)
        budget.used += growth
        self._charged += growth

    def _leave(self) -> None:
        self._ensemble.runs.discard(self)
        self._ensemble.gateway.budget.used -= self._charged
        self._charged = 0

    def withdraw(self, request: Request) -> None:
        self._leave()
        for step in reversed(list(self._steps)):  # or each would let the next through a gate
            step.cancel()

    def is_stuck(self, request: Request, stuck: Container[Any]) -> bool:
        return any(step.holder and step.holder.is_stuck(step, stuck) for step in self._steps)

    def _go_on(self, work: list[Work]) -> None:
        if self._work is not None:  # a step was answered as it was sent, perhaps by a cache
            self._work += work
            return
        self._work = work
        for frame, step, inputs in work:  # which may grow
            if not self.request.ended:
                self._launch(_StepRequest(self, frame, step), inputs)
        self._work = None
        if (self._steps and not self.flow.buffered) or self.request.ended:
            return  # only a streaming step gives a response before the end
        responses = self.flow.take_responses()
        last = responses.pop() if self.flow.is_over and responses else None
        for outputs in responses:
            self.request.respond(self._response(outputs, final=False))
        if self.flow.is_over and not self.request.ended:
            self._finish(last)

    def _launch(self, request: _StepRequest, inputs: list[Tensor]) -> None:
        ensemble, step = self._ensemble, request.step
        self._steps[request] = None
        request.inputs = _fitted(inputs, ensemble.step_inputs[step.index])
        # A sequence that waits for a slot must not keep the one that has it from its end.
        if ensemble.gates and not request.envelope.correlation_id:
            target = request, step.model, step.version, ensemble.namespace
            ensemble.gates[step.index].enter(request, partial(ensemble.gateway.submit, *target))
        else:
            ensemble.gateway.submit(request, step.model, step.version, ensemble.namespace)

    def _finish(self, outputs: list[Tensor] | None) -> None:
        ensemble, request = self._ensemble, self.request
        self._leave()
        wanted = self._plan.outputs.get((), ())
        if not ensemble.decoupled and len(outputs or ()) < len(wanted):
            missing = set(wanted).difference(tensor[0] for tensor in outputs or ())
            message = f"in ensemble '{ensemble.name}', no step gave the output(s) {sorted(missing)}"
            return request.fail(ServingError(message))
        started_ns, now_ns = request.received_ns, monotonic_ns()
        ensemble.statistics.record_batch([request], (started_ns, started_ns, now_ns, now_ns))
        return request.respond(self._response(outputs, final=True))

    def _response(self, outputs: Sequence[Tensor] | None, *, final: bool) -> Response:
        request, signature = self.request, self._ensemble.signature
        if outputs:
            outputs = signature.as_declared(_fitted(outputs, signature.outputs))
            if self.gpu.pools:
                try:
                    outputs = self.gpu.for_sink(outputs, request.device_outputs)
                except ServingError as error:
                    return Response(None, error, None, final)
        parameters = {
            "sequence_id": request.envelope.correlation_id,
            "sequence_start": bool(request.envelope.flags & SEQUENCE_START),
            "sequence_end": bool(request.envelope.flags & SEQUENCE_END),
        }
        return Response(outputs, None, parameters, final)

    def _copy(self, data: memoryview | DeviceData) -> Any:
        if isinstance(data, DeviceData):
            try:
                return self.gpu.copy(data, data.device)
            except ServingError as error:
                self.request.cancel(error)  # so nothing more is launched
                return data
        if len(data) <= INLINE_BYTES:
            return data  # it travels inside messages, so nobody can write to it
        return self._ensemble.memory.allocator.copy(data).data


def _fitted(tensors: Sequence[Tensor], specs: dict[str, TensorSpec]) -> Sequence[Tensor]:
    """Adds or drops a batch dimension of 1 between a model that batches and one that does not."""
    for name, _, shape, _ in tensors:
        if name in specs and len(shape) != len(specs[name].shape):
            return [_fitted_one(tensor, specs.get(tensor[0])) for tensor in tensors]
    return tensors


def _fitted_one(tensor: Tensor, spec: TensorSpec | None) -> Tensor:
    name, datatype, shape, data = tensor
    if spec is not None and spec.reshape is None and not spec.is_loose:
        if len(shape) + 1 == len(spec.shape) and spec.shape[0] == -1:
            shape = (1, *shape)
        elif len(shape) - 1 == len(spec.shape) and shape[:1] == (1,):
            shape = shape[1:]
    return name, datatype, shape, data
