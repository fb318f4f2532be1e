"""A request from a client: the parameters and extensions that both protocols have in common."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from stubd.base.errors import ServingError
from stubd.inference.envelope import Parameters
from stubd.inference.gateway import ModelInfo
from stubd.inference.request import Request, Tensor
from stubd.inference.signature import check_string_count, element_count, malformed_strings
from stubd.memory.device_data import DeviceData
from stubd.protocols.classification import classify, cost_of_classifying
from stubd.protocols.frontend import Frontend
from stubd.protocols.parameters import Fields
from stubd.protocols.regions.cuda import CudaRegion
from stubd.protocols.regions.registry import Place, copy_in_steps
from stubd.protocols.slicing import LIGHT_COST, Steps
from stubd_shm.messages import INLINE_BYTES
from stubd_shm.strings import count_more_strings

_COST_OF_COUNTING = 128 << 10  # one step of it


class ClientRequest(Request):
    """A protocol reads its bytes into a subclass of this, and then calls `submit`."""

    __slots__ = (
        "charged",
        "frontend",
        "has_counted_strings",
        "model_name",
        "model_version",
        "places",
        "unread",
    )

    def __init__(self, frontend: Frontend, model_name: str = "", model_version: str = "") -> None:
        Request.__init__(self)
        self.frontend = frontend
        self.model_name, self.model_version = model_name, model_version  # as the client gave them
        self.charged = 0  # against the bytes in flight
        self.has_counted_strings = False
        self.places: dict[str, Place] | None = None  # by output
        self.unread: list[Steps[None]] | None = None  # the copies of large inputs from regions

    def look_up_model(self) -> ModelInfo | None:
        """Describes the model, or raises if it cannot take the request. None: it is loading."""
        model = self.frontend.model_to_run(self.model_name, self.model_version)
        if model is not None and model.decoupled:
            self.check_can_take(model)
        return model

    def submit(self, forwarded: Parameters | None = None) -> None:
        """Sends the request to its model. `forwarded` headers win over its own parameters."""
        # A reverse proxy may have set the headers, and a client must not override it.
        if forwarded:
            parameters = {**(self.envelope.parameters or {}), **forwarded}
            self.envelope = self.envelope._replace(parameters=parameters)
        self.frontend.gateway.submit(self, self.model_name, self.model_version)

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

    def prepare_inputs(self) -> Steps[None]:
        """Copies the `unread` inputs from their regions, and counts the strings of BYTES inputs."""
        unread, self.unread, model_name = self.unread, None, self.model_name
        for copy in unread or ():
            yield from copy
        strings = [each for each in self.inputs if each[1] == "BYTES"]
        if any(isinstance(each[3], DeviceData) for each in strings):
            return  # the gateway brings them to the host, and the signature's check counts them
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

    def read_output_parameters(self, name: str, parameters: dict[str, Any], fields: Fields) -> None:
        count = parameters.get("classification", 0)
        if type(count) is not int or count < 0:
            raise ServingError(f"classification of output '{name}' must be a count, 0 or more")
        if count:
            fields.setdefault("classes", {})[name] = min(count, sys.maxsize)  # to fit in a message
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
        """Classifies outputs or writes them to regions. An output in a region keeps no data."""
        classes = self.envelope.classes
        if classes is None and self.places is None:
            return outputs
        assert self.model is not None
        finished = []
        for tensor in outputs:
            name = tensor[0]
            if classes and name in classes:
                labels, batched = self.model.labels.get(name, ()), self.model.signature.max_rows > 0
                count, scores = classes[name], (*tensor[:3], memoryview(tensor[3]))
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
