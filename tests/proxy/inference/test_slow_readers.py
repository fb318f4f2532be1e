"""A stream's sender waits for a slow reader, and is freed of one that has stopped."""

import time
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.inside import DECOUPLED, MIB, cases, run, tooled
from tests.support.waiting import wait_until

PIECE_BYTES = 256 << 10
PIECES = 200
# The buffer, the sender's credit, and what the kernel and a gRPC client hold.
MOST_AHEAD_BYTES = 24 * MIB

FLOOD = tooled(
    f"""
    def flood(request, name, size, count):
        sender, piece = request.get_response_sender(), np.array([b"x" * size], object)
        for index in range(count):
            sender.send(answer(OUT=piece))
            if size == {PIECE_BYTES}:
                mark(name, index)
            if sender.is_cancelled():
                mark(name + "-cancelled")
                break
        sender.send(flags=FINAL)

    class TritonPythonModel:
        def execute(self, requests):
            name = requests[0].request_id()
            size, count = (1000, 6000) if name == "crumbs" else ({PIECE_BYTES}, {PIECES})
            threading.Thread(target=flood, args=(requests[0], name, size, count)).start()
    """,
    DECOUPLED,
)

READER = cases("""
    def sent(name):
        return len((SCRATCH / name).read_text().splitlines()) if (SCRATCH / name).exists() else 0

    def slowly(request):
        leads = []
        for each in asking("flood", {"request_id": "bls"}).exec(decoupled=True):
            if each.output_tensors() or each.has_error():
                leads.append(sent("bls") - len(leads) - len(got(each)))
                time.sleep(0.003)
        return leads

    def stops(request):
        responses = asking("flood", {"request_id": "bls"}).exec(decoupled=True)
        until((SCRATCH / "bls-cancelled").exists)
        return failure(list(responses)[-1])

    def nibbles(request):
        count = 0
        for each in asking("flood", {"request_id": "crumbs"}).exec(decoupled=True):
            assert not each.has_error(), each.error().message()
            count += len(each.output_tensors())
            if count < 100:
                time.sleep(0.025)
        return count

    def walks_away(request):
        asking("flood", {"request_id": "left"}).exec(decoupled=True)
""")
MODELS = {"flood": FLOOD, "reader": READER}
SMALL_BUFFER = "--stream-buffer-bytes=100000"


@contextmanager
def read_grpc(server):
    # With probing on, the client would widen its window and do the buffering itself.
    options = [("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.address("grpc"), options) as channel:
        request = service_pb2.ModelInferRequest(model_name="flood", id="grpc")
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]))


@contextmanager
def read_events(server):
    with server.post("/v2/models/flood/generate_stream", {"id": "sse"}, stream=True) as response:
        yield (line for line in response.iter_lines(1 << 16) if line)


READERS = {"grpc": read_grpc, "sse": read_events}


@pytest.fixture(scope="module")
def patient(serve_for_module):
    return serve_for_module(MODELS, SMALL_BUFFER)


@pytest.fixture(scope="module")
def impatient(serve_for_module):
    return serve_for_module(MODELS, SMALL_BUFFER, "--stream-stall-seconds=1.5")


@pytest.mark.parametrize("way", READERS)
def test_a_sender_stays_near_a_slow_client_and_loses_nothing(patient, way):
    leads = []
    with READERS[way](patient) as pieces:
        for index, _ in enumerate(pieces):
            leads.append(len(patient.marks(way)) - index)
            time.sleep(0.01)  # the slowness under test
    assert len(leads) == PIECES
    assert max(leads) * PIECE_BYTES < MOST_AHEAD_BYTES


def test_a_sender_stays_near_a_slow_model_and_loses_nothing(patient):
    leads = run(patient, "reader", "slowly")
    assert len(leads) == PIECES
    assert np.max(leads) * PIECE_BYTES < 4 * MIB


def test_a_stream_that_its_caller_has_dropped_runs_to_its_end(patient):
    run(patient, "reader", "walks_away")
    wait_until(lambda: len(patient.marks("left")) == PIECES, "the stream to end")


@pytest.mark.parametrize("way", READERS)
def test_a_client_that_stops_reading_is_cancelled(impatient, way):
    with READERS[way](impatient) as pieces:
        wait_until(lambda: impatient.marks(f"{way}-cancelled"), "the sender to be freed")
        assert len(impatient.marks(way)) * PIECE_BYTES < MOST_AHEAD_BYTES
        assert "--stream-stall-seconds" in str(list(pieces)[-1])


def test_a_model_that_stops_reading_is_cancelled(impatient):
    code, message = run(impatient, "reader", "stops")
    assert code == "CANCELLED"
    assert "--stream-stall-seconds" in message


def test_a_model_that_reads_small_responses_slowly_is_not_taken_to_have_stopped(impatient):
    assert run(impatient, "reader", "nibbles") == 6000
