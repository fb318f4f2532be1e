"""Encodes the inference requests that go to Triton, and decodes its responses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from stubd.base.schemas import Message, service_pb
from stubd.inference.envelope import SEQUENCE_END, SEQUENCE_START, Envelope, Parameters
from stubd.inference.request import Request
from stubd.protocols.grpc.messages import parse, plain_parameters, set_parameter
from stubd.protocols.grpc.rpc import Bytes
from stubd.protocols.grpc.wire import split_request, varint
from stubd_shm.messages import INLINE_BYTES

_ID_TAG, _RAW_INPUT_TAG = b"\x1a", b"\x3a"  # in ModelInferRequest
_RAW_OUTPUT_CONTENTS = 6  # its field in ModelInferResponse

Extras = tuple[tuple[str, Any], ...]  # a tensor's parameters


def in_region(name: str, size: int) -> Extras:
    return ("shared_memory_region", name), ("shared_memory_byte_size", size)


def request_parts(
    target: bytes,
    request: Request,
    request_id: str,
    placed: Mapping[str, Extras],
    outputs: Mapping[str, Extras],
) -> list[Bytes]:
    """A ModelInferRequest in parts. `target` is its start, and `placed` has inputs in regions."""
    inputs = tuple([(*tensor[:3], placed.get(tensor[0], ())) for tensor in request.inputs])
    parts: list[Bytes] = [target, _layout(inputs, tuple(outputs.items()))]
    envelope = request.envelope
    if envelope.parameters or envelope.correlation_id or envelope.priority or envelope.timeout_us:
        parts.append(_parameters(envelope))
    if request_id:
        encoded = request_id.encode()
        parts.append(_ID_TAG + varint(len(encoded)) + encoded)
    for name, _, _, data in request.inputs:
        if name not in placed:
            parts += _RAW_INPUT_TAG + varint(len(data)), data
    return parts


def request_start(name: str, version: str, *, streams: bool) -> bytes:
    message = service_pb.ModelInferRequest(model_name=name, model_version=version)
    if streams:
        message.model_version = version and f"0{version}"  # see `is_flag_alone`
        message.parameters["triton_enable_empty_final_response"].bool_param = True
    return bytes(message.SerializeToString())


def is_flag_alone(reply: Message) -> bool:
    """Tells a final flag that comes by itself from a last response that has no tensors.

    In the flag, Triton repeats the version as the request spelt it: here "" or, say, "03". In a
    response it writes the version that ran, "3".
    """
    version = reply.model_version
    return not reply.outputs and (not version or (version[0] == "0" and version != "0"))


def parse_response(data: Bytes) -> tuple[Message, Sequence[Bytes]]:
    """Returns a response and its raw tensors. A large response's tensors are not copied."""
    if len(data) <= INLINE_BYTES:
        message = parse(service_pb.ModelInferResponse, data)
        return message, message.raw_output_contents
    rest, tensors = split_request(data, _RAW_OUTPUT_CONTENTS)
    return parse(service_pb.ModelInferResponse, rest), tensors


def response_parameters(message: Message) -> dict[str, Any]:
    parameters = plain_parameters(message.parameters).items()
    return {key: value for key, value in parameters if value is not None}


@lru_cache(1024)
def _layout(
    inputs: tuple[tuple[str, str, tuple[int, ...], Extras], ...],
    outputs: tuple[tuple[str, Extras], ...],
) -> bytes:
    message = service_pb.ModelInferRequest()
    for name, datatype, shape, extras in inputs:
        _fill(message.inputs.add(name=name, datatype=datatype, shape=shape), dict(extras))
    for name, extras in outputs:
        _fill(message.outputs.add(name=name), dict(extras))
    return bytes(message.SerializeToString())


def _parameters(envelope: Envelope) -> bytes:
    parameters = dict(envelope.parameters or {})
    if envelope.correlation_id:
        parameters["sequence_id"] = envelope.correlation_id
        parameters["sequence_start"] = bool(envelope.flags & SEQUENCE_START)
        parameters["sequence_end"] = bool(envelope.flags & SEQUENCE_END)
    if envelope.priority:
        parameters["priority"] = envelope.priority
    if envelope.timeout_us:
        parameters["timeout"] = envelope.timeout_us
    message = service_pb.ModelInferRequest()
    _fill(message, parameters)
    return bytes(message.SerializeToString())


def _fill(message: Message, parameters: Parameters) -> None:
    for key, value in parameters.items():
        set_parameter(message.parameters[key], value)
