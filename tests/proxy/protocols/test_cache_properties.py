"""Any request reaches its model the same with every cache warm as with every cache empty."""

import json
import random
import sys
from collections.abc import Mapping
from functools import partial

import hpack
import pytest
from tritonclient.grpc import service_pb2

from fuzz.rig import Rig
from stubd.base.memo import Memo
from stubd.inference.envelope import PLAIN, Envelope
from stubd.protocols.decode_cache import Decoded
from stubd.protocols.frontend import Frontend
from stubd.protocols.grpc.connection import GrpcConnection
from stubd.protocols.grpc.header_blocks import BlockDecoder
from stubd.protocols.grpc.messages import set_parameter
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.reading import Router
from stubd.protocols.http.routes import find_api_route
from stubd.protocols.parameters import SERVER_PARAMETERS
from tests.support.http2 import DATA, END_HEADERS, END_STREAM, HEADERS, PREFACE, frame
from tests.support.wire import SERVICE, framed, http_head

REQUESTS = 150
SAMPLES = {bool: [True, False], int: [0, 1, 7], str: ["", "1", "seven"]}
# Values that are equal in Python, such as 1, 1.0 and True, must not be taken for each other.
PARAMETERS = {"mode": [1, 1.0, True, "1", 0.0, -0.0], "id": ["inner"]} | {
    name: [value for kind in kinds for value in SAMPLES[kind]]
    for name, (_, kinds) in SERVER_PARAMETERS.items()
}
OUTPUT_PARAMETERS = [{}, {"binary_data": True}, {"binary_data": False}, {"classification": 1}]


def some(rng, choices):
    return rng.sample(choices, rng.randint(0, 2))


# A request is one choice for each of these. Its data is drawn anew every time.
CHOICES = {
    "id": lambda rng: rng.choice(["", "a", "b", 'quo"te', "naïve", ":", "x" * 200]),
    "parameters": lambda rng: {
        name: rng.choice(PARAMETERS[name]) for name in some(rng, list(PARAMETERS))
    },
    "inputs": lambda rng: [
        (name, rng.choice(["UINT8", "INT8", "BYTES"]), rng.choice([[1], [2], [2, 1], [1, 2]]))
        for name in rng.sample(["A", "B", "text:0"], rng.randint(1, 3))
    ],
    "outputs": lambda rng: {name: rng.choice(OUTPUT_PARAMETERS) for name in some(rng, "AB")},
    "headers": lambda rng: {name: rng.choice("12") for name in some(rng, ["mode", "user", "x"])},
    "raw_inputs": lambda rng: rng.choice([3, 3, 3, 1, 0]),  # the others are JSON, or typed
    "is_id_first": lambda rng: rng.random() < 0.8,
    "surplus": lambda rng: rng.choice([b""] * 15 + [b"\1"]),  # it makes the request invalid
}


def requests_from(rng):
    """New requests, repeats of earlier ones, and repeats that differ in one choice."""
    history = []
    for _ in range(REQUESTS):
        if not history or rng.random() < 0.1:
            request = {name: choose(rng) for name, choose in CHOICES.items()}
        else:
            request = dict(rng.choice(history[-4:]))
            for name in rng.sample(list(CHOICES), rng.choice([0, 0, 1])):
                request[name] = CHOICES[name](rng)
        history.append(request)
        yield request


def draw_data(rng, datatype, shape):
    """A tensor's values, and its bytes. 58 and ":" are the tag of a raw tensor in protobuf."""
    count = max(shape)
    if datatype != "BYTES":
        values = rng.choices([0, 1, 58, 127], k=count)
        return values, bytes(values)
    values = rng.choices(["", "a", ":", ":" * 58, "z" * 20_000], [9, 9, 9, 3, 1], k=count)
    return values, b"".join(len(each).to_bytes(4, "little") + each.encode() for each in values)


def as_http(rng, request):
    entries, binary = [], b""
    for index, (name, datatype, shape) in enumerate(request["inputs"]):
        values, data = draw_data(rng, datatype, shape)
        entries.append({"name": name, "datatype": datatype, "shape": shape})
        if index < request["raw_inputs"]:
            entries[-1]["parameters"] = {"binary_data_size": len(data)}
            binary += data
        else:
            entries[-1]["data"] = values
    outputs = [{"name": name, "parameters": each} for name, each in request["outputs"].items()]
    document = {"parameters": request["parameters"], "inputs": entries, "outputs": outputs}
    identity = {"id": request["id"]} if request["id"] else {}
    text = json.dumps(identity | document if request["is_id_first"] else document | identity)
    body = text.encode() + binary + request["surplus"]
    fields = request["headers"] | {"Content-Length": len(body)}
    if request["raw_inputs"]:
        fields["Inference-Header-Content-Length"] = len(text)
    return http_head(*(f"{name}: {value}" for name, value in fields.items()), model="echo") + body


