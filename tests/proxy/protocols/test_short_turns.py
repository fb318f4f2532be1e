"""However much work arrives at once, the server answers a probe before it has done all of it."""

import json
import os
import resource
import secrets
import select
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from tests.support.inside import DECOUPLED, tooled
from tests.support.server import suspended
from tests.support.waiting import wait_until
from tests.support.wire import (
    MIRROR,
    binary_body,
    bytes_in_flight,
    call,
    document,
    infer_message,
    raw_http,
    stream,
)

LIMIT = 1 << 30
PROBE = b"GET /v2/health/live HTTP/1.1\r\nHost: test\r\n\r\n"
# For each number in its input, it sends a response with that many elements.
SIZES = tooled(
    """
    class TritonPythonModel:
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            for size in given(requests[0]):
                sender.send(answer(OUT=np.arange(size, dtype=np.int32)))
            sender.send(flags=FINAL)
    """,
    DECOUPLED,
)


@pytest.fixture(scope="module")
def server(serve_for_module):
    flags = f"--max-bytes-in-flight={LIMIT}", "--allow-client-shm=true"
    return serve_for_module({"mirror": MIRROR, "sizes": SIZES}, *flags)


def posted(path, data, headers=None):
    fields = {"Host": "test", "Content-Length": len(data), **(headers or {})}
    lines = [f"POST /v2/{path} HTTP/1.1", *(f"{key}: {text}" for key, text in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode() + data


def answered_before(server, request, count, last=PROBE):
    """Of `count` requests that end in one turn of the loop, and which the server refuses."""
    body_size = len(request.partition(b"\r\n\r\n")[2])
    with ExitStack() as stack:
        *clients, prober = [stack.enter_context(raw_http(server)) for _ in range(count + 1)]
        for client in clients:
            client.send(request[:-1])
        all_but_last_bytes = count * (body_size - 1)
        wait_until(lambda: bytes_in_flight(server, LIMIT) >= all_but_last_bytes, "the bodies")
        with suspended(*server.socket_owners()):
            for client in clients:
                client.send(request[-1:])
            prober.send(last)
        assert prober.reply().status == 200
        answered = select.select([client.socket for client in clients], [], [], 0)[0]
        assert {client.reply().status for client in clients} == {400}
    return len(answered)


# The last value is wrong, so the refusal shows when the server has read them all.
VALUES = [1] * 300_000 + ["x"]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("models/mirror/infer", document(VALUES)),
        ("models/mirror/generate", {"IN": VALUES}),
        ("logging", {"log_info": [[]] * 200_000}),
    ],
    ids=["infer", "generate", "logging"],
)
def test_a_probe_overtakes_many_bodies_of_json(server, path, value):
    assert answered_before(server, posted(path, json.dumps(value).encode()), 32) < 32


def test_a_small_body_of_json_overtakes_many_large_ones(server):
    large, small = (json.dumps(document(each)).encode() for each in (VALUES, [1] * 5000))
    path = "models/mirror/infer"
    assert answered_before(server, posted(path, large), 32, posted(path, small)) < 32


def test_events_of_any_size_keep_their_order(server):
    sizes = [2, 600_000, 3, 5000, 0, 400_000, 4]
    text = server.post("/v2/models/sizes/generate_stream", {"IN": sizes}).text
    events = [json.loads(each.removeprefix("data: ")) for each in text.split("\n\n")[:-1]]
    assert [each["OUT"] for each in events] == [list(range(size)) for size in sizes]


def converters_of(server):
    request = posted("models/mirror/generate", json.dumps({"IN": [1] * 600_000}).encode())

    def have_started():
        client = kept_open.enter_context(raw_http(server))  # so the next goes to another front end
        client.send(request)
        assert client.reply().status == 200
        return len(server.converters()) == len(server.socket_owners())

    with ExitStack() as kept_open:
        wait_until(have_started, "each process that has sockets to start its converter")
    return server.converters()


def test_a_large_event_is_written_off_the_loop(server):
    with raw_http(server) as client:
        with suspended(*converters_of(server)):
            ran = server.statistics("sizes")["inference_count"]
            client.send(posted("models/sizes/generate_stream", b'{"IN": 600000}'))
            wait_until(lambda: server.statistics("sizes")["inference_count"] > ran, "the model")
            assert not select.select([client.socket], [], [], 0)[0]
        assert client.reply().status == 200


def typed_message(values, datatype="INT32", **fields):
    entry = {"name": "IN", "datatype": datatype, "shape": [len(values)]}
    entry["contents"] = {"int_contents": values}
    return service_pb2.ModelInferRequest(model_name="mirror", inputs=[entry], **fields)


def classified_message(count, **fields):
    wanted = {"name": "IN", "parameters": {"classification": {"int64_param": 1}}}
    scores = np.arange(count, dtype=np.int32).tobytes()
    return infer_message(scores, "INT32", [count], outputs=[wanted], **fields)


@pytest.mark.parametrize("work", ["typed", "classes", "classes over http"])
def test_large_typed_contents_and_classes_are_converted_off_the_loop(server, work):
    wanted = [{"name": "IN", "parameters": {"classification": 1}}]
    ask = {
        "typed": lambda: call(server, typed_message(range(600_000))).outputs[0].shape == [600_000],
        "classes": lambda: (
            call(server, classified_message(600_000)).raw_output_contents[0][4:] == b"599999:599999"
        ),
        "classes over http": lambda: (
            server.post(
                "/v2/models/mirror/infer", **binary_body(bytes(600_000), outputs=wanted)
            ).json()["outputs"][0]["data"]
            == ["0:0"]
        ),
    }[work]
    with ThreadPoolExecutor(1) as pool:
        with suspended(*converters_of(server)):
            large = pool.submit(ask)
            for _ in range(200):
                assert server.is_ready()
            assert not large.done()
        assert large.result()


