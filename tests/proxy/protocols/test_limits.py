"""Past each stated limit there is a clear refusal, and afterwards nothing stays counted."""

import gzip
import select
from contextlib import ExitStack

import grpc
import pytest

from stubd.inference.budget import REQUEST_OVERHEAD_BYTES
from stubd.protocols.connection import WriteWatch
from tests.support.models import model
from tests.support.waiting import wait_until
from tests.support.wire import (
    GATED,
    MIRROR,
    RawGrpc,
    binary_body,
    bytes_in_flight,
    call,
    connect,
    document,
    framed,
    http_head,
    http_request,
    infer_message,
    raw_http,
)

ROOM, LARGEST_BODY = 1_000_000, 2_000_000
CHUNKED = "Transfer-Encoding: chunked"
INFER = "/v2/models/mirror/infer"
RESOURCE_EXHAUSTED = 8

SWELLING = model("""
class TritonPythonModel:
    def execute(self, requests):
        return [answer(OUT=np.zeros(32 << 20, np.uint8))]
""")


@pytest.fixture(scope="module")
def shared_server(serve_for_module):
    return serve_for_module(
        {"mirror": MIRROR, "gated": GATED, "swelling": SWELLING},
        f"--max-bytes-in-flight={ROOM}",
        f"--http-max-input-size={LARGEST_BODY}",
        "--max-queued-requests=2",
    )


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until_held(shared_server, 0)


def wait_until_held(server, size):
    wait_until(lambda: bytes_in_flight(server, ROOM) == size, f"{size} bytes to be in flight")


def reply_to(server, wire):
    with raw_http(server) as client:
        client.send(wire)
        return client.reply()


def test_headers_may_fill_64_kib(server):
    assert reply_to(server, http_request(document([1]), "A: " + "a" * 65_000)).data == [1]


@pytest.mark.parametrize(
    "wire",
    [
        http_head("A: " + "a" * 66_000),
        http_head(*["A: a"] * 12_000),
        b"GET /" + b"a" * 66_000,
        http_head(CHUNKED) + b"1;" + b"a" * 66_000,
        http_head(CHUNKED) + b"0\r\nA: " + b"a" * 66_000,
    ],
    ids=["one header", "many headers", "path", "chunk extension", "trailer"],
)
def test_larger_headers_are_refused(server, wire):
    assert reply_to(server, wire).status == 431


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    wire = http_head(f"Content-Length: {LARGEST_BODY + 1}", "Expect: 100-continue")
    reply = reply_to(server, wire)
    assert reply.status == 413
    assert b"--http-max-input-size" in reply.body


def test_a_client_that_sends_it_all_the_same_sees_the_reason(server):
    assert server.post(INFER, data=bytes(10 * LARGEST_BODY)).status_code == 413


def test_the_body_limit_holds_for_chunks_and_after_inflation(serve):
    server = serve({"mirror": MIRROR}, "--http-max-input-size=1000")
    request = binary_body(bytes(1000))
    assert server.post(INFER, data=iter([request["data"]])).status_code == 413
    headers = request["headers"] | {"Content-Encoding": "gzip"}
    assert (
        server.post(INFER, data=gzip.compress(request["data"]), headers=headers).status_code == 413
    )


@pytest.mark.parametrize(("depth", "status"), [(900, 200), (1025, 400)])
def test_json_has_a_greatest_depth(server, depth, status):
    body = '{"inputs": [{"name": "IN", "datatype": "INT8", "shape": [1], "data": %s}]}'
    assert server.post(INFER, data=body % f"{'[' * depth}1{']' * depth}").status_code == status


def test_bytes_count_as_they_arrive_and_leave_room_for_others(server):
    with raw_http(server) as client:
        client.send(http_head("Content-Length: 900000") + bytes(600_000))
        wait_until_held(server, 600_000)
        assert server.post(INFER, **binary_body(bytes(300_000))).ok
        response = server.post(INFER, **binary_body(bytes(500_000)))
        assert response.status_code == 503
        assert "--max-bytes-in-flight" in response.json()["error"]
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            call(server, infer_message(bytes(500_000)))


def test_a_body_that_inflates_beyond_the_room_is_an_overload(server):
    request = binary_body(bytes(ROOM + 1))
    headers = request["headers"] | {"Content-Encoding": "gzip"}
    response = server.post(INFER, data=gzip.compress(request["data"]), headers=headers)
    assert response.status_code == 503
    assert "--max-bytes-in-flight" in response.json()["error"]


@pytest.mark.parametrize("ending", ["reset", "disconnect"])
def test_half_a_message_is_given_back(server, ending):
    with RawGrpc(server) as client:
        client.send(number := client.open(), framed(infer_message(bytes(90_000)))[:50_005])
        wait_until_held(server, 50_000)
        if ending == "reset":
            client.reset(number)
            wait_until_held(server, 0)


