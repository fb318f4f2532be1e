"""What the built-in backends share: running the requests of a batch as one call."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from stubd_shm.datatypes import BF16, BYTES
from stubd_stub.api.errors import TritonError, TritonModelException
from stubd_stub.api.logger import Logger
from stubd_stub.api.request import InferenceRequest
from stubd_stub.api.response import InferenceResponse
from stubd_stub.api.tensor import Array, DeviceTensor, Tensor, tensor_over
from stubd_stub.backends.options import BackendOptions
from stubd_stub.backends.signature import Ports, check, state_outputs
from stubd_stub.device_batches import cut_rows, join_on, on_host
from stubd_stub.dlpack import import_tensor
from stubd_stub.shared_errors import log_and_withhold

Arrays = dict[str, Any]  # NumPy arrays or, for a model with a `gpu`, also DeviceTensors
BFLOAT16 = np.dtype([("bfloat16", "u2")])  # NumPy has none; this keeps it apart from uint16


class FrameworkModel(ABC):
    """A TritonPythonModel for any framework that maps named arrays to named arrays."""

    # If `load` sets this, `run` gets all inputs but BYTES on that GPU, and may give outputs there.
    gpu: int | None = None

    @abstractmethod
    def load(self, options: BackendOptions, kind: str, device_id: int) -> Ports | None:
        """Loads the file, and returns its inputs and outputs if it declares them.

        `kind` is "CPU", "GPU", or "MODEL" for a model that names its own devices.
        """

    @abstractmethod
    def run(self, inputs: Arrays, outputs: list[str]) -> Arrays:
        """Runs the model. Returns at least the named outputs, or all if none is named."""

    def explain(self, error: Exception) -> str:
        """The framework's error as a client should see it. The log gets all of it."""
        return str(error)

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        options, kind = BackendOptions(config), args["model_instance_kind"]
        ports = self.load(options, kind, int(args["model_instance_device_id"]))
        if unread := options.unread():
            Logger.log_warn(
                f"this KIND_{kind} instance does not apply: {'; '.join(unread)}. See 'Options "
                "that are not applied' in docs/backends.md."
            )
        if ports is not None:
            check(config, ports)
        self._is_batched = config["max_batch_size"] > 0
        self._states = state_outputs(config)
        self._ragged = {each["name"] for each in config["input"] if each["allow_ragged_batch"]}
        self._per_batch = {name for each in config["batch_input"] for name in each["target_name"]}
        # A sequence's step must not run twice, and a batch input describes only the whole batch.
        self._may_run_again = "sequence_batching" not in config and not self._per_batch
        # A config has no way to say that an unbatched tensor is a scalar.
        self._scalars = {
            each["name"]
            for each in config["input"]
            if ports and ports.input[each["name"]].shape == [] and not self._is_batched
            if each["dims"] == [1]
        }

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        if len(requests) == 1:
            return self._answer(requests, requests)
        # Padding could change the answers, so requests of different shapes run apart.
        groups: dict[object, list[InferenceRequest]] = {}
        for request in requests:
            groups.setdefault(self._likeness(request), []).append(request)
        responses = {
            id(request): response
            for group in groups.values()
            for request, response in zip(group, self._answer(group, requests), strict=True)
        }
        return [responses[id(request)] for request in requests]

    def _likeness(self, request: InferenceRequest) -> object:
        if not self._is_batched:
            return id(request)
        return frozenset(
            (tensor.name(), tensor.triton_dtype(), *tensor.shape()[1:])
            for tensor in request.inputs()
            if tensor.name() not in self._ragged
        )

    def _answer(
        self, group: list[InferenceRequest], batch: list[InferenceRequest]
    ) -> list[InferenceResponse]:
        try:
            return self._run_together(group)
        except Exception as error:
            if len(group) == 1 or not self._may_run_again:
                # A batch input has values from every request of the batch, not only this group's.
                failure = self._log_failure(error, batch if self._per_batch else group)
                return [InferenceResponse(error=TritonError(failure)) for _ in group]
        # The values of one request, such as an index out of range, should not fail the others.
        return [self._answer([request], batch)[0] for request in group]

    def _log_failure(self, error: Exception, quotable: list[InferenceRequest]) -> str:
        """Returns the message for clients. The error may quote the data of any of `quotable`."""
        clients = sum(
            request._key > 0 and request._responder.has_clients  # a filler's key is negative
            for request in quotable
            if request._responder is not None
        )
        if clients > 1:
            return log_and_withhold(error, clients)
        Logger.log_error(f"{type(error).__name__}: {error}")
        return str(error) if isinstance(error, TritonModelException) else self.explain(error)

    def _run_together(self, group: list[InferenceRequest]) -> list[InferenceResponse]:
        given = [{each.name(): each for each in request.inputs()} for request in group]
        inputs = {name: self._join(name, [each[name] for each in given]) for name in given[0]}
        wanted = [name for request in group for name in request.requested_output_names()]
        outputs = self.run(inputs, list(dict.fromkeys(wanted + self._states)))
        if not self._is_batched:
            return [InferenceResponse([_whole(name, value) for name, value in outputs.items()])]
        first = next(name for name in inputs if name not in self._per_batch)
        bounds = list(accumulate((each[first]._shape[0] for each in given), initial=0))
        columns = [_rows(name, value, group, bounds) for name, value in outputs.items()]
        return [InferenceResponse([each[index] for each in columns]) for index in range(len(group))]

    def _join(self, name: str, tensors: list[Tensor]) -> Array | DeviceTensor:
        first = tensors[0]
        if name in self._ragged:
            shape: tuple[int, ...] = (sum(math.prod(each._shape) for each in tensors),)
        elif name in self._scalars:
            shape = ()
        elif len(tensors) == 1 or name in self._per_batch:
            tensors, shape = [first], first._shape
        else:
            shape = sum(each._shape[0] for each in tensors), *first._shape[1:]
        if self.gpu is None or first._datatype is BYTES:
            arrays = [_array(on_host(each)) for each in tensors]
            joined = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=None)
            return joined.reshape(shape)
        is_there = isinstance(first, DeviceTensor) and first._memory.device == self.gpu
        if is_there and len(tensors) == 1:
            return _reshaped(first, shape)
        return join_on(self.gpu, tensors, shape)


