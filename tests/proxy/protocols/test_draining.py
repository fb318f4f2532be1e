"""Clients are sent elsewhere at SIGTERM, or at a connection's greatest age, and no call fails."""

import queue
import time

import grpc
import pytest
from tritonclient.grpc import service_pb2_grpc

from tests.support.faults import in_background
from tests.support.http2 import GOAWAY, PING, RST_STREAM, Peer, frame
from tests.support.models import model
from tests.support.waiting import wait_until
from tests.support.wire import GATED, MIRROR, call, document, http_request, infer_message, raw_http

MODELS = {"mirror": MIRROR, "gated": GATED}
ANY_STREAM, REFUSED_STREAM, ACK = (1 << 31) - 1, 7, 1


def last_stream(peer):
    return int.from_bytes(peer.next(GOAWAY)[3][:4], "big")


def hold_a_call(server):
    held = in_background(call, server, infer_message(model="gated", id="held"))
    server.wait_at_gate("held")
    return held


def test_sigterm_sends_goaway_in_two_steps_while_a_call_is_open(serve):
    server = serve(MODELS, "--reuse-grpc-port=true")
    held = hold_a_call(server)
    with Peer(server) as peer:
        peer.send(peer.request(1, b"before"))
        assert peer.answer() == b"before"
        server.process.terminate()
        peer.socket.settimeout(10)
        assert last_stream(peer) == ANY_STREAM
        ping = peer.next(PING)[3]
        crossing = peer.request(3, b"crossed the GOAWAY")
        peer.send(crossing + frame(PING, ACK, 0, ping) + peer.request(5, b"too late"))
        assert last_stream(peer) == 3
        assert peer.next(RST_STREAM)[2:] == (5, REFUSED_STREAM.to_bytes(4, "big"))
        assert peer.answer() == b"crossed the GOAWAY"
        assert peer.next() is None
    server.open_gate("held")
    assert held.result(30).raw_output_contents
    assert server.process.wait(30) == 0


def test_a_channel_moves_to_its_second_server_without_a_failed_call(serve):
    first, second = serve(MODELS), serve(MODELS)
    held = hold_a_call(first)
    with grpc.insecure_channel(f"ipv4:{first.address('grpc')},{second.address('grpc')}") as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        infer(infer_message())
        first.process.terminate()
        wait_until(
            lambda: infer(infer_message()) and second.statistics("mirror")["inference_count"],
            "the second server to be called",
        )
    first.open_gate("held")
    assert held.result(30).raw_output_contents


def test_an_open_stream_is_served_until_the_exit_timeout(serve):
    server, outgoing = serve(MODELS, "--exit-timeout-secs=5"), queue.SimpleQueue()
    with grpc.insecure_channel(server.address("grpc")) as channel:
        service = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        answers = service.ModelStreamInfer(iter(outgoing.get, None), timeout=30)
        outgoing.put(infer_message())
        assert not next(answers).error_message
        server.process.terminate()
        time.sleep(2.5)
        outgoing.put(infer_message())
        assert not next(answers).error_message
        with pytest.raises(grpc.RpcError, match="shutting down"):
            next(answers)
        outgoing.put(None)
    assert server.process.wait(30) == 0


def test_a_request_that_was_arriving_is_served_and_a_new_client_is_refused(serve):
    server, request = serve(MODELS), http_request(document([7]))
    with raw_http(server) as client:
        client.send(request + request[:-5])
        client.reply()
        server.process.terminate()
        wait_until(lambda: not server.is_ready(), "the server to stop being ready")
        assert server.post("/v2/models/mirror/infer", document()).status_code == 503
        client.send(request[-5:])
        reply = client.reply()
        assert (reply.data, reply.headers["Connection"]) == ([7], "close")


def test_idle_clients_do_not_hold_up_the_exit(serve):
    server = serve(MODELS, "--exit-timeout-secs=600")
    with raw_http(server) as client, Peer(server) as peer:
        client.send(http_request(document()))
        peer.send(peer.request(1, b"x"))
        assert client.reply().data and peer.answer()
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_a_load_under_way_does_not_hold_up_the_exit(serve):
    slow = model("hold('load')\nclass TritonPythonModel: ...")
    server = serve({"slow": slow}, "--model-control-mode=explicit", "--exit-timeout-secs=600")
    loading = in_background(server.post, "/v2/repository/models/slow/load")
    server.wait_at_gate("load")
    server.process.terminate()
    assert loading.result(20).status_code == 503
    assert server.process.wait(20) == 0


def test_an_aged_connection_is_sent_away_and_its_open_call_finishes(serve):
    server = serve(MODELS, "--grpc-max-connection-age=300")
    held = hold_a_call(server)
    with Peer(server) as peer:
        peer.socket.settimeout(10)
        assert last_stream(peer) == ANY_STREAM
        peer.send(frame(PING, ACK, 0, peer.next(PING)[3]))
        assert last_stream(peer) == 0
    server.open_gate("held")
    assert held.result(30).raw_output_contents


def test_the_grace_after_the_greatest_age_ends_an_open_call(serve):
    server = serve(MODELS, "--grpc-max-connection-age=500", "--grpc-max-connection-age-grace=500")
    assert hold_a_call(server).exception(10).code() == grpc.StatusCode.UNAVAILABLE
    wait_until(lambda: server.marks("cancelled"), "the model to see the cancellation")
