import os
import signal

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.models import model, signature, write_models
from tests.support.scheduling import Stream
from tests.support.waiting import wait_until

LONG = "max_sequence_idle_microseconds: 600000000"
SUMS = """
class TritonPythonModel:
    def initialize(self, args):
        self.sums = {}

    def execute(self, requests):
        responses = []
        for request in requests:
            key, value = request.correlation_id(), given(request)
            if value.item() < 0:
                hold("sum")
            self.sums[key] = value + (BASE if request.flags() & 1 else self.sums.get(key, 0))
            responses.append(answer(OUT=self.sums[key]))
        return responses

    def sequence_expired(self, key):
        mark("expired", repr(key))
"""
SHOWS_CONTROLS = """
class TritonPythonModel:
    def execute(self, requests):
        seen = [[given(each, name).item() for name in ("S", "E", "R", "ID")] for each in requests]
        return [answer(OUT=np.array([[repr(seen)]], object)) for _ in requests]
"""
KEEPS_STATE = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.step(request) for request in requests]

    def step(self, request):
        state = given(request, "OLD")
        state += given(request).item()
        return answer(OUT=[[state.min(), state.max()]], NEW=state)
"""
KEEPS_STATE_FROM_A_THREAD = f"""{KEEPS_STATE}
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            threading.Timer(0.02, sender.send, [self.step(request), 1]).start()
"""
COUNTS_DOWN = """
class TritonPythonModel:
    left = {}

    def execute(self, requests):
        for request in requests:
            key = request.correlation_id()
            left = given(request).item() if request.flags() & 1 else self.left[key]
            self.left[key] = left = left - 1
            request.get_response_sender().send(answer(OUT=[[left]]), int(not left))
            if left:
                request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""
DECOUPLED = "model_transaction_policy { decoupled: true }"


def sequences(code, settings=LONG, slots=2, more="", io=None):
    scheduler = f"max_batch_size: {slots} sequence_batching {{ {settings} }} {more}"
    return model(code, (signature("INT64") if io is None else io) + scheduler)


def sums(settings=LONG, base=0, **keywords):
    return sequences(f"BASE = {base}\n{SUMS}", settings, **keywords)


def controls(id_type):
    settings = f"""{LONG} control_input [
      {{ name: "S" control {{ kind: CONTROL_SEQUENCE_START int32_false_true: [5, 6] }} }},
      {{ name: "E" control {{ kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 0.5] }} }},
      {{ name: "R" control {{ kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] }} }},
      {{ name: "ID" control {{ kind: CONTROL_SEQUENCE_CORRID data_type: {id_type} }} }} ]"""
    return sequences(SHOWS_CONTROLS, settings, io=signature("INT64", output="BYTES"))


def stateful(size, source, code=KEEPS_STATE, **keywords):
    tensor = f"data_type: TYPE_INT64 dims: {size}"
    state = f"input_name: 'OLD' output_name: 'NEW' {tensor}"
    settings = f"{LONG} state {{ {state} initial_state {{ name: 'i' {tensor} {source} }} }}"
    files = {"initial_state/tens": np.full(size, 10).tobytes()}
    return sequences(code, settings, **keywords) | files


def at(key, flags=""):
    return {"sequence_id": key, "sequence_start": "S" in flags, "sequence_end": "E" in flags}


def step(server, name, key, value, flags="", protocol="grpc"):
    return server.infer(name, protocol, at(key, flags), IN=[[value]])["OUT"][0].tolist()


@pytest.fixture(scope="module")
def server(serve_for_module):
    two = "instance_group { count: 2 }"
    return serve_for_module(
        {
            "direct": sums(more=two),
            "oldest": sums(f"{LONG} oldest {{ max_candidate_sequences: 3 }}", more=two),
            "one_slot": sums(slots=1),
            "impatient": sums("max_sequence_idle_microseconds: 20000", slots=1),
            "int_controls": controls("TYPE_INT32"),
            "text_controls": controls("TYPE_STRING"),
            "zeros": stateful(2, "zero_data: true"),
            "large": stateful(300_000, "data_file: 'tens'"),
            "undeclared": stateful(2, "zero_data: true", io=""),
            "threaded": stateful(2, "zero_data: true", KEEPS_STATE_FROM_A_THREAD, more=DECOUPLED),
            "iterative": sequences(
                COUNTS_DOWN, "iterative_sequence: true oldest {}", more=DECOUPLED
            ),
        }
    )


