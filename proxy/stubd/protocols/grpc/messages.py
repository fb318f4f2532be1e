"""Inference requests out of protobuf, and responses into it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from google.protobuf.message import DecodeError

from stubd.base.errors import ServingError
from stubd.base.schemas import Message, service_pb
from stubd.inference.envelope import Envelope, Parameters
from stubd.inference.request import Tensor
from stubd.inference.signature import element_count, shape_text, unknown_datatype
from stubd.inference.values import pack_typed
from stubd.protocols.client_request import ClientRequest
from stubd.protocols.grpc.rpc import Bytes
from stubd.protocols.grpc.wire import before_tensors, end_of_tensors, split_request, varint
from stubd.protocols.parameters import Fields, read_parameters
from stubd_shm.datatypes import BY_NAME
from stubd_shm.messages import INLINE_BYTES

_TYPED_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}
_LONGEST_ELEMENT = 10  # bytes, as a varint
_ID_TAG, _RAW_OUTPUT_TAG = b"\x1a", b"\x32"  # in ModelInferResponse


def parse(kind: Message, data: Bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise ServingError(f"malformed {kind.DESCRIPTOR.name}: {error}") from None


def parse_request(data: Bytes) -> tuple[Message, Sequence[Bytes]]:
    """Parses a request, and lists its raw tensors. A large request's tensors are not copied."""
    if len(data) <= INLINE_BYTES:
        message = parse(service_pb.ModelInferRequest, data)
        return message, message.raw_input_contents[:]
    rest, tensors = split_request(data)
    return parse(service_pb.ModelInferRequest, rest), tensors


def unpack_contents(data: Bytes) -> tuple[bytes, list[memoryview], str | None]:
    """The same request with raw tensors for its typed `contents`, as `parse_request` splits it.

    A refusal is returned, not raised, because its answer on a stream needs the request's id.
    """
    message, raw = parse_request(data)
    tensors, refusal = [memoryview(each) for each in raw], None
    for entry in message.inputs:
        if not raw and "shared_memory_region" not in entry.parameters:
            try:
                tensors.append(memoryview(_typed_data(entry, message.model_name)))
            except ServingError as error:
                refusal = refusal or error.message
        elif entry.contents.ByteSize():
            refusal = refusal or _given_twice(entry.name, message.model_name).message
        entry.ClearField("contents")
    return message.SerializeToString(), tensors, refusal


def declared_size(start: memoryview, most_elements: Callable[[str, str], int]) -> int:
    with before_tensors(start) as fields:
        message = parse(service_pb.ModelInferRequest, bytes(fields))
    most = _LONGEST_ELEMENT * most_elements(message.model_name, message.model_version)
    return min(_size_of(message.inputs, start), most)


def _size_of(inputs: Sequence[Message], start: memoryview) -> int:
    if any(each.datatype == "BYTES" for each in inputs):
        return end_of_tensors(start)  # a shape does not say how long strings are
    sizes = ((each.shape, BY_NAME.get(each.datatype)) for each in inputs)
    return sum(abs(math.prod(shape[:32])) * datatype.size for shape, datatype in sizes if datatype)


def plain_parameters(parameters: Message) -> dict[str, Any]:
    """A map of protobuf parameters as a dict. A parameter with no value becomes None."""
    return {
        key: (field := value.WhichOneof("parameter_choice")) and getattr(value, field)
        for key, value in parameters.items()
    }


def set_parameter(parameter: Message, value: bool | int | float | str) -> None:
    is_huge = type(value) is int and value >= 1 << 63
    setattr(parameter, "uint64_param" if is_huge else _PARAMETER_FIELDS[type(value)], value)


def is_bare_request(data: bytes) -> bool:
    """Whether these are whole fields of a request, with no id or raw tensor among them."""
    try:
        message = service_pb.ModelInferRequest.FromString(data)
    except DecodeError:
        return False
    return not message.id and not message.raw_input_contents


