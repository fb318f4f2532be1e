"""A second server on the same ports replaces the first, and no request fails."""

import http.client
import json
import signal
import socket
import threading
from contextlib import ExitStack, closing

import psutil
import pytest
import requests

from stubd.protocols import sockets
from tests.support.faults import in_background
from tests.support.models import model
from tests.support.waiting import wait_until
from tests.support.wire import RawHttp, call, document, http_request, infer_message, raw_http

SHARED = "--reuse-http-port=true", "--reuse-grpc-port=true"
MODELS = {
    "mirror": model("""
    class TritonPythonModel:
        def initialize(self, args):
            if os.environ.get("SLOW_TO_LOAD"):
                hold("load")

        def execute(self, requests):
            return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
    """)
}


def ports_of(server, *names):
    return [f"--{name}-port={server.address(name).rpartition(':')[2]}" for name in names]


def listening_ports(server):
    found = psutil.Process(server.pid).net_connections()
    return {each.laddr.port for each in found if each.status == "LISTEN"}


def test_a_shared_port_is_joined_only_once_the_models_have_loaded(serve):
    server = serve(MODELS, *SHARED, env={"SLOW_TO_LOAD": "1"}, wait=False)
    server.wait_at_gate("load")
    assert len(listening_ports(server)) == 1  # for metrics
    server.open_gate("load")
    server.wait_until_started()
    assert len(listening_ports(server)) == 3


def test_no_request_fails_while_one_server_replaces_another(serve):
    old, is_done = serve(MODELS, *SHARED), threading.Event()
    address, body = old.address("http"), json.dumps(document())

    def post(connection):
        connection.request("POST", "/v2/models/mirror/infer", body)
        response = connection.getresponse()
        assert (response.status, bool(response.read())) == (200, True)

    def on_new_connections():
        while not is_done.is_set():
            with closing(http.client.HTTPConnection(address)) as connection:
                post(connection)

    def on_a_kept_connection():
        with closing(http.client.HTTPConnection(address)) as connection:
            while not is_done.is_set():
                post(connection)

    def over_grpc():
        while not is_done.is_set():
            call(old, infer_message(), timeout=30)

    clients = [
        in_background(each) for each in (on_new_connections, on_a_kept_connection, over_grpc)
    ]
    try:
        serve(MODELS, *SHARED, *ports_of(old, "http", "grpc"))
        old.process.terminate()
        assert old.process.wait(30) == 0
    finally:
        is_done.set()
    assert [client.exception(30) for client in clients] == [None] * 3


def test_connections_that_the_kernel_had_queued_are_served(serve):
    server = serve(MODELS, *SHARED)
    with ExitStack() as stack:
        server.process.send_signal(signal.SIGSTOP)
        try:
            clients = [stack.enter_context(raw_http(server)) for _ in range(50)]
            for client in clients:
                client.send(http_request(document([1])))
            server.process.terminate()
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert [client.reply().data for client in clients] == [[1]] * 50


def test_a_socket_that_is_being_given_up_takes_no_new_client(monkeypatch, tmp_path):
    monkeypatch.setattr(sockets, "_MIGRATION", tmp_path / "absent")
    with sockets.bind_port("127.0.0.1", 0, shared=True) as listener:
        listener.listen()
        with socket.create_connection(listener.getsockname()) as earlier:
            sockets.stop_handshakes(listener)
            with pytest.raises(TimeoutError):
                socket.create_connection(listener.getsockname(), timeout=0.2)
            earlier.sendall(b"x")
            [accepted] = sockets.waiting_clients(listener, 10)
            with accepted:
                assert accepted.recv(1) == b"x"


def test_an_idle_connection_is_served_once_more_and_told_to_close(serve):
    server = serve(MODELS, *SHARED)
    with raw_http(server) as client:
        client.send(http_request(document([1])))
        client.reply()
        server.process.terminate()
        wait_until(lambda: not listening_ports(server), "the server to give up its ports")
        client.send(http_request(document([2])))
        reply = client.reply()
        assert (reply.data, reply.headers["Connection"]) == ([2], "close")


def test_the_metrics_port_and_the_unix_socket_pass_to_the_new_server(serve, tmp_path_factory):
    path = tmp_path_factory.mktemp("unix") / "s"
    flags = *SHARED, f"--http-unix-socket={path}"
    old = serve(MODELS, *flags)
    new = serve(MODELS, *flags, *ports_of(old, "http", "grpc", "metrics"))
    old.process.terminate()
    assert old.process.wait(30) == 0
    assert new.address("metrics") == old.address("metrics")
    assert requests.get(new.url("/metrics", "metrics")).ok
    with RawHttp(socket.socket(socket.AF_UNIX)) as client:
        client.socket.connect(str(path))
        client.send(http_request(document([1])))
        assert client.reply().data == [1]
