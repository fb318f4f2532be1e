"""A front end that dies costs only its own connections."""

import os
import select
import signal

import numpy as np
import pytest

from tests.support.commands import stubd
from tests.support.front_ends import front_ends, heap_bytes, kill_and_await_successor, owner_of
from tests.support.models import model, signature
from tests.support.server import is_alive, suspended
from tests.support.waiting import wait_until
from tests.support.wire import (
    GATED,
    binary_body,
    bytes_in_flight,
    document,
    http_head,
    http_request,
    raw_http,
)

ROOM = 256 << 20
# It keeps its first input, and says what that holds now.
KEEPING = """
class TritonPythonModel:
    kept = None

    def execute(self, requests):
        if self.kept is None:
            self.kept = given(requests[0])
        return [answer(OUT=np.uint8([self.kept.min(), self.kept.max()]))]
"""
TWO = "instance_group { count: 2 kind: KIND_CPU }"
MODELS = {"gated": GATED | {"config.pbtxt": TWO}, "keeps": model(KEEPING, signature("UINT8"))}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(MODELS, "--front-ends=2", f"--max-bytes-in-flight={ROOM}")


def test_its_requests_are_cancelled_and_the_others_go_on(server):
    with raw_http(server) as lost, raw_http(server) as spared:
        victim = owner_of(server, lost)
        assert owner_of(server, spared) != victim
        for client, gate in (lost, "lost"), (spared, "spared"):
            client.send(http_request(document([1], id=gate), model="gated"))
            server.wait_at_gate(gate)
        stubs = server.stubs()
        kill_and_await_successor(server, victim)
        assert lost.is_closed()
        wait_until(lambda: server.marks("cancelled") == ["lost"], "the model to see it cancelled")
        server.open_gate("spared")
        assert spared.reply().data == [1]
    assert server.stubs() == stubs
    server.wait_for_log(f"(pid {victim.pid}) was killed by SIGKILL")
    assert sum(each["restarts"] for each in front_ends(server)) >= 1


def test_its_memory_is_reclaimed(server):
    with raw_http(server) as client:
        client.send(http_head(f"Content-Length: {100 << 20}") + bytes(64 << 20))
        wait_until(lambda: bytes_in_flight(server, ROOM) >= 64 << 20, "the body to be counted")
        assert heap_bytes(server) >= 64 << 20
        kill_and_await_successor(server, owner_of(server, client))
    assert bytes_in_flight(server, ROOM) == 0
    assert heap_bytes(server) < 16 << 20


def test_an_input_that_a_model_keeps_outlives_the_front_end_that_read_it(server):
    path = "/v2/models/keeps/infer"
    assert server.post(path, **binary_body(b"\7" * 100_001)).json()["outputs"][0]["data"] == [7, 7]
    for process in server.front_ends():
        kill_and_await_successor(server, process)
    for _ in range(4):
        assert server.infer("keeps", IN=np.full(100_001, 9, np.uint8))["OUT"].tolist() == [7, 7]


def test_a_stopped_front_end_shows_in_health_and_gets_no_new_clients(server):
    stopped = server.front_ends()[0]
    with suspended(stopped):
        result = stubd(server, "health")
        assert result.returncode == 1 and "stopped" in result.stdout

        def four_in_a_row_are_served():
            for _ in range(4):
                with raw_http(server) as client:
                    client.send(b"GET /v2/health/live HTTP/1.1\r\n\r\n")
                    if not select.select([client.socket], [], [], 1)[0]:
                        return False
            return True

        wait_until(four_in_a_row_are_served, "clients to go to the other front end")


def test_front_ends_die_with_the_first_process_even_if_stopped(serve):
    server = serve({}, "--front-ends=2")
    processes = server.front_ends()
    processes[0].suspend()
    os.kill(server.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, processes)), "the front ends to die")


def test_a_signal_to_every_process_still_lets_requests_finish(serve):
    server = serve(MODELS, "--front-ends=2")
    with raw_http(server) as client:
        client.send(http_request(document([1], id="slow"), model="gated"))
        server.wait_at_gate("slow")
        for process in server.front_ends():
            process.send_signal(signal.SIGINT)
            process.terminate()
        server.process.terminate()
        server.wait_for_log("SIGTERM")
        server.open_gate("slow")
        assert client.reply().data == [1]
    assert server.process.wait(30) == 0
    assert "front end" not in server.log.partition("SIGTERM")[2]
    assert "Its connections are lost" not in server.log


def test_a_server_whose_front_ends_cannot_start_says_so(serve, tmp_path):
    refusal = "import os, sys\nif 'stubd.front_ends.main' in sys.orig_argv:\n    os._exit(3)\n"
    (tmp_path / "sitecustomize.py").write_text(refusal)
    server = serve({}, "--front-ends=1", env={"PYTHONPATH": str(tmp_path)}, wait=False)
    assert server.process.wait(60) != 0
    assert "exited with code 3" in server.log and "--front-ends=0" in server.log
