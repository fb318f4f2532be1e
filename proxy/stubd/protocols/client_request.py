"""A request from a client: the parameters and extensions that both protocols have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from stubd.base.errors import ServingError
from stubd.inference.request import SEQUENCE_END, SEQUENCE_START, Parameters, Request, Tensor
from stubd.inference.signature import check_string_count, element_count, malformed_strings
from stubd.memory.device_data import DeviceData
from stubd.protocols.classification import classify, cost_of_classifying
from stubd.protocols.regions.cuda import CudaRegion
from stubd.protocols.regions.registry import Place, copy_in_steps
from stubd.protocols.slicing import LIGHT_COST, Steps
from stubd_shm.messages import INLINE_BYTES
from stubd_shm.strings import count_more_strings

if TYPE_CHECKING:
    from stubd.protocols.frontend import Frontend

_KINDS: dict[str, tuple[type, ...]] = {
    "sequence_id": (int, str),
    "sequence_start": (bool,),
    "sequence_end": (bool,),
    "priority": (int,),
    "timeout": (int,),
    "binary_data_output": (bool,),
    "triton_enable_empty_final_response": (bool,),
    "stubd_timings": (bool,),
}
SERVER_PARAMETERS = _KINDS.keys()
_LONGEST_SEQUENCE_ID = 128
_COST_OF_COUNTING = 128 << 10  # one step of it


class ClientRequest(Request):
    __slots__ = (
        "binary",
        "binary_by_default",
        "charged",
        "classes",
        "frontend",
        "has_counted_strings",
        "places",
        "unread",
        "wants_empty_final",
    )

    def __init__(self, frontend: Frontend) -> None:
        Request.__init__(self)
        self.frontend = frontend
        self.charged = 0  # against the bytes in flight
        self.binary_by_default = self.wants_empty_final = self.has_counted_strings = False
        self.binary: dict[str, bool] | None = None  # over HTTP, for outputs asked for by name
        self.classes: dict[str, int] | None = None  # by output
        self.places: dict[str, Place] | None = None  # by output
        self.unread: list[Steps[None]] | None = None  # the copies of large inputs from regions

    def take_parameters(self, parameters: dict[str, Any]) -> None:
        """Acts on the server's own parameters, and keeps the rest for the model."""
        rest: Parameters = {}
        for key, value in parameters.items():
            kinds = _KINDS.get(key)
            if type(value) not in (kinds or (bool, int, float, str)):
                allowed = (
                    [kind.__name__ for kind in kinds] if kinds else ["int", "float", "bool", "str"]
                )
                raise ServingError(
                    f"parameter '{key}' has invalid type. It should be {' or '.join(allowed)}."
                )
            if type(value) is int and not -(1 << 63) <= value < 1 << 64:
                raise ServingError(f"parameter '{key}' is an integer that does not fit in 64 bits")
            if kinds is not None:
                self._take_reserved(key, value)
            elif key.startswith("triton_"):
                raise ServingError(
                    f"parameter '{key}': parameter keys starting with 'triton_' are reserved for "
                    "Triton usage and should not be specified."
                )
            else:
                rest[key] = value
        if rest:
            # A forwarded header wins: a gateway may have set it, and the body is the client's.
            self.parameters = rest if self.parameters is None else rest | self.parameters

    def take_terms(self, other: ClientRequest) -> None:
        """All but its id, inputs and regions. They are shared, so none may change in place."""
        self.form = other.form
        self.parameters = other.parameters
        self.correlation_id = other.correlation_id
        self.flags = other.flags
        self.priority = other.priority
        self.timeout_us = other.timeout_us
        self.outputs = other.outputs
        self.classes = other.classes
        self.binary = other.binary
        self.binary_by_default = other.binary_by_default
        self.wants_empty_final = other.wants_empty_final

    def input_from_region(self, name: str, parameters: dict[str, Any]) -> bytes | memoryview | None:
        frontend = self.frontend
        place = frontend.regions.place(name, parameters)
        if place is None:
            return None
        self.charge(place.size)
        self.has_counted_strings = False
        region, offset, size = place
        if isinstance(region, CudaRegion):
            self.may_be_on_device = True
            return region.read(offset, size)  # type: ignore[no-any-return]
        data = region.buffer_for(size)
        if size <= INLINE_BYTES:
            region.read_into(offset, data)
        else:
            self.unread = [*(self.unread or ()), copy_in_steps(region.read_into, offset, data)]
        return data

    def is_wanted(self) -> bool:
        """Whether the client is still there to take an answer."""
        return True

    def has_strings_to_count(self) -> bool:
        return not self.has_counted_strings and any(each[1] == "BYTES" for each in self.inputs)

    def prepare_inputs(self, model_name: str) -> Steps[None]:
        """For a request that has inputs `unread`, or is large and `has_strings_to_count`."""
        unread, self.unread = self.unread, None
        for copy in unread or ():
            yield from copy
        strings = [each for each in self.inputs if each[1] == "BYTES"]
        if any(isinstance(each[3], DeviceData) for each in strings):
            return  # `Model.infer` brings them to the host, and counts them then
        for name, _, shape, data in reversed(strings):
            expected = element_count(name, shape, model_name)
            count = offset = 0
            while offset < len(data):
                if (cost := min(len(data) - offset, _COST_OF_COUNTING)) > LIGHT_COST:
                    yield cost
                try:
                    count, offset = count_more_strings(data, count, offset)
                except ValueError as error:
                    raise malformed_strings(name, model_name, error) from None
            check_string_count(name, model_name, expected, count)
        self.has_counted_strings = True

    def take_output_parameters(self, name: str, parameters: dict[str, Any]) -> None:
        count = parameters.get("classification", 0)
        if type(count) is not int or count < 0:
            raise ServingError(f"classification of output '{name}' must be a count, 0 or more")
        if count:
            self.classes = (self.classes or {}) | {name: count}
        if place := self.frontend.regions.place(name, parameters):
            if count:
                raise ServingError(
                    f"output '{name}' can't set both 'shared_memory_region' and 'classification'"
                )
            self.places = (self.places or {}) | {name: place}
            self.device_outputs = [
                output
                for output, each in self.places.items()
                if isinstance(each.region, CudaRegion)
            ]

    def as_asked(self, outputs: Sequence[Tensor]) -> Steps[Sequence[Tensor]]:
        """Classifies outputs, and writes them to regions: such a one is left with no data."""
        if self.classes is None and self.places is None:
            return outputs
        assert self.model is not None
        finished = []
        for tensor in outputs:
            name = tensor[0]
            if self.classes and name in self.classes:
                labels, batched = self.model.labels.get(name, ()), self.model.signature.max_rows > 0
                count, scores = self.classes[name], (*tensor[:3], memoryview(tensor[3]))
                cost = cost_of_classifying(tensor, count, batched)
                tensor = yield from self.frontend.converter.convert(
                    cost, self.is_wanted, classify, scores, count, labels, batched
                )
            elif self.places and name in self.places:
                yield from self.places[name].write(name, tensor[3])
                tensor = *tensor[:3], b""
            finished.append(tensor)
        return finished

    def charge(self, size: int) -> None:
        self.frontend.budget.charge(size)
        self.charged += size

    def _take_reserved(self, key: str, value: Any) -> None:
        if type(value) is int and value < 0:
            raise ServingError(f"parameter '{key}' must not be negative, but is {value}")
        if key == "sequence_id":
            if type(value) is str and len(value) > _LONGEST_SEQUENCE_ID:
                raise ServingError(f"sequence_id is longer than {_LONGEST_SEQUENCE_ID} characters")
            self.correlation_id = value
        elif key == "sequence_start":
            self.flags |= SEQUENCE_START * value
        elif key == "sequence_end":
            self.flags |= SEQUENCE_END * value
        elif key == "priority":
            self.priority = value
        elif key == "timeout":
            self.timeout_us = value
        elif key == "binary_data_output":
            self.binary_by_default = value
        elif key == "triton_enable_empty_final_response":
            self.wants_empty_final = value
        elif value:
            self._ask_for_timings()

    def _ask_for_timings(self) -> None:
        settings = self.frontend.settings
        if "statistics" in settings.http_restricted_api | settings.grpc_restricted_protocol:
            raise ServingError("stubd_timings is off, since this server restricts its statistics")
        self.frontend.services.tracer.time(self)
