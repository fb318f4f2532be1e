"""Whatever the bytes, our parsers refuse cleanly or agree with a reference."""

import json
import math
import random
import struct

import pytest
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from stubd.base.errors import ServingError
from stubd.protocols.grpc.messages import declared_size, is_bare_request, parse, response_parts
from stubd.protocols.grpc.wire import first_tensor_offset, guess_parts, split_request, varint
from tests.support.wire import MIRROR, http_head, raw_http

Request = service_pb2.ModelInferRequest
WIDTHS = {"BOOL": 1, "INT8": 1, "FP16": 2, "BF16": 2, "UINT32": 4, "FP64": 8}


def padded_varint(rng, number):
    """Sometimes longer than it need be, which protobuf allows up to a point."""
    encoded = bytearray(varint(number))
    for _ in range(rng.choice([0] * 12 + [1, 4, 5, 9, 10])):
        encoded[-1] |= 0x80
        encoded.append(0)
    return bytes(encoded)


def random_field(rng):
    if rng.random() < 0.4:
        entry = {"name": "IN", "datatype": "FP32", "shape": [rng.randint(-1, 4)]}
        return Request(model_name="m", inputs=[entry]).SerializeToString()
    number, kind = (
        rng.choice([7, 7, 7, 3, 40, 7 + (1 << 29)]),
        rng.choice([2] * 8 + [0, 1, 3, 4, 5]),
    )
    data = rng.randbytes(rng.choice([0, 1, 5, 200]))
    values = {0: padded_varint(rng, rng.getrandbits(64)), 1: bytes(8), 5: bytes(4)}
    values[2] = padded_varint(rng, len(data)) + data
    return padded_varint(rng, number << 3 | kind) + values.get(kind, b"")


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([0, 0, 1, 3])):
        at = rng.randint(0, len(data))
        data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
    return bytes(data)


def random_messages(seed):
    rng = random.Random(seed)
    for _ in range(3000):
        yield damaged(rng, b"".join(random_field(rng) for _ in range(rng.randint(0, 5))))


@pytest.mark.parametrize("seed", range(3))
def test_walking_the_fields_gives_what_protobuf_gives(seed):
    accepted = 0
    for data in random_messages(seed):
        try:
            expected = Request.FromString(data)
        except DecodeError:
            expected = None
        try:
            rest, tensors = split_request(memoryview(data))
            message = parse(Request, rest)
        except ServingError as error:
            assert expected is None or "wire type 3" in error.message, data  # groups, of proto2
            continue
        assert not message.raw_input_contents
        message.raw_input_contents.extend(map(bytes, tensors))
        assert message == expected, data
        accepted += 1
    assert 500 < accepted < 2500


def colon_laden_request(rng):
    """The byte that begins a raw tensor is a colon, and here so is much else."""

    def text():
        return "".join(rng.choices(":\0\1\2x", k=rng.choice([0, 1, 3, 58, 130])))

    request = Request(model_name=text(), model_version=rng.choice(["", text()]), id=text())
    for _ in range(rng.randint(0, 3)):
        request.inputs.add(name=text(), datatype="UINT8", shape=[rng.choice([1, 58])])
        request.raw_input_contents.append(text().encode())
    return request.SerializeToString()


@pytest.mark.parametrize("view", [bytes, memoryview])
def test_a_guess_whose_other_fields_parse_is_what_protobuf_reads(view):
    rng, right = random.Random(7), 0
    for _ in range(4000):
        data = damaged(rng, colon_laden_request(rng) + rng.choice([b"", b"", random_field(rng)]))
        if (guess := guess_parts(view(data), 4096)) and is_bare_request(guess[0]):
            message = Request.FromString(guess[0])
            message.id = guess[1]
            message.raw_input_contents.extend(map(bytes, guess[2]))
            assert message == Request.FromString(data), data
            right += 1
    assert right > 300


def test_any_start_of_a_message_can_be_sized_up():
    rng = random.Random(3)
    for data in random_messages(4):
        start = memoryview(data)[: rng.randint(0, len(data))]
        assert 0 <= first_tensor_offset(start) <= len(start)
        try:
            assert declared_size(start, lambda name, version: 1 << 40) >= 0
        except ServingError as error:
            assert "malformed" in error.message


