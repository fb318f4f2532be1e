"""Cheap frames and bodies, in bulk, must not cost the server much memory."""

import gzip
import json
import struct
import zlib
from contextlib import suppress

import psutil
import pytest

from tests.support.http2 import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    HEADERS,
    PING,
    RST_STREAM,
    SETTINGS,
    WINDOW_UPDATE,
    Peer,
    frame,
)
from tests.support.models import model, signature
from tests.support.waiting import wait_until
from tests.support.wire import MIRROR, RawGrpc, bytes_in_flight, framed, infer_message

ROOM = 16 << 20
GROWTH = 48 << 20
FRAMES = 100_000
CANCEL = struct.pack(">I", 8)


@pytest.fixture(scope="module")
def server(serve_for_module):
    models = {"mirror": MIRROR, "small": model(config=signature("UINT8", "4"))}
    return serve_for_module(models, f"--max-bytes-in-flight={ROOM}")


@pytest.fixture(autouse=True)
def _leaves_little_behind(server):
    def peak(process):
        with open(f"/proc/{process.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

    processes = {psutil.Process(server.pid), *server.front_ends()}
    allowed = {each: max(peak(each), each.memory_info().rss + GROWTH) for each in processes}
    yield
    wait_until(lambda: bytes_in_flight(server, ROOM) == 0, "all bytes to be given back")
    assert all(peak(process) <= most for process, most in allowed.items())


def resets(peer):
    message = framed(infer_message())
    peer.send(frame(HEADERS, END_HEADERS, 1, peer.block()))
    block = peer.block()
    return b"".join(
        frame(HEADERS, END_HEADERS, stream, block)
        + frame(DATA, END_STREAM, stream, message)
        + frame(RST_STREAM, 0, stream, CANCEL)
        for stream in range(3, FRAMES // 2, 2)
    )


def table_sizes(peer):
    return frame(SETTINGS, 0, 0, struct.pack(">HIHI", 1, 100, 1, 200) * 2000) * 50


def empty_data(peer):
    return frame(HEADERS, END_HEADERS, 1, peer.block()) + frame(DATA, 0, 1) * FRAMES


def empty_continuations(peer):
    empty = frame(CONTINUATION, 0, 1) * FRAMES
    return frame(HEADERS, 0, 1, peer.block()) + empty + frame(CONTINUATION, END_HEADERS, 1)


def settings(peer):
    return frame(SETTINGS, 0, 0) * FRAMES


def window_updates(peer):
    return frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", 1)) * FRAMES


@pytest.mark.parametrize(
    "flood", [resets, table_sizes, empty_data, empty_continuations, settings, window_updates]
)
def test_a_connection_still_serves_after_a_flood(server, flood):
    with Peer(server) as peer:
        peer.send(flood(peer) + frame(PING, 0, 0, bytes(8)))
        peer.next(PING)
        peer.send(peer.request(FRAMES + 1, b"x"))
        while (found := peer.next(DATA, HEADERS))[2] != FRAMES + 1:
            pass
        assert found[3][":status"] == "200"
        assert peer.answer() == b"x"


def test_a_client_that_pings_and_never_reads_is_dropped(server):
    with Peer(server) as peer, pytest.raises(ConnectionError):
        for _ in range(40):  # 68 MB, far beyond what the kernel's buffers hide
            peer.send(frame(PING, 0, 0, bytes(8)) * FRAMES)


def test_streams_that_only_begin_a_message_are_an_overload(server):
    start = struct.pack(">?I", False, 16_000)
    with Peer(server) as peer:
        peer.send(frame(HEADERS, END_HEADERS, 1, peer.block()))
        block = peer.block()
        with suppress(ConnectionError):
            for stream in range(3, 18_000, 2):
                peer.send(
                    frame(HEADERS, END_HEADERS, stream, block) + frame(DATA, 0, stream, start)
                )
        status = peer.next(HEADERS)[3]
        assert status["grpc-status"] == "8"
        assert "--max-bytes-in-flight" in status["grpc-message"]


@pytest.mark.parametrize("name", ["small", "absent"])
def test_a_body_may_not_expand_to_tensors_that_its_model_would_refuse(server, name):
    size = 15 << 20
    entry = {"name": "IN", "datatype": "UINT8", "shape": [size]}
    text = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": size}}]}).encode()
    headers = {"Content-Encoding": "gzip", "Inference-Header-Content-Length": str(len(text))}
    body = gzip.compress(text + bytes(size))
    assert server.post(f"/v2/models/{name}/infer", data=body, headers=headers).status_code == 413

    message = zlib.compress(infer_message(bytes(size), model=name).SerializeToString())
    with RawGrpc(server) as client:
        stream = client.open("ModelInfer", ("grpc-encoding", "deflate"))
        client.send(stream, framed(message, compressed=True), end=True)
        assert "expands beyond" in client.outcome(stream).message