def as_grpc(rng, request):
    message = service_pb2.ModelInferRequest(model_name="echo")
    for name, value in request["parameters"].items():
        set_parameter(message.parameters[name], value)
    for name, datatype, shape in request["inputs"]:
        values, data = draw_data(rng, datatype, shape)
        contents = message.inputs.add(name=name, datatype=datatype, shape=shape).contents
        if request["raw_inputs"]:
            message.raw_input_contents.append(data)
        elif datatype == "BYTES":
            contents.bytes_contents.extend(each[:100].encode() for each in values)
        else:
            (contents.int_contents if datatype == "INT8" else contents.uint_contents).extend(values)
    if request["surplus"]:
        message.raw_input_contents.append(request["surplus"])
    for name, parameters in request["outputs"].items():
        output = message.outputs.add(name=name)
        for key, value in parameters.items():
            set_parameter(output.parameters[key], value)
    # Protobuf messages merge when they are put end to end, so an id may come last.
    last = service_pb2.ModelInferRequest()
    (message if request["is_id_first"] else last).id = request["id"]
    wire = message.SerializeToString(deterministic=True) + last.SerializeToString()
    return request["headers"], framed(wire)


def send_http(rig, requests):
    rig.converse(partial(HttpConnection, router=Router(find_api_route)), requests)


def send_grpc(rig, requests):
    encoder, reads = hpack.Encoder(), [PREFACE]
    fields = {":method": "POST", ":path": SERVICE + "ModelInfer"}
    fields["content-type"] = "application/grpc"
    for number, (headers, message) in enumerate(requests):
        stream = 2 * number + 1
        if number % 20 == 0:  # so that equal blocks come to mean different headers
            encoder.header_table_size = 0
            encoder.header_table_size = 4096
        opening = frame(HEADERS, END_HEADERS, stream, encoder.encode(fields | headers))
        reads.append(opening + frame(DATA, END_STREAM, stream, message))
    rig.converse(GrpcConnection, reads)


PROTOCOLS = {"http": (as_http, send_http), "grpc": (as_grpc, send_grpc)}


@pytest.fixture
def rig():
    rig = Rig()
    settings = rig.frontend.settings
    settings.http_header_forward_pattern = settings.grpc_header_forward_pattern = "^(mode|user)$"
    yield rig
    rig.shut_down()


def empty_caches(rig):
    """Empties the caches of the front end and the model. A new connection brings empty ones."""

    async def new_frontend():
        return Frontend(rig.frontend.settings, rig.core.gateway, rig.core.memory, rig.core.regions)

    rig.frontend = rig.loop.run_until_complete(new_frontend())
    for value in vars(rig.model.info.signature).values():
        if isinstance(value, Memo):
            value.clear()
    for name in [name for name in sys.modules if name.startswith("stubd.protocols")]:
        for value in vars(sys.modules[name]).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()


def seen_by_model(rig):
    """Each request's id, whole envelope and inputs. `repr` tells 1 from 1.0 and True."""
    return [
        (
            request.id,
            {
                field: repr(sorted(value.items()) if isinstance(value, Mapping) else value)
                for field, value in request.envelope._asdict().items()
            },
            [(*tensor[:3], bytes(tensor[3])) for tensor in request.inputs],
        )
        for request in rig.model.accepted
    ]


def decode_warm_and_cold(rig, protocol, seed):
    rng, (encode, send) = random.Random(seed), PROTOCOLS[protocol]
    requests = [encode(rng, request) for request in requests_from(rng)]
    send(rig, requests)
    warm, cold = seen_by_model(rig), []
    for request in requests:
        empty_caches(rig)
        send(rig, [request])
        cold += seen_by_model(rig)
    # Sorted, because a large gRPC call is read in steps, and smaller ones may overtake it.
    return sorted(warm, key=repr), sorted(cold, key=repr)


@pytest.mark.parametrize("seed", range(5))
def test_a_request_decodes_the_same_with_warm_and_empty_caches(rig, protocol, seed):
    warm, cold = decode_warm_and_cold(rig, protocol, seed)
    assert len(cold) > REQUESTS // 3
    assert warm == cold


# The rest shows that the comparison finds a cache that is broken.


def is_noticed(rig, protocol):
    results = (decode_warm_and_cold(rig, protocol, seed) for seed in range(5))
    return any(warm != cold for warm, cold in results)


@pytest.mark.parametrize("field", Envelope._fields)
def test_a_decode_cache_that_drops_any_field_is_noticed(rig, monkeypatch, field):
    fill = Decoded.fill

    def fill_but_one(decoded, request, data):
        fill(decoded, request, data)
        request.envelope = request.envelope._replace(**{field: getattr(PLAIN, field)})

    monkeypatch.setattr(Decoded, "fill", fill_but_one)
    assert is_noticed(rig, "http" if field == "binary" else "grpc")  # only HTTP has `binary`


def test_header_blocks_that_outlive_their_table_are_noticed(rig, monkeypatch):
    decode = BlockDecoder.decode

    def decode_and_forget_nothing(decoder, block):
        known = dict(decoder.known)
        meaning = decode(decoder, block)
        decoder.known.update(known)
        return meaning

    monkeypatch.setattr(BlockDecoder, "decode", decode_and_forget_nothing)
    assert is_noticed(rig, "grpc")
