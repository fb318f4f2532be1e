"""At a limit on connections, the longest idle one makes room."""

import resource
from contextlib import ExitStack

from tests.support.http2 import GOAWAY, Peer
from tests.support.tls import Tls
from tests.support.waiting import wait_until
from tests.support.wire import (
    GATED,
    MIRROR,
    RawHttp,
    connect,
    document,
    http_request,
    raw_http,
)

MODELS = {"mirror": MIRROR, "gated": GATED}


def echo(client):
    client.send(http_request(document([1])))
    return client.reply().data == [1]


def test_the_longest_idle_connection_is_closed_and_a_busy_one_is_not(serve, front_ends):
    # Each front end knows only which of its own connections has been idle longest.
    server = serve(MODELS, "--max-connections=3", f"--front-ends={min(front_ends, 1)}")
    with raw_http(server) as busy, raw_http(server) as older, raw_http(server) as idlest:
        busy.send(http_request(document([1], id="busy"), model="gated"))
        server.wait_at_gate("busy")
        assert echo(idlest) and echo(older)
        with raw_http(server) as newest:
            assert echo(newest)
            assert idlest.is_closed()
            assert echo(older)
        server.open_gate("busy")
        assert busy.reply().data == [1]


def test_an_idle_grpc_connection_is_told_before_it_is_closed(serve):
    server = serve(MODELS, "--max-connections=1")
    with Peer(server) as peer:
        peer.send(peer.request(1, b"x"))
        assert peer.answer() == b"x"
        wait_until(server.is_ready, "a probe to be admitted", 10)
        assert peer.next(GOAWAY)[3] == (1).to_bytes(4, "big") + bytes(4)


def test_idle_connections_leave_the_descriptors_to_replace_a_stub(serve):
    server = serve({"mirror": MIRROR})
    server.limit_socket_owners(resource.RLIMIT_NOFILE, 256)
    with ExitStack() as stack:
        for _ in range(400 * len(server.socket_owners())):
            stack.enter_context(connect(server, "http"))
        assert echo(stack.enter_context(raw_http(server)))
        assert all(each.num_fds() <= 256 - 48 for each in server.socket_owners())
        [stub] = server.stubs()
        stub.kill()
        wait_until(lambda: server.stubs() not in ([], [stub]), "a new stub")
        wait_until(server.is_ready, "the new stub to be ready")
        assert server.infer("mirror", IN=[0.5] * 10_000)["IN"].size == 10_000


def test_connections_that_never_begin_their_handshake_make_room_too(serve, tmp_path):
    tls = Tls(tmp_path)
    server = serve({"mirror": MIRROR}, *tls.flags)
    server.limit_socket_owners(resource.RLIMIT_NOFILE, 256)
    with ExitStack() as stack:
        for _ in range(300 * len(server.socket_owners())):
            stack.enter_context(connect(server, "http"))
        assert echo(stack.enter_context(RawHttp(tls.connect(server))))
