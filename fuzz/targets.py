"""Each target takes any bytes, and raises if a parser breaks a promise.

It returns whether the input was accepted, so that a test can tell that not all are refused.
"""

from __future__ import annotations

import asyncio
import json
import math
import struct
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import hpack
import msgpack
from google.protobuf.message import DecodeError

from fuzz.rig import Rig
from stubd.base.errors import ServingError
from stubd.base.schemas import Message, service_pb
from stubd.protocols.grpc import frames
from stubd.protocols.grpc.connection import GrpcConnection
from stubd.protocols.grpc.frames import frame
from stubd.protocols.grpc.messages import is_bare_request, parse
from stubd.protocols.grpc.wire import first_tensor_offset, guess_parts, split_request
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.reading import Router
from stubd.protocols.http.routes import find_api_route
from stubd.stubs.link import Link, anonymous_segment
from stubd_shm import messages
from stubd_shm.channel import Channel
from stubd_shm.datatypes import BY_NAME
from stubd_shm.heap import FIRST_ARENA_BYTES, ZONE_BYTES
from stubd_shm.strings import count_strings, pack_strings, unpack_strings

_Request = service_pb.ModelInferRequest


def _cut(data: bytes) -> list[bytes]:
    """Into reads, at a size that follows from the content."""
    size = 1 + zlib.crc32(data) % max(len(data), 1)
    return [data[start : start + size] for start in range(0, len(data), size)]


def _plain_strings(data: bytes | memoryview) -> list[bytes] | None:
    elements, position = [], 0
    while position < len(data):
        end = position + 4 + int.from_bytes(data[position : position + 4], "little")
        if end > len(data):
            return None
        elements.append(bytes(data[position + 4 : end]))
        position = end
    return elements


def _check_accepted(rig: Rig) -> bool:
    """No model may get a tensor whose data does not fill its shape exactly."""
    for request in rig.model.accepted:
        for _, datatype, shape, data in request.inputs:
            if datatype == "BYTES":
                elements = _plain_strings(data)
                assert elements is not None
                assert len(elements) == math.prod(shape)
            else:
                assert len(data) == math.prod(shape) * BY_NAME[datatype].size
    return bool(rig.model.accepted)


def http2(rig: Rig, data: bytes) -> bool:
    """Frames after the preface. What comes back must be whole frames, with sound headers."""
    written = rig.converse(GrpcConnection, _cut(frames.PREFACE + data))
    decoder, position = hpack.Decoder(), 0
    while position < len(written):
        word, _, _ = frames.HEADER.unpack_from(written, position)
        start = position + frames.HEADER.size
        position = start + (word >> 8)
        if word & 0xFF == frames.HEADERS:
            assert word >> 8 <= frames.SMALLEST_FRAME_LIMIT
            decoder.decode(written[start:position])
    assert position == len(written)
    return _check_accepted(rig)


def _call(method: str, body: bytes, stream: int = 1) -> bytes:
    path = f"/inference.GRPCInferenceService/{method}"
    fields = {":method": "POST", ":path": path, "content-type": "application/grpc"}
    block = hpack.Encoder().encode(fields | {"grpc-encoding": "deflate"}, huffman=False)
    headers = frame(frames.HEADERS, frames.END_HEADERS, stream, block)
    return headers + frame(frames.DATA, frames.END_STREAM, stream, body)


def grpc_messages(rig: Rig, data: bytes) -> bool:
    """The body of one stream."""
    return http2(rig, _call("ModelStreamInfer", data))


def fields(rig: Rig, data: bytes) -> bool:
    """Walking the fields of a request gives what protobuf gives."""
    assert 0 <= first_tensor_offset(data) <= len(data)
    try:
        expected = _Request.FromString(data)
    except DecodeError:
        expected = None
    if (guess := guess_parts(data, len(data))) and is_bare_request(guess[0]):
        guessed = _Request.FromString(guess[0])
        guessed.id = guess[1]
        guessed.raw_input_contents.extend(guess[2])
        assert expected is not None
        assert _canonical(guessed) == _canonical(expected)
    try:
        rest, tensors = split_request(memoryview(data))
        message = parse(_Request, rest)
    except ServingError as error:
        assert expected is None or "wire type 3" in error.message  # groups, of proto2
        return False
    assert not message.raw_input_contents
    message.raw_input_contents.extend(map(bytes, tensors))
    assert expected is not None
    assert _canonical(message) == _canonical(expected)
    return True


def _canonical(message: Message) -> bytes:
    return bytes(message.SerializeToString(deterministic=True))


