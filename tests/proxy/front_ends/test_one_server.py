"""A server with front ends is still one server."""

import json
import secrets
import select
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from stubd.base.settings import Settings
from stubd.front_ends import pool
from tests.support.commands import stubd_json
from tests.support.http2 import Peer
from tests.support.models import model, signature, write_models
from tests.support.server import suspended
from tests.support.waiting import wait_until
from tests.support.wire import (
    GATED,
    MIRROR,
    bytes_in_flight,
    document,
    http_head,
    http_request,
    raw_http,
)

ROOM = 1 << 20
COUNTING = """
class TritonPythonModel:
    calls = 0

    def execute(self, requests):
        self.calls += 1
        return [answer(OUT=np.int32([[len(requests), self.calls]])) for _ in requests]
"""
BATCHES = "max_batch_size: 2\n" + signature("INT32")
MODELS = {
    "mirror": MIRROR,
    "gated": GATED,
    "echo": model(config=signature("INT32")),
    "pairs": model(
        COUNTING, BATCHES + "dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    ),
    "cached": model(COUNTING, BATCHES + "response_cache { enable: true }"),
    "steps": model(
        COUNTING,
        BATCHES + "sequence_batching { max_sequence_idle_microseconds: 60000000 oldest {} }",
    ),
    "changing": model(config=signature("INT32")),
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        MODELS,
        "--front-ends=2",
        "--model-control-mode=explicit",
        "--load-model=*",
        "--cache-config=local,size=100000",
        "--allow-client-shm=true",
        f"--max-bytes-in-flight={ROOM}",
    )


def connections(server):
    """How many connections each front end has."""
    sockets = (each.net_connections() for each in server.front_ends())
    return [sum(each.status == "ESTABLISHED" for each in some) for some in sockets]


@contextmanager
def one_on_each(server):
    wait_until(lambda: connections(server) == [0, 0], "earlier clients to leave")
    with raw_http(server) as first, raw_http(server) as second:
        wait_until(lambda: connections(server) == [1, 1], "each front end to get a connection")
        yield first, second


def ask(client, name, value):
    client.send(http_request(value, model=name))
    return client.reply()


def post(client, path, value=None):
    body = json.dumps(value or {}).encode()
    client.send(b"POST /v2/%b HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (path, len(body), body))
    return client.reply()


def test_requests_from_different_front_ends_share_a_batch(server):
    with one_on_each(server) as clients:
        for client in clients:
            client.send(http_request(document([1], shape=[1, 1]), model="pairs"))
        assert [client.reply().data for client in clients] == [[2, 1], [2, 1]]
    statistics = server.statistics("pairs")
    assert (statistics["inference_count"], statistics["execution_count"]) == (2, 1)


def test_a_sequence_may_move_between_front_ends(server):
    with one_on_each(server) as clients:
        for step in range(4):
            flags = {"sequence_id": 7, "sequence_start": step == 0, "sequence_end": step == 3}
            reply = ask(clients[step % 2], "steps", document([1], shape=[1, 1], parameters=flags))
            assert reply.data == [1, step + 1]


def test_front_ends_share_the_response_cache(server):
    with one_on_each(server) as clients:
        replies = [ask(client, "cached", document([1], shape=[1, 1])) for client in clients]
    assert [reply.data for reply in replies] == [[1, 1], [1, 1]]


def test_a_reload_through_one_front_end_holds_at_once_in_the_other(server):
    with one_on_each(server) as (loader, asker):
        assert ask(asker, "changing", document([1])).data == [1]
        write_models(server.repository, {"changing": model(config=signature("FP32"))})
        assert post(loader, b"repository/models/changing/load").status == 200
        assert ask(asker, "changing", document([0.5], "FP32")).data == [0.5]
        assert b"expects 'FP32'" in ask(asker, "changing", document([1])).body
        assert post(loader, b"repository/models/changing/unload").status == 200
        assert ask(asker, "changing", document([0.5], "FP32")).status == 404


def test_a_region_is_registered_and_unregistered_for_all_front_ends(server):
    path = Path("/dev/shm", f"stubd-test-{secrets.token_hex(6)}")
    place = {"shared_memory_region": "r", "shared_memory_byte_size": 4}
    request = {"inputs": [{"name": "IN", "datatype": "INT32", "shape": [1], "parameters": place}]}
    with one_on_each(server) as (owner, user):
        for value in 5, 6:  # the second region has the first one's name
            path.write_bytes(np.int32(value).tobytes())
            region = {"key": f"/{path.name}", "byte_size": 4}
            registered = post(owner, b"systemsharedmemory/region/r/register", region)
            path.unlink()  # as a client may, once the server has it
            assert registered.status == 200
            assert ask(user, "echo", request).data == [value]
            assert post(owner, b"systemsharedmemory/region/r/unregister").status == 200
            assert ask(user, "echo", request).status == 404


def test_a_count_of_classes_beyond_64_bits_means_all(server):
    outputs = [{"name": "OUT", "parameters": {"classification": 10**30}}]
    body = json.dumps(document([7], outputs=outputs, unread=float("nan")))  # NaN: the exact parser
    assert server.post("/v2/models/echo/infer", data=body).json()["outputs"][0]["data"] == ["7:0"]


def test_the_bytes_in_flight_are_the_whole_servers(server):
    head = http_head(f"Content-Length: {ROOM * 3 // 4}")
    with one_on_each(server) as (holder, latecomer):
        holder.send(head + bytes(ROOM // 2))
        wait_until(lambda: bytes_in_flight(server, ROOM) >= ROOM // 2, "the body to be counted")
        latecomer.send(head)
        assert b"--max-bytes-in-flight" in latecomer.reply().body
    wait_until(lambda: bytes_in_flight(server, ROOM) == 0, "all bytes to be given back")


def test_a_few_grpc_connections_are_spread_evenly_whatever_http_does(server):
    with ExitStack() as stack:
        wait_until(lambda: connections(server) == [0, 0], "earlier clients to leave")
        for number in range(1, 5):
            peer = stack.enter_context(Peer(server))
            peer.send(peer.request(1, b"x"))
            assert peer.answer() == b"x"
            assert server.is_ready()
            wait_until(lambda n=number: sum(connections(server)) == n, "the probe to leave")
        assert connections(server) == [2, 2]


def test_a_probe_fails_while_the_first_process_is_stopped(server):
    with one_on_each(server) as (prober, _):
        with suspended(psutil.Process(server.pid)):
            prober.send(b"GET /v2/health/live HTTP/1.1\r\n\r\n")
            assert not select.select([prober.socket], [], [], 0.3)[0]
        assert prober.reply().status == 200


def test_health_lists_the_front_ends(server):
    with one_on_each(server):
        (health,) = stubd_json(server, "health")["servers"]
    listed = [(each["pid"], each["state"], each["connections"]) for each in health["front_ends"]]
    assert sorted(listed) == sorted((each.pid, "ready", 1) for each in server.front_ends())


def test_an_idle_connection_in_another_front_end_makes_room(serve):
    server = serve({"mirror": MIRROR, "gated": GATED}, "--front-ends=2", "--max-connections=2")
    for turn in 0, 1:  # so that the newcomer is offered to each of the two first
        with one_on_each(server) as clients:
            busy, idle = clients[turn], clients[1 - turn]
            busy.send(http_request(document([1], id=f"busy{turn}"), model="gated"))
            server.wait_at_gate(f"busy{turn}")
            with raw_http(server) as newcomer:
                assert ask(newcomer, "mirror", document([2])).data == [2]
            assert idle.is_closed()
            server.open_gate(f"busy{turn}")
            assert busy.reply().data == [1]


def test_front_ends_follow_the_logs_format_and_keep_their_lines_whole(serve):
    server = serve({"echo": MODELS["echo"]}, "--front-ends=2", "--access-log=true")
    with one_on_each(server) as clients:
        assert post(clients[0], b"logging", {"log_format": "json"}).status == 200
        for number in range(100):
            assert ask(clients[number % 2], "echo", document([1], id=str(number))).data == [1]
    server.stop()
    entries = [json.loads(line) for line in server.log.splitlines() if "queue_ms" in line]
    assert sorted(int(each["id"]) for each in entries) == list(range(100))


def test_relative_paths_mean_the_same_in_a_front_end(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "conf", "lib":
        Path(folder).mkdir()
    Path("conf/keys").write_text("secret")
    Path("lib/sitecustomize.py").write_text("import sys\nprint('imported by', sys.orig_argv[-1])")
    flags = "--front-ends=1", "--api-keys-file=conf/keys", "--access-log-file=conf/access.log"
    server = serve({}, *flags, env={"PYTHONPATH": "lib", "PYTHONUNBUFFERED": "1"})
    reply = server.post("/v2/models/absent/infer", headers={"Authorization": "Bearer secret"})
    assert reply.status_code == 404
    wait_until(lambda: "absent" in Path("conf/access.log").read_text(), "the request's line")
    assert "imported by stubd.front_ends.main" in server.log


@pytest.mark.parametrize(
    ("cores", "settings", "count"),
    [
        (2, {}, 0),
        (5, {}, 0),
        (6, {}, 3),
        (16, {}, 8),
        (192, {}, 8),
        (16, {"front_ends": 0}, 0),
        (1, {"front_ends": 12}, 12),
        (16, {"allow_http": False, "allow_grpc": False}, 0),
    ],
)
def test_the_default_count_follows_the_usable_cores(monkeypatch, cores, settings, count):
    monkeypatch.setattr(pool, "usable_cores", lambda: cores)
    assert pool.front_end_count(Settings(**settings)) == count
