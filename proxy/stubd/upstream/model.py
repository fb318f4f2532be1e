"""One version of a model of Triton's, as a model of this server."""

from __future__ import annotations

from collections import deque
from pathlib import Path
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig, config_pb
from stubd.config.as_json import to_dict
from stubd.inference.model import Model
from stubd.inference.request import Request, Response
from stubd.inference.signature import Signature
from stubd.upstream import codec
from stubd.upstream.sharing.large_outputs import LargeOutputs
from stubd.upstream.streams import StreamCall
from stubd.upstream.unary import UnaryCall

if TYPE_CHECKING:
    from stubd.upstream.connection import Upstream
    from stubd.upstream.latest import LatestVersion

_QUICK_CALL_NS = 600_000  # an answer that will come within this is polled for


class _Unchecked(Signature):
    """The signature of a model with TensorRT's shape tensors, which only Triton can check."""

    def check(self, request: Request) -> None:
        pass


class UpstreamModel(Model):
    may_be_cached = False  # Triton has its own cache, and gives no sign of new weights

    def __init__(
        self, upstream: Upstream, latest: LatestVersion, version: int, config: ModelConfig
    ) -> None:
        super().__init__(latest.name, version, Path())
        self.upstream, self.latest = upstream, latest
        self.streams, self._waiting = latest.streams, latest.waiting
        self._last_call_ns = 0
        self._requests: set[Request] = set()
        self.configure(config)
        upstream.add_layers(self)

    def configure(self, config: ModelConfig) -> None:
        self.config, self.labels = config, {}
        self.decoupled = config.model_transaction_policy.decoupled
        self.target = codec.request_start(self.name, self.version_text, streams=self.decoupled)
        as_sent = config_pb.ModelConfig()
        as_sent.CopyFrom(config)
        for tensor in *as_sent.input, *as_sent.output:
            tensor.ClearField("reshape")  # Triton applies it
        has_shapes = any(tensor.is_shape_tensor for tensor in config.input)
        self.signature = (_Unchecked if has_shapes else Signature)(as_sent)
        self.large_outputs = LargeOutputs(config)
        # Streams use no regions, and Triton's cache takes only tensors that are on the host.
        self.takes_device_inputs = self.upstream.settings.upstream_shm and not (
            self.decoupled or config.response_cache.enable
        )
        self.may_use_gpu = any(group.kind != group.KIND_CPU for group in config.instance_group)
        numeric = [each for each in config.output if each.data_type != config_pb.TYPE_STRING]
        self._labelled = {
            each.name for each in numeric if each.label_filename or config.platform == "ensemble"
        }
        self.revise()

    def wanted_outputs(self, request: Request) -> dict[str, codec.Extras]:
        """Leaves an output's classification to Triton where only Triton has its labels."""
        outputs: dict[str, codec.Extras] = dict.fromkeys(request.envelope.outputs or (), ())
        if self._labelled and request.envelope.classes:
            classes = dict(request.envelope.classes)
            for name in self._labelled & classes.keys():
                outputs[name] = (("classification", classes.pop(name)),)
            request.envelope = request.envelope._replace(classes=classes)
        return outputs

    def target_for(self, request: Request) -> bytes:
        return self.latest.target_for(request) if request in self.latest.requests else self.target

    def hand_over(self, request: Request, other: UpstreamModel) -> None:
        """Moves a request that is under way to the version that Triton chose for it."""
        self._requests.discard(request)
        self.in_flight -= 1
        other._requests.add(request)
        other.in_flight += 1
        request.model, request.served_by = other.info, other

    def _run(self, request: Request) -> None:
        self._requests.add(request)
        sequence = request.envelope.correlation_id
        if self.decoupled:
            return (self.streams.get(sequence) or StreamCall(self, sequence)).send(self, request)
        call = UnaryCall(self, request)
        # Triton takes calls on several threads, so two that are under way at once can swap.
        if sequence in self._waiting:
            return self._waiting[sequence].append(call)
        if sequence:
            self._waiting[sequence] = deque()
        polling = self.upstream.polling
        if self.in_flight > 1:
            polling.rest()
        elif self._last_call_ns < _QUICK_CALL_NS:
            polling.expect_soon(_QUICK_CALL_NS)
        return call.send()

    def on_call_over(self, request: Request) -> None:
        if sequence := request.envelope.correlation_id:
            if self._waiting[sequence]:
                self.upstream.loop.call_soon(self._waiting[sequence].popleft().send)
            else:
                del self._waiting[sequence]

    def conclude(self, request: Request, response: Response) -> None:
        self._requests.discard(request)
        self.latest.requests.discard(request)
        self._last_call_ns = monotonic_ns() - request.received_ns
        super().conclude(request, response)

    def problem(self) -> str | None:
        return self.upstream.problem.message if self.upstream.problem else None

    async def is_ready(self) -> bool:
        return await self.upstream.is_ready(self.name, self.version_text)

    async def read_statistics(self) -> dict[str, Any]:
        ask = self.upstream.ask("ModelStatistics", name=self.name, version=self.version_text)
        return to_dict((await ask).model_stats[0])

    def abort(self, error: ServingError) -> None:
        for request in list(self._requests):
            request.cancel(error)