def fill_request(request: ClientRequest, message: Message, raw: Sequence[Bytes]) -> None:
    fields: Fields = {}
    if parameters := message.parameters:
        read_parameters(plain_parameters(parameters), fields)
    inputs, used = [], 0
    for entry in message.inputs:
        name, data = entry.name, None
        if parameters := entry.parameters:
            data = request.input_from_region(name, plain_parameters(parameters))
        if entry.HasField("contents") and entry.contents.ByteSize() and (raw or data is not None):
            raise _given_twice(name, message.model_name)
        if data is None and raw:
            data = raw[used] if used < len(raw) else b""
            used += 1
        elif data is None:
            data = _typed_data(entry, message.model_name)
        inputs.append((name, entry.datatype, tuple(entry.shape), data))
    if used != len(raw):
        raise ServingError(
            f"the request for model '{message.model_name}' has {len(raw)} raw_input_contents for "
            f"{used} input(s)"
        )
    request.inputs = inputs
    if outputs := message.outputs:
        fields["outputs"] = tuple([entry.name for entry in outputs])
        for entry in outputs:
            if parameters := entry.parameters:
                request.read_output_parameters(entry.name, plain_parameters(parameters), fields)
    if fields:
        request.envelope = Envelope(**fields)


def _given_twice(name: str, model_name: str) -> ServingError:
    return ServingError(
        "contents field must not be specified when using raw_input_contents or shared memory "
        f"for '{name}' for model '{model_name}'"
    )


def _typed_data(entry: Message, model_name: str) -> Bytes:
    name, datatype = entry.name, entry.datatype
    subject = f"input '{name}' for model '{model_name}'"
    if datatype not in BY_NAME:
        raise unknown_datatype(name, datatype, model_name)
    count = element_count(name, entry.shape, model_name)
    field = _TYPED_FIELDS.get(datatype)
    values = getattr(entry.contents, field) if field else ()
    if len(values) != count:
        raise ServingError(
            f"{subject} is {datatype} of shape {shape_text(entry.shape)}, which needs {count} "
            f"element(s) in {field or 'raw_input_contents'}, but it has {len(values)}"
        )
    return pack_typed(subject, datatype, values)


def response_parts(
    model_name: str,
    version: str,
    request_id: str,
    outputs: Sequence[Tensor],
    parameters: Parameters | None,
    final: bool | None,
) -> list[Bytes]:
    """A ModelInferResponse, in parts: protobuf messages merge when they are put end to end."""
    parts: list[Bytes] = [b""]  # for the layout
    if request_id:
        encoded = request_id.encode()
        parts += _ID_TAG, varint(len(encoded)), encoded
    described = []
    for name, datatype, shape, data in outputs:
        described.append((name, datatype, shape))
        parts += _RAW_OUTPUT_TAG + varint(len(data)), data
    parts[0] = _layout(model_name, version, final, *described)
    if parameters:
        # A cache would take -0.0 for 0.0.
        encode = _parameters if float in map(type, parameters.values()) else _known_parameters
        parts.insert(0, encode(*parameters, *parameters.values()))
    return parts


@lru_cache(1024)
def _layout(
    model_name: str, version: str, final: bool | None, *outputs: tuple[str, str, tuple[int, ...]]
) -> bytes:
    """All of a response that seldom changes. Building it takes as long as the rest of a request."""
    response = service_pb.ModelInferResponse(model_name=model_name, model_version=version)
    if final is not None:
        response.parameters["triton_final_response"].bool_param = final
    for name, datatype, shape in outputs:
        response.outputs.add(name=name, datatype=datatype, shape=shape)
    return bytes(response.SerializeToString())


def _parameters(*keys_then_values: Any) -> bytes:
    response, count = service_pb.ModelInferResponse(), len(keys_then_values) // 2
    for key, value in zip(keys_then_values[:count], keys_then_values[count:], strict=True):
        set_parameter(response.parameters[key], value)
    return bytes(response.SerializeToString())


_known_parameters = lru_cache(64, typed=True)(_parameters)