@pytest.mark.parametrize("name", ["direct", "oldest"])
def test_more_sequences_than_slots_each_keep_their_order_and_instance(server, name):
    stream, keys, seen = Stream(server), [*range(1, 9), "1", "é"], {}
    for value, flags in enumerate(["S", "", "", "E"], start=1):
        for scale, key in enumerate(keys, start=1):
            stream.send(name, at(key, flags) | {"request_id": str(scale)}, IN=[[value * scale]])
    for _ in range(40):
        result = stream.next()
        seen.setdefault(int(result.get_response().id), []).append(result.as_numpy("OUT").item())
    assert seen == {n: [n, 3 * n, 6 * n, 10 * n] for n in range(1, 11)}


@pytest.mark.parametrize("key", [2**63 - 1, "a b"])
def test_ids_are_integers_or_strings(server, protocol, key):
    assert step(server, "direct", key, 1, "S", protocol) == [1]
    assert step(server, "direct", key, 2, "E", protocol) == [3]


@pytest.mark.parametrize(
    ("options", "rows", "complaint"),
    [
        ({}, 1, "non-zero or non-empty correlation ID"),
        (at(99), 1, "must specify the START flag"),
        (at(99, "S"), 2, "must specify batch-size 1"),
    ],
)
def test_a_request_that_fits_no_sequence_is_refused(server, options, rows, complaint):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{complaint}"):
        server.infer("direct", options=options, IN=[[1]] * rows)


def test_a_sequence_waits_in_the_backlog_until_a_slot_is_free(server):
    step(server, "one_slot", 1, 1, "S")
    stream = Stream(server)
    stream.send("one_slot", at(2, "SE"), IN=[[20]])
    stream.sync()
    stream.send("one_slot", at(1, "E"), IN=[[2]])
    assert stream.values(2) == [[[3]], [[20]]]


def test_an_idle_sequence_expires_and_both_model_and_client_are_told(server):
    step(server, "impatient", "idle", 1, "S")
    assert step(server, "impatient", 2, 5, "SE") == [5]  # in the slot that it gave up
    assert server.marks("expired") == ["'idle'"]
    with pytest.raises(InferenceServerException, match="idle for over 20000 microseconds"):
        step(server, "impatient", "idle", 1)


@pytest.mark.parametrize(
    ("name", "keys", "seen"),
    [("int_controls", [7, 8], [7, 8, 0]), ("text_controls", ["a", "b"], [b"a", b"b", b""])],
)
def test_controls_describe_each_slot(server, name, keys, seen):
    def batch(key, flags):
        return step(server, name, key, 0, flags)[0].decode()

    assert batch(keys[0], "S") == repr([[6, 0.0, True, seen[0]]])
    assert batch(keys[1], "SE") == repr([[5, 0.0, False, seen[2]], [6, 0.5, True, seen[1]]])
    assert batch(keys[0], "E") == repr([[5, 0.5, True, seen[0]]])


@pytest.mark.parametrize("key", [2**31, "text"])
def test_an_id_that_the_control_cannot_hold_is_refused(server, key):
    with pytest.raises(InferenceServerException, match="does not fit control input 'ID'"):
        step(server, "int_controls", key, 0, "S")


@pytest.mark.parametrize(("name", "initial"), [("zeros", 0), ("large", 10), ("undeclared", 0)])
def test_implicit_state_belongs_to_its_sequence_and_starts_afresh(server, name, initial):
    script = [(1, 1, "S"), (2, 100, "S"), (1, 2, ""), (2, 5, "E"), (1, 4, "S"), (1, 1, "E")]
    answers = [step(server, name, *each) for each in script]
    assert answers == [[initial + total] * 2 for total in (1, 100, 3, 105, 4, 5)]


def test_implicit_state_is_not_sent_to_clients(server):
    assert list(server.infer("zeros", options=at(3, "SE"), IN=[[1]])) == ["OUT"]


