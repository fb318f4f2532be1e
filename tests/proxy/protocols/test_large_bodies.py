"""Bodies too large to be converted or counted on the event loop."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import RpcError

from tests.support.server import suspended
from tests.support.waiting import wait_until
from tests.support.wire import MIRROR, binary_body, call, document, infer_message, stream

INFER, GENERATE = "/v2/models/mirror/infer", "/v2/models/mirror/generate"
COUNT = 600_000
NUMBERS = list(range(COUNT))
WORDS = struct.pack("<I1s", 1, b"x") * COUNT


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"mirror": MIRROR})


def converters(server):
    def have_started():
        server.post(GENERATE, {"IN": NUMBERS})
        return len(server.converters()) == len(server.socket_owners())

    wait_until(have_started, "each process that has sockets to start its converter")
    return server.converters()


def test_large_json_and_binary_tensors_keep_their_places(server):
    def binary(name):
        size = {"binary_data_size": 2}
        return {"name": name, "datatype": "UINT8", "shape": [2], "parameters": size}

    inputs = [binary("A"), *document(NUMBERS)["inputs"], binary("B")]
    outputs = [{"name": "A"}, {"name": "IN"}, {"name": "B", "parameters": {"binary_data": True}}]
    text = json.dumps({"inputs": inputs, "outputs": outputs}).encode()
    field = "Inference-Header-Content-Length"
    reply = server.post(INFER, data=text + b"\1\2\3\4", headers={field: str(len(text))})
    size = int(reply.headers[field])
    found = {each["name"]: each.get("data") for each in json.loads(reply.content[:size])["outputs"]}
    assert found == {"A": [1, 2], "IN": NUMBERS, "B": None}
    assert reply.content[size:] == b"\3\4"


def test_generate_takes_and_gives_large_json(server):
    answer = server.post(GENERATE, {"IN": NUMBERS, "ONE": 7, "id": "a"}).json()
    assert (answer["IN"], answer["ONE"], answer["id"]) == (NUMBERS, 7, "a")


@pytest.mark.parametrize(
    "faulty",
    [
        document([1, "x"]),
        document([1, 2], shape=[3]),
        document([300], "INT8"),
        document([1], "NOTHING"),
        document([1], shape=["1"]),
        document([1], id=5),
        {"inputs": [document()["inputs"][0] | {"parameters": {"binary_data_size": 4}}]},
        {"inputs": [document()["inputs"][0] | {"parameters": {"shared_memory_region": "r"}}]},
        {"inputs": 5},
    ],
)
def test_a_fault_gets_the_same_error_at_any_size(server, faulty):
    small = server.post(INFER, faulty)
    large = server.post(INFER, data=json.dumps(faulty) + " " * (2 << 20))
    assert (large.status_code, large.json()) == (400, small.json())


@pytest.mark.parametrize("path", [INFER, "/v2/logging"])
def test_large_json_that_is_not_tensors_is_refused(server, path):
    reply = server.post(path, {"parameters": {"a": [[]] * COUNT}})
    assert reply.status_code == 413
    assert "more than 100000 JSON values" in reply.text


def test_generate_refuses_too_many_parameters(server):
    reply = server.post(GENERATE, {"parameters": dict.fromkeys(range(COUNT), 1)})
    assert reply.status_code == 413


@pytest.mark.parametrize(
    ("path", "request_"),
    [
        (
            INFER,
            {"json": document(["ab"] * COUNT, "BYTES", parameters={"binary_data_output": True})},
        ),
        (INFER, binary_body(bytes(2 << 20))),
        (GENERATE, {"json": {"IN": NUMBERS}}),
    ],
    ids=["in", "out", "generate"],
)
def test_others_are_served_while_large_json_is_converted(server, path, request_):
    with ThreadPoolExecutor(1) as pool:
        with suspended(*converters(server)):
            large = pool.submit(server.post, path, **request_)
            for _ in range(20):
                assert server.is_ready()
                assert server.post(INFER, document()).ok
            assert not large.done()
        assert large.result().ok


def test_a_converter_that_was_killed_is_replaced(server):
    for process in converters(server):
        process.kill()
    wait_until(lambda: not server.converters(), "them to die")
    assert server.post(GENERATE, {"IN": NUMBERS}).ok


@pytest.mark.parametrize(
    ("data", "count", "words"),
    [
        (WORDS, COUNT + 1, f"got {COUNT}"),
        (WORDS[:-1], COUNT, f"element {COUNT - 1} states a length"),
    ],
    ids=["few", "short"],
)
def test_many_strings_are_still_checked(server, data, count, words):
    assert words in server.post(INFER, **binary_body(data, "BYTES", [count])).text
    with pytest.raises(RpcError, match=words):
        call(server, infer_message(data, "BYTES", [count]))


def test_a_stream_keeps_its_order_while_strings_are_counted(server):
    large = [infer_message(WORDS, "BYTES", [COUNT], id=each) for each in "ac"]
    replies = stream(server, [large[0], infer_message(id="b"), large[1]])
    assert [each.infer_response.id for each in replies] == list("abc")
    assert replies[2].infer_response.raw_output_contents[0] == WORDS
