"""Limits of docs/protocols.md that take some bulk or some time to reach."""

import resource
import secrets
import struct
from contextlib import ExitStack
from pathlib import Path

import pytest
from grpc import RpcError
from tritonclient.utils import InferenceServerException

from stubd.protocols.frontend import STALLED_REQUEST_SECONDS
from tests.support.http2 import DATA, END_HEADERS, GOAWAY, HEADERS, Peer, frame
from tests.support.wire import (
    MIRROR,
    call,
    document,
    http_head,
    http_request,
    infer_message,
    raw_http,
)

MEMORY_CAP = 1 << 30  # of private memory; the heap is shared, and so not counted

# A second of the connections' clock passes in 10 ms.
FAST_CLOCK = """
from stubd.protocols.connections import Connections

tick = Connections._tick

def fast_tick(self):
    tick(self)
    self._clock.cancel()
    self._clock = self._loop.call_later(0.01, self._tick)

Connections._tick = fast_tick
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    server = serve_for_module({"mirror": MIRROR}, "--allow-client-shm=true")
    server.limit_socket_owners(resource.RLIMIT_DATA, MEMORY_CAP)
    return server


@pytest.mark.parametrize("path", ["models/mirror/infer", "models/mirror/generate", "logging"])
def test_json_beyond_256_mib_is_refused_unparsed(server, path):
    reply = server.post(f"/v2/{path}", data=bytes((256 << 20) + 1))
    assert reply.status_code == 413
    assert "bytes of JSON are more than the limit" in reply.text


def test_json_that_would_outgrow_the_memory_fails_only_its_request(server):
    body = b'{"inputs":[' + b"{}," * (34 << 20) + b"{}]}"
    reply = server.post("/v2/models/mirror/infer", data=body)
    assert reply.status_code == 503, reply.text
    assert "memory" in reply.text
    assert server.infer("mirror", IN=[1])["IN"].tolist() == [1]


def test_metadata_that_expands_beyond_64_kib_ends_the_connection(server):
    with Peer(server) as peer:
        block = peer.block(*[("x", "y" * 3000)] * 22)
        assert len(block) < 4000
        peer.send(frame(HEADERS, END_HEADERS, 1, block))
        assert b"65536" in peer.next(GOAWAY)[3]


def test_a_request_may_not_have_more_than_20000_fields(server):
    with pytest.raises(RpcError, match="more than 20000"):
        call(server, infer_message().SerializeToString() + b"\x3a\x00" * 20_000)


def test_regions_beyond_4096_are_refused(server):
    path, client = Path("/dev/shm", f"stubd-test-{secrets.token_hex(6)}"), server.client("grpc")
    path.write_bytes(b"x")
    try:
        for number in range(4096):
            client.register_system_shared_memory(str(number), f"/{path.name}", 1)
        with pytest.raises(InferenceServerException, match="4096 regions"):
            client.register_system_shared_memory("last", f"/{path.name}", 1)
    finally:
        client.unregister_system_shared_memory()
        path.unlink()


def test_a_connection_that_would_take_the_last_descriptors_is_told_so(serve):
    server = serve({"mirror": MIRROR})
    server.limit_socket_owners(resource.RLIMIT_NOFILE, 128)
    with ExitStack() as stack:
        for _ in range(256):
            client = stack.enter_context(raw_http(server))
            client.send(http_request(document()) + b"POST")  # so that it is not idle
            if (reply := client.reply()).status != 200:
                break
        assert reply.status == 503
        assert b"128 file descriptors" in reply.body


def test_silence_in_the_middle_of_a_request_ends_it(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAST_CLOCK)
    server = serve({}, env={"PYTHONPATH": str(tmp_path)})
    words = f"nothing more came for {STALLED_REQUEST_SECONDS} s"
    with (
        raw_http(server) as in_body,
        raw_http(server) as before_body,
        Peer(server) as in_message,
        Peer(server) as in_frame,
    ):
        in_body.send(http_head("Content-Length: 10") + b"{")
        before_body.send(http_head("Content-Length: 10"))
        opening = frame(HEADERS, END_HEADERS, 1, in_message.block())
        in_message.send(opening + frame(DATA, 0, 1, struct.pack(">?I", False, 10)))
        in_frame.send(opening[:5])
        for reply in in_body.reply(), before_body.reply():
            assert (reply.status, words in reply.body.decode()) == (408, True)
        assert in_message.next(HEADERS)[3]["grpc-message"] == words
        assert in_frame.next(HEADERS) is None