def test_a_state_may_be_sent_after_execute_has_returned(server):
    stream = Stream(server)
    for flags in "S", "", "E":
        stream.send("threaded", at(1, flags), IN=[[2]])
    assert stream.values(3) == [[[2, 2]], [[4, 4]], [[6, 6]]]


def test_iterative_requests_run_again_until_they_are_done(server):
    stream, seen = Stream(server), {}
    for count in 3, 1, 4:
        stream.send("iterative", {"request_id": str(count)}, IN=[[count]])
    for _ in range(8):
        result = stream.next()
        seen.setdefault(result.get_response().id, []).append(result.as_numpy("OUT").item())
    assert seen == {"3": [2, 1, 0], "1": [0], "4": [3, 2, 1, 0]}


def test_a_dying_stub_ends_its_sequences_but_not_those_in_the_backlog(serve):
    server = serve({"m": sums()})
    step(server, "m", "idle", 1, "S")
    stream = Stream(server)
    stream.send("m", at("busy", "S"), IN=[[-1]])
    (pid,) = server.wait_at_gate("sum")
    stream.send("m", at("busy"), IN=[[1]])
    stream.send("m", at("backlog", "SE"), IN=[[7]])
    stream.sync()
    os.kill(pid, signal.SIGKILL)
    errors = [str(stream.next()), str(stream.next())]
    assert all("SIGKILL" in error for error in errors)
    assert any("sequence busy of model 'm' ended because its state was lost" in e for e in errors)
    assert stream.values(1) == [[[7]]]
    with pytest.raises(InferenceServerException, match=r"its state was lost.*SIGKILL"):
        step(server, "m", "idle", 1)


@pytest.fixture
def reloaded(serve):
    """Sequence 1 began with the value 1. Then the model was reloaded with code that adds 100."""
    server = serve({"m": sums()}, "--model-control-mode=explicit", "--load-model=m")
    step(server, "m", 1, 1, "S")
    write_models(server.repository, {"m": sums(base=100)})
    assert server.post("/v2/repository/models/m/load").ok
    return server


def test_a_sequence_under_way_at_a_reload_ends_on_the_old_code(reloaded):
    assert step(reloaded, "m", 2, 1, "SE") == [101]
    assert step(reloaded, "m", 1, 2, "E") == [3]
    wait_until(lambda: len(reloaded.stubs()) == 1, "the old stub to leave")


def test_a_sequence_started_again_after_a_reload_belongs_to_the_new_code(reloaded):
    assert step(reloaded, "m", 1, 5, "S") == [105]
    assert step(reloaded, "m", 1, 2, "E") == [107]


def test_each_of_several_fillers_has_zeros_of_its_own(serve):
    scribbles = """
    class TritonPythonModel:
        def execute(self, requests):
            seen = []
            for request in requests:
                seen.append(given(request).max())
                given(request)[:] = 9
            return [answer(OUT=[seen]) for _ in requests]
    """
    server = serve({"slots": sequences(scribbles, slots=4)})
    large = np.ones((1, 10_000), np.int64)
    for key in 1, 2, 3, 4:
        server.infer("slots", "grpc", at(key, "S"), IN=large)
    for key, fillers in (4, 3), (1, 0), (3, 2), (4, 3):
        seen = server.infer("slots", "grpc", at(key), IN=large)["OUT"]
        assert seen.tolist() == [[0] * fillers + [1]]


def test_a_timeout_ends_a_sequence_in_the_backlog_but_not_one_that_has_a_slot(serve):
    config = signature("INT64") + f"sequence_batching {{ {LONG} }}"
    server = serve({"m": model("BASE = 0" + SUMS, config)})
    seated, waiting = Stream(server), Stream(server)
    seated.send("m", {"sequence_id": 1, "sequence_start": True}, IN=[-1])
    seated.send("m", {"sequence_id": 1, "timeout": 1000}, IN=[5])
    server.wait_at_gate("sum")
    waiting.send("m", {"sequence_id": 2, "sequence_start": True, "timeout": 50_000}, IN=[1])
    assert waiting.next().message() == "Request timeout expired"
    waiting.send("m", {"sequence_id": 2}, IN=[1])
    assert "must specify the START flag" in str(waiting.next())
    server.open_gate("sum")
    assert seated.values(2) == [[-1], [4]]
