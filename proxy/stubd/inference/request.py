"""A request and its responses, as every protocol, scheduler and model sees them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.inference.envelope import PLAIN, Envelope, Parameters
from stubd_shm.codes import Code
from stubd_shm.messages import RESPONSE_OVERHEAD_BYTES, DeviceOutputs

if TYPE_CHECKING:
    from stubd.inference.gateway import ModelInfo
    from stubd.inference.model import Model

# Name, datatype, shape and data. A plain tuple, because it is then its own form in a message.
# A memoryview of a heap block keeps that block alive, and is handed on without a copy.
# Where a request's `may_be_on_device` or `device_outputs` allows, data may be a DeviceData.
Tensor = tuple[str, str, tuple[int, ...], bytes | memoryview]

_next_key = itertools.count(1).__next__
_NO_BLOCKS: Mapping[tuple[int, int], memoryview] = {}


class Response:
    """One response. `outputs` is None in an error, and in a final flag that comes by itself."""

    __slots__ = ("error", "final", "outputs", "parameters")

    def __init__(
        self,
        outputs: Sequence[Tensor] | None,
        error: ServingError | None = None,
        parameters: Parameters | None = None,
        final: bool = True,
    ) -> None:
        self.outputs = outputs
        self.error = error
        self.parameters = parameters
        self.final = final

    @property
    def size(self) -> int:
        return RESPONSE_OVERHEAD_BYTES + sum(len(tensor[3]) for tensor in self.outputs or ())


class Holder(Protocol):
    """Whatever has a request at the moment: a queue, a stub, an ensemble."""

    def withdraw(self, request: Request) -> None:
        """Stops work on a request that has just been cancelled."""

    def is_stuck(self, request: Request, stuck: Container[Any]) -> bool:
        """Whether the request can never end, if the `stuck` stubs and running requests never do."""


class Request:
    """One inference request. Its sender subclasses this, and gets the responses in `deliver`."""

    __slots__ = (
        "batch_shape",
        "blocks",
        "deadline_ns",
        "device_outputs",
        "ended",
        "envelope",
        "extra_inputs",
        "failed",
        "fingerprints",
        "form",
        "from_model",
        "held_bytes",
        "holder",
        "id",
        "inputs",
        "keeps_inputs",
        "key",
        "level",
        "may_be_on_device",
        "model",
        "packed",
        "received_ns",
        "rows",
        "sample",
        "served_by",
        "sink",
        "trace",
    )

    is_step = False  # of an ensemble
    is_from_warm_up = False  # so it waits for a model that anybody is loading
    refusal_of_streams = ""  # for a request that takes only one response: the error, with {name}
    has_counted_strings = False  # its BYTES inputs are known to fill their shapes
    checked_revision = 0  # of the model whose signature a `packed` request is known to fit

    def __init__(self) -> None:
        # What was asked.
        self.id = ""
        self.inputs: Sequence[Tensor] = ()
        self.envelope: Envelope = PLAIN
        self.deadline_ns = 0  # on CLOCK_MONOTONIC, when its client stops waiting; 0 for never
        self.from_model = False  # whether some model's `execute` is waiting for it
        self.may_be_on_device = False  # its inputs
        self.device_outputs: DeviceOutputs = ()
        self.trace: Any = None
        # Its record for a stub, if a front end has packed that, and the blocks which that names.
        # Reading `id` or `inputs` unpacks the record, and sets this to None.
        self.packed: bytes | None = None
        self.blocks: Mapping[tuple[int, int], memoryview] = _NO_BLOCKS
        self.form = ""  # if set, equal only where `form_of` is: it spares working that out

        # How it is getting on.
        self.key = _next_key()
        self.model: ModelInfo | None = None  # once the gateway has found it
        self.served_by: Model | None = None  # once that has accepted it; not for protocols
        self.holder: Holder | None = None
        self.rows = 1
        self.received_ns = self.held_bytes = self.level = 0  # `level` is its priority in a queue
        self.batch_shape: object = None
        self.extra_inputs: list[Tensor] | None = None  # the scheduler's: controls, state
        self.sample = 0  # of the inputs as they arrived; quarantine.py has these two
        self.fingerprints: tuple[int, ...] = ()
        self.keeps_inputs = False  # the model gets copies, so that the request can run again
        self.ended = self.failed = False
        # A layer that must see responses first puts itself here, and passes them on.
        self.sink: Callable[[Any, Response], None] = type(self).deliver

    def deliver(self, response: Response) -> None:
        raise NotImplementedError

    @property
    def was_accepted(self) -> bool:
        """False if the request was refused: there is no such model, or the inputs do not fit."""
        return bool(self.received_ns)

    def as_record(self, key: int, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """The request as an EXECUTE message has it (stubd_shm/messages.py)."""
        asked, extras = self.envelope, None
        if (
            asked.parameters
            or asked.correlation_id
            or asked.flags
            or asked.timeout_us
            or self.trace
        ):
            context = self.trace and self.trace.context
            extras = asked.correlation_id, asked.flags, asked.timeout_us, asked.parameters, context
        return key, self.id, tensors, asked.outputs, extras, self.device_outputs

    def check_can_take(self, model: ModelInfo) -> None:
        """Raises if the model may give several responses, and the request takes only one."""
        if model.decoupled and self.refusal_of_streams:
            raise ServingError(self.refusal_of_streams.format(name=model.name), Code.UNSUPPORTED)

    def backlog(self) -> int:
        """Bytes of responses that have been delivered but that the receiver has not yet read."""
        return 0

    def serves(self, other: Request) -> bool:
        """Whether this is the other request, or a call or step that the other led to."""
        return self is other

    def is_throttled(self) -> bool:
        """Whether a stream's sender should wait for the models that consume its responses."""
        return False

    def headers(self) -> Mapping[bytes, bytes]:
        """The headers that a client sent with the request, by name in lower case."""
        return {}

    def respond(self, response: Response) -> None:
        """Passes a response on. A request has one ending: whatever follows it is dropped."""
        if self.ended:
            return
        if response.final:
            self.ended = True
            self.holder = None
            if self.served_by is not None:
                self.served_by.conclude(self, response)
        elif response.error is not None:
            self.failed = True
        try:
            self.sink(self, response)
        except Exception as fault:  # the receiver is still owed an ending, and the sender no blame
            error = as_serving_error(fault)
            if not self.ended:
                self.cancel(error)
            elif response.error is None:
                self.sink, self.ended, self.served_by = type(self).deliver, False, None
                self.fail(error)

    def fail(self, error: ServingError) -> None:
        self.respond(Response(None, error))

    def cancel(self, error: ServingError | None = None) -> None:
        """Ends the request now, and tells whoever is working on it."""
        holder = self.holder
        self.fail(error or ServingError("Request was cancelled", Code.CANCELLED))
        if holder is not None:
            holder.withdraw(self)


def fail_all(requests: Iterable[Request], error: ServingError) -> None:
    for request in list(requests):
        request.fail(error)
