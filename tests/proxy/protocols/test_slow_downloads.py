"""An answer that was begun is delivered whole, with or without TLS, to a client that reads."""

import http.client
import select
import socket
import time

import pytest

from tests.support.http2 import DATA, END_HEADERS, END_STREAM, HEADERS, WINDOW_UPDATE, Peer, frame
from tests.support.models import model
from tests.support.tls import Tls
from tests.support.waiting import wait_until
from tests.support.wire import connect, document, framed, http_request, infer_message

SIZE = 16 << 20
LARGE = model(f"""
class TritonPythonModel:
    def execute(self, requests):
        time.sleep(float(given(requests[0])[0]))
        return [answer(OUT=np.zeros({SIZE}, np.uint8))]
""")

# A second of the connections' clock passes in 100 ms.
FAST_CLOCK = """
from stubd.protocols.listeners import Listeners

tick = Listeners._tick

def fast_tick(self):
    tick(self)
    self._clock.cancel()
    self._clock = self._loop.call_later(0.1, self._tick)

Listeners._tick = fast_tick
"""


@pytest.fixture(params=["http", "https"])
def start(request, serve, tmp_path):
    """Gives a server, and a socket that is connected to it."""
    (tmp_path / "sitecustomize.py").write_text(FAST_CLOCK)
    tls = Tls(tmp_path) if request.param == "https" else None

    def start(*flags):
        flags = *flags, *(tls.flags if tls else ())
        server = serve({"large": LARGE}, *flags, env={"PYTHONPATH": str(tmp_path)})
        return server, tls.connect(server) if tls else connect(server, "http")

    return start


def ask(client, *fields, model_seconds=0):
    value = document([model_seconds], parameters={"binary_data_output": True})
    client.sendall(http_request(value, *fields, model="large"))
    response = http.client.HTTPResponse(client)
    response.begin()
    assert response.status == 200
    return response


def read_slowly(response, seconds):
    size = 0
    with response:
        while piece := response.read(SIZE // 64):
            size += len(piece)
            time.sleep(seconds / 64)
    return size


def test_a_slow_models_last_answer_on_a_connection_is_read_whole(start):
    _, client = start()
    with client:
        assert read_slowly(ask(client, "Connection: close", model_seconds=1), 1.5) > SIZE


def test_bytes_that_follow_the_last_request_do_not_reset_its_answer(start):
    _, client = start()
    with client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
        response = ask(client, "Connection: close")
        size = len(response.read(SIZE - (1 << 19)))
        time.sleep(0.2)  # the kernel takes the rest
        client.sendall(b"\r\n")
        assert size + read_slowly(response, 1) > SIZE


def test_a_download_outlasts_sigterm(start):
    server, client = start()
    with client:
        response = ask(client)
        server.process.terminate()
        assert read_slowly(response, 3.5) > SIZE
    assert server.process.wait(20) == 0


def test_a_grpc_download_outlasts_sigterm(serve):
    server, size = serve({"large": LARGE}), 0
    with Peer(server, window=2 * SIZE) as peer:
        more = frame(WINDOW_UPDATE, 0, 0, (SIZE // 64).to_bytes(4, "big"))
        message = framed(infer_message(b"\0", model="large"))
        peer.send(
            frame(HEADERS, END_HEADERS, 1, peer.block()) + frame(DATA, END_STREAM, 1, message)
        )
        peer.next(HEADERS)
        server.process.terminate()
        for step in range(1, 65):
            peer.send(more)
            while size < step * SIZE // 64:
                size += len(peer.next(DATA)[3])
            time.sleep(3 / 64)
        assert peer.next(HEADERS)[3]["grpc-status"] == "0"
    assert server.process.wait(20) == 0


def test_a_client_that_reads_nothing_is_dropped(start):
    server, client = start("--stream-stall-seconds=2")
    with client, ask(client):
        select.select([client], [], [], 30)
        wait_until(lambda: not server.has_connections(), "the server to drop it", 10)


def test_the_exit_timeout_ends_a_download(start):
    server, client = start("--exit-timeout-secs=0.5", "--stream-stall-seconds=600")
    with client, ask(client):
        server.process.terminate()
        assert server.process.wait(20) == 0
