"""Zero-copy is invisible: the five promises, for each size of tensor and each way to a model."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.inside import DECOUPLED, MIB, case, cases, heap_bytes, run, streaming, tooled
from tests.support.models import model
from tests.support.waiting import wait_until

TARGET = cases("""
    kept = []
    buffers = {}

    def echo(request):
        return answer(OUT=given(request))

    def scribble(request):
        array = given(request)
        array += 1
        aligned = array.ctypes.data % 16 == 0
        return answer(OUT=array, OTHER=given(request, "OTHER"), ALIGNED=[aligned])

    def keep(request):
        kept[:] = [given(request)[1:].reshape(1, -1)]
        return answer(OUT=given(request))

    def show_kept(request):
        return answer(OUT=kept[0][0])

    def reuse(request):
        size = given(request).size
        if size not in buffers:
            buffers[size] = pb_utils.empty(size, np.int32)
        buffers[size][:] = given(request)
        return answer(OUT=buffers[size])

    def unwritten(request):
        return answer(OUT=pb_utils.empty(given(request).shape, np.int32))

    def twice(request):
        return answer(OUT=given(request), OTHER=given(request))

    def odd_slice(request):
        return answer(OUT=given(request)[1:])

    def where_input(request):
        return answer(OUT=given(request), AT=[heap_offset(given(request))])

    def where_kept(request):
        keep(request)
        return where_input(request)

    def where_empty(request):
        array = pb_utils.empty(given(request).shape, np.int32)
        array[:] = given(request)
        return answer(OUT=array, AT=[heap_offset(array)])

    def where_torch(request):
        import torch
        tensor = torch.from_dlpack(pb_utils.get_input_tensor_by_name(request, "IN"))
        output = pb_utils.Tensor.from_dlpack("OUT", tensor.add_(1).sub_(1))
        place = pb_utils.Tensor("AT", np.array([heap_offset(given(request))]))
        return pb_utils.InferenceResponse([output, place])

    def pid(request):
        return os.getpid()

    def die_holding(request):
        kept.append(pb_utils.empty(16 << 20, np.uint8))
        kept.append(asking("echo", IN=kept[-1]).exec())
        hold("death")
""")

# Passes a request on, and then spoils all that it shared with the callee.
RELAY = tooled("""
    class TritonPythonModel:
        def execute(self, requests):
            arrays = {each.name(): each.as_numpy() for each in requests[0].inputs()}
            before = arrays["IN"].copy()
            response = asking("target", **arrays).exec()
            assert not response.has_error(), response.error().message()
            assert (arrays["IN"] == before).all(), "the callee changed the caller's array"
            outputs = {each.name(): each.as_numpy() for each in response.output_tensors()}
            copies = {name: array.copy() for name, array in outputs.items()}
            for array in arrays["IN"], *outputs.values():
                array[...] = 0
            return [answer(**copies)]
""")

CALLER = cases("""
    kept = []

    def call(name, request):
        return asking("target", CASE=np.array([name], object), IN=given(request)).exec()

    def moved(request):
        response = call(given(request, "HOW")[0], request)
        assert (got(response) == given(request)).all()
        assert got(response, "AT")[0] > 0
        return bool(heap_offset(got(response)) == got(response, "AT")[0])

    def change_one_of_two(request):
        response = call("twice", request)
        got(response)[:] = 0
        return answer(OUT=got(response, "OTHER"))

    def odd_slice(request):
        array = got(call("odd_slice", request))
        return answer(OUT=array, ALIGNED=[array.ctypes.data % 16 == 0])

    def keep_answer(request):
        kept[:] = [got(call("where_empty", request))]

    def show_kept(request):
        return answer(OUT=kept[0])

    def read_reused(request):
        stream = asking("sender", CASE=np.array(["reuse"], object), IN=given(request)).exec(True)
        return [np.unique(got(each)).tolist() for each in list(stream) if each.output_tensors()]