def binary_layout(rig: Rig, data: bytes) -> bool:
    """JSON, a newline, and binary tensors."""
    text, _, binary = data.partition(b"\n")
    head = (
        b"POST /v2/models/echo/infer HTTP/1.1\r\nContent-Length: %d\r\n"
        b"Inference-Header-Content-Length: %d\r\n\r\n" % (len(text) + len(binary), len(text))
    )
    connect = partial(HttpConnection, router=Router(find_api_route))
    written = rig.converse(connect, _cut(head + text + binary))
    assert written.startswith((b"HTTP/1.1 200", b"HTTP/1.1 400")), written
    return _check_accepted(rig)


def strings(rig: Rig, data: bytes) -> bool:
    """Reading in bulk gives what the plainest walk gives."""
    expected = _plain_strings(data)
    try:
        found = unpack_strings(data), count_strings(data)
    except ValueError:
        assert expected is None
        return False
    assert expected is not None
    assert found == (expected, len(expected))
    assert pack_strings(expected) == data
    return True


def queue_messages(rig: Rig, data: bytes) -> bool:
    """What a stub writes is read, or ends that stub. It cannot name another's memory."""
    rig.faults.clear()  # garbage is logged
    garbage, tensors = [], []
    link = Link(rig.core.memory, anonymous_segment(), lambda: garbage.append(True))
    link.handlers[messages.RESPONSE] = lambda message: tensors.extend(link.adopt(message[2], {}))
    writer = Channel(link.channel.descriptors, proxy_side=False).writer
    try:
        for piece in _cut(data):
            writer.write(piece)
            link.receive()
        places = [each[3].obj.address for each in tensors if type(each[3]) is memoryview]
        assert all(address // ZONE_BYTES == link.zone.number for address in places)
        assert len(garbage) <= 1
        return bool(tensors) and not garbage
    finally:
        tensors.clear()
        link.close()
        rig.loop.run_until_complete(asyncio.sleep(0))  # blocks are given back


class Target(NamedTuple):
    run: Callable[[Rig, bytes], bool]
    seeds: list[bytes]  # each is accepted


_WORDS = bytes(pack_strings([b"one", b"", b"three"]))
_INPUTS = [
    {"name": "A", "datatype": "INT16", "shape": [2, 1]},
    {"name": "B", "datatype": "BYTES", "shape": [3]},
]
_RAW = _Request(model_name="echo", id="1", inputs=_INPUTS, raw_input_contents=[bytes(4), _WORDS])
_TYPED = _Request(
    model_name="echo",
    inputs=[_INPUTS[0] | {"contents": {"int_contents": [1, 2]}}],
    outputs=[{"name": "A", "parameters": {"classification": {"int64_param": 1}}}],
)
_MESSAGES = [each.SerializeToString() for each in (_RAW, _TYPED)]
_FRAMED = [struct.pack(">?I", False, len(each)) + each for each in _MESSAGES]
_DEFLATED = zlib.compress(_MESSAGES[0])
_CONTROL = b"".join(
    [
        frame(frames.SETTINGS, 0, 0, frames.SETTING.pack(frames.INITIAL_WINDOW_SIZE, 20)),
        frame(frames.PING, 0, 0, bytes(8)),
        _call("ModelInfer", _FRAMED[0]),
        frame(frames.WINDOW_UPDATE, 0, 1, frames.U32.pack(30)),
        frame(frames.RST_STREAM, 0, 1, frames.U32.pack(frames.CANCEL)),
    ]
)
_LAYOUT = {
    "id": "1",
    "inputs": [
        _INPUTS[0] | {"parameters": {"binary_data_size": 4}},
        _INPUTS[1] | {"parameters": {"binary_data_size": len(_WORDS)}},
        {"name": "C", "datatype": "FP32", "shape": [2], "data": [1, 2.5]},
    ],
    "outputs": [{"name": "A", "parameters": {"binary_data": True}}, {"name": "B"}],
}
_PLACES = [b"data", (ZONE_BYTES + FIRST_ARENA_BYTES, 1 << 16, 64, 1 << 15)]

TARGETS = {
    "http2": Target(http2, [_CONTROL, _call("ModelInfer", _FRAMED[1])]),
    "grpc_messages": Target(
        grpc_messages, [b"".join(_FRAMED), struct.pack(">?I", True, len(_DEFLATED)) + _DEFLATED]
    ),
    "fields": Target(fields, _MESSAGES),
    "binary_layout": Target(
        binary_layout, [json.dumps(_LAYOUT).encode() + b"\n" + bytes(4) + _WORDS]
    ),
    "strings": Target(strings, [_WORDS, _WORDS * 200]),
    "queue_messages": Target(
        queue_messages,
        [
            msgpack.packb((messages.RESPONSE, 1, [("A", "UINT8", (4,), place)], None, None, True))
            for place in _PLACES
        ],
    ),
}