def test_a_response_in_parts_is_the_message_that_protobuf_would_build():
    rng = random.Random(5)
    for _ in range(200):
        sizes = rng.choices([0, 1, 127, 128, 16383, 16384], k=rng.randint(0, 3))
        outputs = [(f"é{n}", "UINT8", (size,), rng.randbytes(size)) for n, size in enumerate(sizes)]
        request_id = "é" * rng.choice([0, 63, 64])
        field, value = rng.choice(
            [("bool", True), ("int64", 1), ("double", 1.0), ("uint64", 2**63), ("string", "1")]
        )
        parts = response_parts("m", "1", request_id, outputs, {"p": value}, None)
        assert service_pb2.ModelInferResponse.FromString(
            b"".join(parts)
        ) == service_pb2.ModelInferResponse(
            model_name="m",
            model_version="1",
            id=request_id,
            parameters={"p": {f"{field}_param": value}},
            outputs=[{"name": each[0], "datatype": each[1], "shape": each[2]} for each in outputs],
            raw_output_contents=[each[3] for each in outputs],
        )


def test_response_parameters_that_python_takes_for_equal_stay_apart():
    values = [0, False, 0.0, -0.0]
    encoded = {b"".join(response_parts("m", "1", "", [], {"p": each}, None)) for each in values}
    assert len(encoded) == len(values)


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"mirror": MIRROR})


def random_input(rng, name):
    datatype = rng.choice([*WIDTHS, "BYTES", "BYTES"])
    shape = rng.choices([0, 1, 1, 2, 3, 70], k=rng.randint(0, 2))
    if datatype == "BYTES":
        texts = [rng.randbytes(rng.randint(0, 3)) for _ in range(math.prod(shape))]
        data = b"".join(struct.pack("<I", len(text)) + text for text in texts)
    else:
        data = rng.randbytes(math.prod(shape) * WIDTHS[datatype])
    size = len(data) + rng.choice([0] * 20 + [-1, 1])
    parameters = {"binary_data_size": size}
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}, data


def is_well_formed(entries, binary):
    """The binary extension, read in the plainest way."""
    for entry in entries:
        size, end = entry["parameters"]["binary_data_size"], 0
        data, binary = binary[:size], binary[size:]
        for _ in range(math.prod(entry["shape"])):
            end += WIDTHS.get(entry["datatype"]) or 4 + int.from_bytes(
                data[end : end + 4], "little"
            )
        if not size == len(data) == end:
            return False
    return not binary


def test_binary_tensors_are_mirrored_exactly_or_refused(server):
    rng, statuses = random.Random(6), []
    with raw_http(server) as client:
        for _ in range(400):
            entries, pieces = zip(*[random_input(rng, name) for name in "ABC"], strict=True)
            binary = damaged(rng, b"".join(pieces))
            text = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True}})
            lengths = f"Inference-Header-Content-Length: {len(text)}"
            head = http_head(f"Content-Length: {len(text) + len(binary)}", lengths)
            client.send(head + text.encode() + binary)
            status, headers, body = client.reply()
            assert status == (200 if is_well_formed(entries, binary) else 400), (text, body)
            if status == 200:
                end = int(headers["Inference-Header-Content-Length"])
                assert (json.loads(body[:end])["outputs"], body[end:]) == (list(entries), binary)
            statuses.append(status)
    assert 100 < statuses.count(200) < 300


def test_any_json_value_in_any_place_is_served_or_refused(server):
    strangers = [None, True, -1, 2**64, 1.5, math.nan, "", "é", [], [[]], [None], {}, {"a": {}}]

    def variations(value):
        yield from strangers
        if isinstance(value, dict):
            for key, member in value.items():
                yield {other: each for other, each in value.items() if other != key}
                yield from (value | {key: each} for each in variations(member))
        elif isinstance(value, list):
            yield from ([each, *value[1:]] for each in variations(value[0]))

    entry = {"name": "IN", "datatype": "FP32", "shape": [1], "data": [1], "parameters": {"a": 1}}
    reserved = {"priority": 1, "timeout": 0, "sequence_id": 0, "binary_data_output": False}
    output = {"name": "IN", "parameters": {"binary_data": False, "classification": 1}}
    request = {"id": "a", "parameters": reserved | {"p": 1}, "inputs": [entry], "outputs": [output]}
    with raw_http(server) as client:
        for each in variations(request):
            body = json.dumps(each).encode()
            client.send(http_head(f"Content-Length: {len(body)}") + body)
            reply = client.reply()
            is_models_fault = b"returned output(s)" in reply.body  # it mirrored another name
            assert reply.status in (200, 400) or is_models_fault, (each, reply.body)