@pytest.mark.parametrize("size", [0, 10, 50_000])
@pytest.mark.parametrize("compressed", [False, True])
def test_an_open_stream_gives_back_each_message_whatever_its_fate(server, compressed, size):
    gate = f"fate-{compressed}-{size}"
    messages = [infer_message(bytes(size), model=name) for name in ("mirror", "absent")]
    messages.append(infer_message(model="gated", id=gate))
    with RawGrpc(server) as client:
        number = client.open("ModelStreamInfer", ("grpc-encoding", "gzip"))
        for data in b"\xff" * size, *(each.SerializeToString() for each in messages):
            client.send(
                number, framed(gzip.compress(data) if compressed else data, compressed=compressed)
            )
        server.wait_at_gate(gate)  # so all of them have been read
        server.open_gate(gate)
        wait_until_held(server, 0)
        client.send(number, b"", end=True)
        assert len(client.outcome(number).replies) == 4


def test_messages_behind_a_compressed_one_count_until_their_own_answers(server):
    first = framed(gzip.compress(infer_message().SerializeToString()), compressed=True)
    second = infer_message(bytes(5000), model="gated", id="behind")
    with RawGrpc(server) as client:
        number = client.open("ModelStreamInfer", ("grpc-encoding", "gzip"))
        client.send(number, first + framed(second), end=True)
        server.wait_at_gate("behind")
        wait_until_held(server, second.ByteSize() + REQUEST_OVERHEAD_BYTES)
        server.open_gate("behind")
        assert len(client.outcome(number).replies) == 2
        wait_until_held(server, 0)


def test_errors_give_back_their_bytes_on_a_connection_that_is_kept(server):
    with raw_http(server) as client:
        for fields in [], ["Content-Encoding: gzip"], ["Inference-Header-Content-Length: 9"]:
            client.send(http_head("Content-Length: 50000", *fields) + bytes(50_000))
            assert client.reply().status == 400
            wait_until(lambda: bytes_in_flight(server, ROOM) == 0, "all bytes to be given back")


def test_a_running_request_is_given_back_when_its_client_goes(server):
    with raw_http(server) as client:
        client.send(http_request(document([0] * 20_000, id="gone"), model="gated"))
        server.wait_at_gate("gone")
        assert bytes_in_flight(server, ROOM) > 40_000


def test_unread_answers_stop_even_small_requests(server):
    with RawGrpc(server) as client:
        client.send(client.open(), framed(infer_message(model="swelling")), end=True)
        wait_until(lambda: bytes_in_flight(server, ROOM) > ROOM, "the answer to be counted")
        assert server.post(INFER, document()).status_code == 503


def test_a_full_queue_refuses_at_once(server):
    message = framed(infer_message(model="gated", id="queue"))
    with RawGrpc(server) as client:
        numbers = []
        for _ in range(20):
            numbers.append(client.open())
            client.send(numbers[-1], message, end=True)
            server.wait_at_gate("queue")
        outcome = client.outcome(numbers[-1])
        assert outcome.status == RESOURCE_EXHAUSTED
        assert "--max-queued-requests" in outcome.message
        assert server.post("/v2/models/gated/infer", document()).status_code == 503
        server.open_gate("queue")
        assert client.outcome(numbers[0]).status == 0


def test_connections_beyond_the_limit_are_refused_while_none_is_idle(serve):
    server = serve({"mirror": MIRROR}, "--max-connections=2")
    with ExitStack() as stack:
        for _ in range(2):
            client = stack.enter_context(raw_http(server))
            client.send(http_request(document()) + b"POST")  # so that it is not idle
            assert client.reply().status == 200
        assert b"--max-connections" in reply_to(server, http_request(document())).body
        with connect(server, "grpc") as refused:
            assert b"--max-connections" in refused.makefile("rb").read()
    wait_until(server.is_ready, "a connection to be admitted")


def test_a_client_that_stops_reading_is_dropped(serve):
    server = serve({"swelling": SWELLING}, "--stream-stall-seconds=0.5")
    with raw_http(server) as client:
        request = document(parameters={"binary_data_output": True})
        client.send(http_request(request, model="swelling"))
        select.select([client.socket], [], [], 30)
        wait_until(lambda: not server.has_connections(), "the server to drop it")
        assert len(client.reply().body) < 32 << 20


def test_a_reader_that_falls_behind_is_not_stalled():
    watch = WriteWatch()
    assert [watch.seconds_stalled(100 * n, 90 * n) for n in range(1, 5)] == [0, 0, 0, 0]


def test_a_reader_that_takes_nothing_is_stalled_however_much_is_written():
    watch = WriteWatch()
    assert [watch.seconds_stalled(100 * n + 7, 100 * n) for n in range(1, 5)] == [0, 1, 2, 3]
