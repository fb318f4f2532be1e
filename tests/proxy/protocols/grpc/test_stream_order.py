"""A stream's answers come in the order of its requests, except those of a decoupled model."""

import queue
from contextlib import contextmanager

import pytest

from tests.support.models import model
from tests.support.server import tensors
from tests.support.waiting import wait_until
from tests.support.wire import GATED, MIRROR, bytes_in_flight

ROOM = 1 << 20
STREAMS = """
class TritonPythonModel:
    def execute(self, requests):
        final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        requests[0].get_response_sender().send(answer(OUT=[1]), final)
"""
MODELS = {
    "gated": GATED,
    "mirror": MIRROR,
    "streams": model(STREAMS, "model_transaction_policy { decoupled: true }"),
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(MODELS, f"--max-bytes-in-flight={ROOM}")


@contextmanager
def stream_behind_gate(server, gate):
    """Yields a stream's answers, once all its requests but the first have ended."""
    client, answers = server.client("grpc"), queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result.get_response().id))
    ran = server.statistics("mirror")["inference_count"]
    requests = ("gated", gate), ("mirror", "a"), ("absent", "b"), ("mirror", "c"), ("streams", "d")
    try:
        for name, request_id in requests:
            client.async_stream_infer(name, tensors("grpc", IN=[1]), request_id=request_id)
        wait_until(lambda: server.statistics("mirror")["inference_count"] == ran + 2, "the others")
        assert answers.get(timeout=30) == "d"
        yield answers
    finally:
        client.stop_stream(cancel_requests=True)


def test_answers_and_refusals_wait_for_those_of_earlier_requests(server):
    with stream_behind_gate(server, "first") as answers:
        server.open_gate("first")
        first, a, b, c = (answers.get(timeout=30) for _ in range(4))
    assert (first, a, c) == ("first", "a", "c") and "unknown model" in str(b)


def test_held_answers_are_freed_when_the_client_leaves(server):
    with stream_behind_gate(server, "never"):
        assert bytes_in_flight(server, ROOM) > 3 << 10
    wait_until(lambda: bytes_in_flight(server, ROOM) == 0, "all bytes to be given back")