""")

SENDER = cases(
    """
    def reuse(request):
        sender, array = request.get_response_sender(), given(request)
        for value in range(3):
            array[:] = value
            sender.send(answer(OUT=array))
        array[:] = -1
        sender.send(flags=FINAL)

    def send_and_die(request):
        request.get_response_sender().send(answer(OUT=given(request)))
        os.kill(os.getpid(), signal.SIGKILL)
    """,
    DECOUPLED,
    "bare",
)
MODELS = {"target": TARGET, "relay": RELAY, "caller": CALLER, "sender": SENDER}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(MODELS)


@pytest.fixture(params=[8, 300_000], ids=["small", "large"])
def data(request):
    return np.arange(1, request.param + 1, dtype=np.int32)


@pytest.fixture(params=["http", "grpc", "bls"])
def target(request, server):
    name, protocol = ("relay", "grpc") if request.param == "bls" else ("target", request.param)
    return lambda function, **arrays: run(server, name, function, protocol, **arrays)


def test_an_input_is_writable_aligned_and_private(target, data):
    outputs = target("scribble", ODD=np.zeros(3, np.uint8), IN=data, OTHER=data)
    assert outputs["ALIGNED"].all()
    assert np.array_equal(outputs["OUT"], data + 1)
    assert np.array_equal(outputs["OTHER"], data)


def test_two_outputs_of_one_array_are_private_to_each_other(server, data):
    assert np.array_equal(run(server, "caller", "change_one_of_two", IN=data)["OUT"], data)


def test_an_output_that_starts_at_an_odd_place_arrives_aligned(server, data):
    outputs = run(server, "caller", "odd_slice", IN=data)
    assert outputs["ALIGNED"].all()
    assert np.array_equal(outputs["OUT"], data[1:])


def test_a_kept_view_of_an_input_stays_as_it_was(target, data):
    assert np.array_equal(target("keep", IN=data)["OUT"], data)
    for round in range(5):
        target("echo", IN=np.full_like(data, round))
    assert np.array_equal(target("show_kept", IN=data)["OUT"], data[1:])


def test_a_buffer_that_the_model_returns_again_and_again_gives_each_its_own_value(target, data):
    for round in range(3):
        assert np.array_equal(target("reuse", IN=data + round)["OUT"], data + round)


def test_a_sender_sends_the_value_at_the_time_of_sending_to_a_client(server, data):
    with streaming(server) as stream:
        stream.send("sender", "reuse", IN=data)
        assert [set(values) for values in stream.values()] == [{0}, {1}, {2}]


def test_a_sender_sends_the_value_at_the_time_of_sending_as_events(server, data):
    text = server.post("/v2/models/sender/generate_stream", {"CASE": "reuse", "IN": data.tolist()})
    events = [line.partition('"OUT":[')[2].rstrip("]}") for line in text.text.split("\n\n")[:-1]]
    assert [set(event.split(",")) for event in events] == [{"0"}, {"1"}, {"2"}]


def test_a_sender_sends_the_value_at_the_time_of_sending_to_a_model(server, data):
    assert run(server, "caller", "read_reused", IN=data) == [[0], [1], [2]]


def test_what_a_stub_sent_just_before_it_died_arrives(server, data):
    with streaming(server) as stream:
        stream.send("sender", "send_and_die", IN=data)
        assert np.array_equal(stream.next().as_numpy("OUT"), data)
        assert "SIGKILL" in stream.next().message()


def test_a_dead_stubs_output_stays_readable_in_the_model_that_called_it(server, data):
    run(server, "caller", "keep_answer", IN=data)
    victim = run(server, "target", "pid")
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{victim}").exists(), "the stub to be reaped")
    for _ in range(3):
        run(server, "target", "where_empty", IN=-data)
    assert np.array_equal(run(server, "caller", "show_kept")["OUT"], data)


def test_a_dead_stubs_blocks_are_reclaimed(serve):
    # It borrows a BLS result, not an input: the crash record keeps those for a replay.
    server = serve({"target": TARGET, "echo": model()})
    with streaming(server) as stream:
        stream.send("target", "die_holding")
        [victim] = server.wait_at_gate("death")
        assert heap_bytes(server) >= 32 * MIB
        os.kill(victim, signal.SIGKILL)
        assert isinstance(stream.next(), InferenceServerException)
        wait_until(lambda: heap_bytes(server) < MIB, "the memory to be given back")


def test_an_unwritten_output_holds_nothing_of_an_earlier_request(target, data):
    for _ in range(3):
        target("where_empty", IN=data)
        assert not target("unwritten", IN=data)["OUT"].any()


def test_requests_in_flight_together_each_get_their_own_bytes(server, protocol):
    def ask(stamp):
        sent = np.full(3 + stamp * 7919 % 200_000, stamp, np.int32)
        name = ["target", "relay"][stamp % 2]
        function = ["echo", "where_empty", "keep"][stamp % 3]
        return np.array_equal(server.infer(name, protocol, **case(function, IN=sent))["OUT"], sent)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(ask, range(100)))


@pytest.mark.parametrize(
    ("how", "moves"),
    [("where_input", True), ("where_empty", True), ("where_torch", True), ("where_kept", False)],
)
def test_a_large_output_reaches_its_caller_in_place_unless_it_is_kept(server, how, moves):
    data = np.arange(100_000, dtype=np.int32)
    assert run(server, "caller", "moved", IN=data, HOW=np.array([how], object)) is moves


@pytest.mark.parametrize(("function", "blocks"), [("where_input", 1), ("where_empty", 2)])
def test_a_large_output_reaches_a_client_with_no_further_block(serve, protocol, function, blocks):
    server, data = serve({"target": TARGET}), np.arange(4 * MIB, dtype=np.int32)
    # IN comes first: behind a tensor of an odd size it would be copied, to align it.
    outputs = server.infer("target", protocol, IN=data, **case(function))
    assert outputs["AT"][0] > 0
    assert heap_bytes(server) < (blocks + 0.5) * data.nbytes
    assert np.array_equal(outputs["OUT"], data)


def test_memory_is_reused_and_then_given_back(serve):
    server = serve({"echo": model(), "target": TARGET, "relay": RELAY})
    for size in range(1, 25):
        data = np.full(size * MIB, size, np.uint8)
        assert np.array_equal(server.infer("echo", "http", IN=data)["OUT"], data)
        assert heap_bytes(server) <= 3 * data.nbytes + MIB
    run(server, "relay", "echo", IN=data)
    wait_until(lambda: heap_bytes(server) < MIB, "the memory to be given back")


def test_a_tensor_of_80_mb_needs_no_room_in_dev_shm(server, protocol):
    data = np.arange(20_000_000, dtype=np.int32)
    outputs = run(server, "target", "where_input", protocol, IN=data)
    assert np.array_equal(outputs["OUT"], data)
    assert outputs["AT"][0] > 0  # in the memfd
    assert 0 < sum(each.stat().st_size for each in server.segments()) < 2 * MIB
