"""A request's spans. Only this module imports OpenTelemetry.

InferRequest            the client's request
  MODEL                 one for each model that it reaches
    queue, compute      one pair for each time that it is executed
    OTHER_MODEL         a call (BLS), or a step of an ensemble
"""

from __future__ import annotations

import time

import orjson
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Span, SpanKind, StatusCode, get_current_span, set_span_in_context
from opentelemetry.trace import Tracer as SpanMaker
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from stubd.base.errors import ServingError
from stubd.base.version import __version__
from stubd.inference.request import Request, Response
from stubd.inference.statistics import Times
from stubd.tracing.following import Followed
from stubd.tracing.options import TraceOptions
from stubd.tracing.sampling import Sampler

_W3C = TraceContextTextMapPropagator()
_COMPUTE_EVENTS = ("COMPUTE_START", "COMPUTE_INPUT_END", "COMPUTE_OUTPUT_START", "COMPUTE_END")
_LONGEST_TEXT = 1000  # of an id or an error: spans wait in memory, thousands at a time


class Spans:
    def __init__(self, options: TraceOptions, sampler: Sampler) -> None:
        try:
            processor = BatchSpanProcessor(OTLPSpanExporter(options.url), **options.batching)
        except ValueError as error:
            raise ServingError(f"--trace-config opentelemetry: {error}") from None
        # Searches that were saved for Triton look for this name.
        default = {SERVICE_NAME: "triton-inference-server"}
        from_environment = OTELResourceDetector().detect().attributes
        resource = Resource.create({**default, **from_environment, **options.resource})
        self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        self._provider.add_span_processor(processor)
        self._maker = self._provider.get_tracer("stubd", __version__)
        self._sampler = sampler

    def follow(self, request: Request) -> Trace | None:
        """Starts a trace, if this request is to have one."""
        assert request.model is not None
        parent = self._sample(request.model.name, request)
        return None if parent is None else Trace(self._maker, request, parent, is_root=True)

    def close(self) -> None:
        """Sends the spans that are still waiting."""
        self._provider.shutdown()

    def _sample(self, model: str, request: Request) -> Context | None:
        # A call or a step is traced only as part of the request that caused it.
        if (
            request.from_model
            or request.is_step
            or not self._sampler.settings(model)["trace_level"]
        ):
            return None
        headers, keys = request.headers(), (b"traceparent", b"tracestate")
        given = {key.decode(): headers[key].decode("latin-1") for key in keys if key in headers}
        parent = _W3C.extract(given)
        is_asked_for = get_current_span(parent).get_span_context().trace_flags.sampled
        return parent if is_asked_for or self._sampler.takes_next(model) else None


class Trace(Followed):
    def __init__(
        self, maker: SpanMaker, request: Request, parent: Context, *, is_root: bool
    ) -> None:
        super().__init__(request)
        model = request.model
        assert model is not None
        self._maker = maker
        self._to_wall_ns = time.time_ns() - time.monotonic_ns()
        started = request.received_ns + self._to_wall_ns
        self._spans: list[Span] = []  # outermost first
        for name in ["InferRequest"] * is_root + [model.name]:
            span = maker.start_span(name, parent, SpanKind.SERVER, start_time=started)
            self._spans.append(span)
            parent = set_span_in_context(span)
        span.set_attribute("triton.model_name", model.name)
        span.set_attribute("triton.model_version", model.version)
        if request.id:
            span.set_attribute("triton.request_id", request.id[:_LONGEST_TEXT])
        span.add_event("REQUEST_START", timestamp=started)
        if self._executes:
            span.add_event("QUEUE_START", timestamp=started)
        self.as_parent = parent
        headers: dict[str, str] = {}
        _W3C.inject(headers, parent)
        self.context = orjson.dumps(headers).decode()

    def follow(self, request: Request) -> Trace:
        return Trace(self._maker, request, self.as_parent, is_root=False)

    def _executed(self, queued_ns: int, times: Times) -> None:
        queued, *stamps = (each + self._to_wall_ns for each in (queued_ns, *times))
        queue = self._maker.start_span("queue", self.as_parent, start_time=queued)
        queue.end(stamps[0])
        compute = self._maker.start_span("compute", self.as_parent, start_time=stamps[0])
        for name, stamp in zip(_COMPUTE_EVENTS, stamps, strict=True):
            compute.add_event(name, timestamp=stamp)
        compute.end(stamps[-1])

    def _on_response(self, request: Request, response: Response) -> None:
        for span in self._spans if response.error is not None else ():
            span.set_status(StatusCode.ERROR, str(response.error)[:_LONGEST_TEXT])
        if not response.final:
            return self._onward(request, response)
        *roots, own = self._spans
        own.add_event("REQUEST_END", timestamp=self._now())
        own.end(self._now())
        self._onward(request, response)
        for root in roots:
            root.end(self._now())
        return None

    def _now(self) -> int:
        return time.monotonic_ns() + self._to_wall_ns
