"""Small requests count against --max-bytes-in-flight, and floods of them hold up nobody."""

import select
import socket
import struct
import time

import pytest
from tritonclient.grpc import service_pb2

from tests.support.faults import in_background
from tests.support.http2 import DATA, END_HEADERS, HEADERS, Peer, frame
from tests.support.models import model
from tests.support.waiting import wait_until
from tests.support.wire import (
    GATED,
    MIRROR,
    RawGrpc,
    bytes_in_flight,
    call,
    document,
    framed,
    http_request,
    infer_message,
    raw_http,
    stream,
)

ROOM = 1_000_000
LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: test\r\n\r\n"
NOISE = model("""
class TritonPythonModel:
    def execute(self, requests):
        noise = np.random.default_rng(7).integers(0, 4, int(given(requests[0])[0]), np.uint8)
        mark("answered")
        return [answer(OUT=noise)]
""")


@pytest.fixture(scope="module")
def shared_server(serve_for_module):
    return serve_for_module({"mirror": MIRROR, "gated": GATED}, f"--max-bytes-in-flight={ROOM}")


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until(lambda: bytes_in_flight(shared_server, ROOM) == 0, "all bytes to be given back")


@pytest.fixture(scope="module")
def roomy_server(serve_for_module):
    models = {"mirror": MIRROR, "noise": NOISE}
    return serve_for_module(models, "--grpc-infer-response-compression-level=high")


@pytest.mark.parametrize(("size", "count"), [(16_000, 200), (1, 2000)])
def test_a_flood_on_one_stream_is_refused_request_by_request(server, size, count):
    gate = f"stream-{size}"
    with RawGrpc(server) as client:
        number = client.open("ModelStreamInfer")
        for _ in range(count):
            client.send(number, framed(infer_message(bytes(size), model="gated", id=gate)))
        client.send(last := client.open("ServerLive"), framed(b""), end=True)
        assert client.outcome(last).status == 0  # so all of them have been read
        server.open_gate(gate)
        client.send(number, b"", end=True)
        outcome = client.outcome(number)
    parse = service_pb2.ModelStreamInferResponse.FromString
    errors = [parse(each).error_message for each in outcome.replies]
    assert (outcome.status, len(errors)) == (0, count)
    assert 0 < errors.count("") <= ROOM // max(size, 1000)
    assert all("--max-bytes-in-flight" in error for error in errors if error)


def test_small_unary_calls_and_http_requests_count_until_they_end(server):
    held = in_background(call, server, infer_message(bytes(9000), model="gated", id="small"))
    server.wait_at_gate("small")
    before = bytes_in_flight(server, ROOM)
    assert before > 9000
    with raw_http(server) as client:
        client.send(http_request(document([0] * 3000), model="gated"))
        wait_until(lambda: bytes_in_flight(server, ROOM) > before + 9000, "it to count")
        server.open_gate("small")
        assert client.reply().status == 200
    held.result(30)


def test_pipelined_requests_count_and_those_without_room_are_refused(server):
    ahead = http_request(document([0] * 3000)) * 22
    clients = [raw_http(server) for _ in range(8)]
    for client in clients:
        client.send(http_request(document(id="pipelined"), model="gated") + ahead)
    wait_until(lambda: bytes_in_flight(server, ROOM) > ROOM // 2, "them to count", 10)
    assert server.get("/v2/health/live").ok
    server.open_gate("pipelined")
    statuses = set()
    for client in clients:
        with client:
            for _ in range(23):
                statuses.add((reply := client.reply()).status)
                if reply.headers["Connection"] == "close":
                    break
    assert statuses == {200, 503}


def probes_answered_until(server, condition):
    count = 0
    with raw_http(server) as probe:
        while not condition():
            probe.send(LIVE)
            assert probe.reply().status == 200
            count += 1
    return count


def test_probes_are_answered_while_an_answer_is_compressed(roomy_server):
    message = infer_message(struct.pack("<i", 1 << 20), "INT32", [1], model="noise")
    with Peer(roomy_server) as peer:
        block = peer.block(("grpc-accept-encoding", "gzip"))
        peer.send(frame(HEADERS, END_HEADERS, 1, block) + frame(DATA, 1, 1, framed(message)))
        wait_until(lambda: roomy_server.marks("answered"), "the model to answer")
        time.sleep(0.05)  # the answer reaches the server, and takes far longer to compress
        peer.socket.recv(1 << 10, socket.MSG_DONTWAIT)  # its settings
        count = probes_answered_until(
            roomy_server, lambda: select.select([peer.socket], [], [], 0)[0]
        )
    assert count > 3


def test_compressed_answers_keep_their_order_and_precede_the_status(roomy_server):
    sizes = [200_000, 1, 50_000, 2, 3000]
    answers = stream(roomy_server, [infer_message(bytes(size)) for size in sizes])
    assert [len(each.infer_response.raw_output_contents[0]) for each in answers] == sizes


def test_a_long_pipeline_is_answered_in_order(roomy_server):
    large = list(range(10_000))
    requests = [b"GET /absent HTTP/1.1\r\n\r\n"] * 5000 + [http_request(document(large)), LIVE]
    with raw_http(roomy_server) as client:
        sending = in_background(client.send, b"".join(requests * 2))
        for _ in range(2):
            assert {client.reply().status for _ in range(5000)} == {404}
            assert client.reply().data == large
            assert client.reply().body == b'{"live":true}'
        sending.result(30)