def test_a_stream_keeps_its_order_through_typed_contents_and_classes(server):
    messages = [
        typed_message(range(600_000), id="a"),
        infer_message(id="b"),
        typed_message(range(20_000), id="c"),
        classified_message(600_000, id="d"),
        infer_message(id="e"),
    ]
    replies = stream(server, messages)
    assert [each.infer_response.id for each in replies] == list("abcde")
    assert not any(each.error_message for each in replies)
    wait_until(lambda: bytes_in_flight(server, LIMIT) == 0, "all bytes to be given back")


@pytest.mark.parametrize("count", [200, 20_000, 600_000])
def test_a_refusal_of_typed_contents_is_the_same_at_any_size(server, count):
    refused, served = stream(server, [typed_message(range(count), "INT8", id="a"), infer_message()])
    assert "element 128 is 128, which is out of range for INT8" in refused.error_message
    assert (refused.infer_response.id, served.error_message) == ("a", "")


def test_a_probe_overtakes_many_tensors_of_strings(server):
    keywords = binary_body(struct.pack("<I3s", 3, b"\0\0a") * 200_000, "BYTES", [1])
    request = posted("models/mirror/infer", keywords["data"], keywords["headers"])
    assert answered_before(server, request, 32) < 32


@pytest.fixture
def region(server):
    path, size = Path("/dev/shm", f"stubd-test-{secrets.token_hex(6)}"), 40 << 20
    path.write_bytes(os.urandom(size // 2) + bytes(size // 2))
    place = "/v2/systemsharedmemory/region/r"
    assert server.post(f"{place}/register", {"key": path.name, "offset": 0, "byte_size": size}).ok
    yield path
    server.post(f"{place}/unregister")
    path.unlink()


def from_region(size, shape, **members):
    entry = {"name": "IN", "datatype": "UINT8", "shape": shape}
    entry["parameters"] = {"shared_memory_region": "r", "shared_memory_byte_size": size}
    return {"inputs": [entry], **members}


def test_a_probe_overtakes_many_copies_from_shared_memory(server, region):
    body = json.dumps(from_region(20 << 20, [1])).encode()
    assert answered_before(server, posted("models/mirror/infer", body), 32) < 32


def test_a_tensor_that_is_copied_in_pieces_arrives_whole(server, region):
    size = 20 << 20
    place = {"shared_memory_region": "r", "shared_memory_offset": size}
    wanted = [{"name": "IN", "parameters": place | {"shared_memory_byte_size": size}}]
    assert server.post("/v2/models/mirror/infer", from_region(size, [size], outputs=wanted)).ok
    content = region.read_bytes()
    assert content[:size] == content[size:]


@contextmanager
def without_more_address_space(server, spare):
    before = {process: process.rlimit(resource.RLIMIT_AS) for process in server.socket_owners()}
    for process, (_, hard) in before.items():
        process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + spare, hard))
    try:
        yield
    finally:
        for process, limits in before.items():
            process.rlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize("way", ["compressed", "json", "generate"])
def test_a_request_that_runs_out_of_memory_gets_an_error_and_holds_nothing(serve, way):
    env = {"MALLOC_ARENA_MAX": "1"}  # or each thread has 64 MiB in reserve
    server = serve({"mirror": MIRROR}, f"--max-bytes-in-flight={LIMIT}", env=env)
    path, binary = "models/mirror/infer", {"binary_data_output": True}
    if way == "compressed":
        keywords = binary_body(os.urandom(24 << 20), parameters=binary)
        request = posted(path, keywords["data"], keywords["headers"] | {"Accept-Encoding": "gzip"})
    elif way == "json":
        request = posted(path, json.dumps(document([0.5] * 200_000, "FP32")).encode())
    else:
        request = posted("models/mirror/generate", json.dumps({"IN": [0.5] * 200_000}).encode())
    # This maps the heap, so the limit is met later, where the request is converted.
    with raw_http(server) as client:
        keywords = binary_body(bytes(24 << 20), parameters=binary)
        client.send(posted(path, keywords["data"], keywords["headers"]))
        assert client.reply().status == 200
        with without_more_address_space(server, 1 << 20):
            client.send(request)
            reply = client.reply()
        assert reply.status == 503, reply.body[:200]
        wait_until(lambda: bytes_in_flight(server, LIMIT) == 0, "all bytes to be given back")
        client.send(request)
        assert client.reply().status == 200


def test_json_never_crashes_the_server_wherever_memory_runs_out(serve):
    server = serve({"mirror": MIRROR}, env={"MALLOC_ARENA_MAX": "1"})
    assert server.post("/v2/models/mirror/infer", **binary_body(bytes(1 << 20))).status_code == 200
    for megabytes in range(2, 100, 6):
        with without_more_address_space(server, megabytes << 20):
            reply = server.post("/v2/models/mirror/infer", document(["ab"] * 150_000, "BYTES"))
        assert reply.status_code in (200, 503), reply.text