def decoded(name: str, array: Array) -> list[str]:
    """Decodes a BYTES input, for a framework whose strings are text."""
    try:
        return [element.decode() for element in array.flat]
    except UnicodeDecodeError as error:
        raise TritonModelException(f"input '{name}' must be UTF-8 text: {error}") from None


def _array(tensor: Tensor) -> Array:
    if tensor.triton_dtype() == BF16.number:
        return import_tensor(tensor)[0].view(BFLOAT16)
    return tensor.as_numpy()


def _whole(name: str, value: Array | DeviceTensor) -> Tensor:
    """An unbatched output. A scalar travels with the shape [1]."""
    if isinstance(value, DeviceTensor):
        return _reshaped(value, value._shape or (1,))
    return _tensor(name, np.atleast_1d(value))


def _rows(
    name: str, value: Array | DeviceTensor, group: list[InferenceRequest], bounds: list[int]
) -> list[Tensor]:
    """Each request's rows of a batched output."""
    shape = value._shape if isinstance(value, DeviceTensor) else value.shape
    if shape[:1] != (bounds[-1],):
        raise TritonModelException(
            f"output '{name}' has shape {list(shape)} for a batch of {bounds[-1]}. "
            "If its first dimension is not the batch, set max_batch_size to 0."
        )
    if isinstance(value, DeviceTensor):
        return cut_rows(value, group, bounds)
    return [_tensor(name, value[start:end]) for start, end in pairwise(bounds)]


def _reshaped(tensor: Any, shape: tuple[int, ...]) -> DeviceTensor:
    return DeviceTensor(tensor._name, tensor._datatype, shape, tensor._memory)


def _tensor(name: str, array: Array) -> Tensor:
    if array.dtype == BFLOAT16:
        return tensor_over(name, BF16, array.shape, np.ascontiguousarray(array).view(np.uint16))
    return Tensor(name, array)
