"""An HTTP client may close its sending side and still read. One that closes both has gone."""

import http.client
import json
import socket

import pytest

from tests.support.models import model
from tests.support.waiting import wait_until
from tests.support.wire import GATED, MIRROR, RawHttp, connect, document, http_request

# It sends one event, and a second one when the gate that its request's id names has opened.
PAUSING = model(
    """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        sender, gate = request.get_response_sender(), request.request_id()
        sender.send(answer(OUT=[1]))
        while not (SCRATCH / gate).exists():
            if sender.is_cancelled():
                mark("cancelled", gate)
                break
            time.sleep(0.005)
        sender.send(answer(OUT=[2]), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
""",
    "model_transaction_policy { decoupled: true }",
)


@pytest.fixture(scope="module")
def unix_path(tmp_path_factory, front_ends):
    return tmp_path_factory.mktemp("half") / "s"


@pytest.fixture(scope="module")
def server(serve_for_module, unix_path):
    models = {"gated": GATED, "mirror": MIRROR, "pausing": PAUSING}
    return serve_for_module(models, f"--http-unix-socket={unix_path}")


@pytest.fixture(params=["tcp", "unix"])
def client(request, server, unix_path):
    if request.param == "tcp":
        connection = connect(server, "http")
    else:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(30)
        connection.connect(str(unix_path))
    with connection:
        yield connection


@pytest.fixture
def gate(request):
    return request.node.name.translate(str.maketrans("[]", "__"))


def half_close(server, client):
    client.shutdown(socket.SHUT_WR)
    assert server.infer("mirror", IN=[1])  # so the server has seen the end of the input


def begin_stream(client, gate):
    wire = http_request({"id": gate}, model="pausing").replace(b"/infer", b"/generate_stream")
    client.sendall(wire)
    response = http.client.HTTPResponse(client)
    response.begin()
    assert json.loads(response.readline().removeprefix(b"data: "))["OUT"] == 1
    assert response.readline() == b"\n"
    return response


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_client_that_half_closes_gets_its_answer(server, client, gate, version):
    client.sendall(http_request(document([7], id=gate), model="gated", version=version))
    half_close(server, client)
    (server.scratch / gate).touch()
    with RawHttp(client) as reader:
        assert reader.reply().data == [7]
        assert reader.is_closed()


def test_pipelined_requests_before_a_half_close_are_all_answered(server, client, gate):
    requests = [http_request(document([number], id=gate), model="gated") for number in range(3)]
    client.sendall(b"".join(requests) + b"POST /never-finished")
    half_close(server, client)
    (server.scratch / gate).touch()
    with RawHttp(client) as reader:
        assert [reader.reply().data for _ in requests] == [[0], [1], [2]]
        assert reader.is_closed()


def test_a_stream_goes_on_after_a_half_close(server, client, gate):
    with begin_stream(client, gate) as response:
        half_close(server, client)
        (server.scratch / gate).touch()
        assert json.loads(response.read().removeprefix(b"data: "))["OUT"] == 2
    assert client.recv(1) == b""


@pytest.mark.parametrize("half_closes_first", [False, True])
def test_a_client_that_has_gone_cancels_its_request(server, client, gate, half_closes_first):
    client.sendall(http_request(document(id=gate), model="gated"))
    wait_until(lambda: server.marks(f"at-{gate}"), "the model to begin")
    if half_closes_first:
        half_close(server, client)
    client.close()
    wait_until(lambda: gate in server.marks("cancelled"), "the cancellation")


def test_a_client_that_has_gone_cancels_its_silent_stream(server, client, gate):
    begin_stream(client, gate).close()
    client.close()
    wait_until(lambda: gate in server.marks("cancelled"), "the cancellation")
