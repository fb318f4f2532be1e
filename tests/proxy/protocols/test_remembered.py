"""What is kept from one request for the next stays small, whatever clients send."""

import gc
import tracemalloc

import hpack
import pytest

from fuzz.rig import Rig
from stubd.inference.signature import Signature
from stubd.protocols.grpc.connection import GrpcConnection
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.reading import Router
from stubd.protocols.http.routes import find_api_route
from tests.support.http2 import DATA, END_HEADERS, END_STREAM, HEADERS, PREFACE, frame
from tests.support.scheduling import Probe, config_of

BODY = bytes(200_000)


@pytest.fixture
def rig():
    rig = Rig()
    yield rig
    rig.shut_down()


def bytes_kept_by(work):
    tracemalloc.start()
    try:
        work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (b"POST /absent HTTP/1.1", b"404"),
        (b"PUT /v2 HTTP/1.1", b"405"),
        (b"POST /v2/models/echo/infer HTTP/1.1\r\nContent-Encoding: br", b"501"),
    ],
)
def test_a_refused_head_does_not_keep_its_body(rig, start, status):
    router = Router(find_api_route)

    def ask():
        for number in range(10):
            head = b"%b\r\nN: %d\r\nContent-Length: %d\r\n\r\n" % (start, number, len(BODY))
            answer = rig.converse(lambda frontend: HttpConnection(frontend, router), [head + BODY])
            assert answer.split()[1] == status

    assert bytes_kept_by(ask) < 2 * len(BODY)


def test_a_call_of_an_unknown_method_does_not_keep_its_message(rig):
    connection, encoder = GrpcConnection(rig.frontend), hpack.Encoder()
    reads = [PREFACE]
    for stream in range(1, 16, 2):
        block = encoder.encode([hpack.NeverIndexedHeaderTuple(":path", f"/absent/{stream}")])
        reads.append(
            frame(HEADERS, END_HEADERS, stream, block) + frame(DATA, END_STREAM, stream, BODY)
        )

    def ask():
        assert rig.converse(lambda _: connection, reads).count(b"unknown method") == 8

    assert bytes_kept_by(ask) < 2 * len(BODY)


@pytest.mark.parametrize("role", ["inputs", "outputs"])
def test_a_model_that_takes_any_names_keeps_few_of_them(role):
    signature = Signature(config_of(""))

    def ask():
        for number in range(100):
            names = [f"{number}-{index}".ljust(256) for index in range(256)]
            inputs = [(name, "FP32", (0,), b"") for name in names]
            signature.check(Probe(**{role: inputs if role == "inputs" else tuple(names)}))

    assert bytes_kept_by(ask) < 4 << 20
