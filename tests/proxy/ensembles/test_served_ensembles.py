import os
import signal

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support.models import model, signature
from tests.support.scheduling import Stream, adding, declare, ensemble, index, send
from tests.support.waiting import wait_until

IO = signature("INT64")
JOINS = """
class TritonPythonModel:
    def execute(self, requests):
        return [answer(OUT=sum(t.as_numpy() for t in request.inputs())) for request in requests]
"""
TWICE = """
class TritonPythonModel:
    def execute(self, requests):
        return [answer(A=given(request), B=given(request)) for request in requests]
"""
COUNTS = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for number in range(given(request).item()):
                sender.send(answer(OUT=[number]))
            sender.send(flags=1)
"""
TOTALS = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        self.total = given(request) + (0 if request.flags() & 1 else self.total)
        return [answer(OUT=self.total)]
"""
FUSSY = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        if given(request).item():
            mark("at-fussy", os.getpid())
            while not request.is_cancelled():
                time.sleep(0.005)
            mark("cancelled")
        error = pb_utils.TritonError("no such thing", pb_utils.TritonError.NOT_FOUND)
        return [pb_utils.InferenceResponse(error=error)]
"""
IN, OUT = declare("input", "IN"), declare("output", "OUT")
OPTIONAL = declare("input", "B", more="optional: true")
BROKEN = {
    "cycle": (
        ensemble("join A=IN,B=y x", "plus1 x y", "plus1 y OUT"),
        ["form a cycle", "step 0 (model 'join')", "step 1 (model 'plus1')"],
    ),
    "types": (
        ensemble("plus1 IN OUT", io=declare("input", "IN", datatype="FP32") + OUT),
        ["FP32 as the ensemble's input", "INT64 as input 'IN' of step 0 (model 'plus1')"],
    ),
    "shapes": (
        ensemble("plus1 IN OUT", io=IN + declare("output", "OUT", more="dims: 2")),
        ["inconsistent shape", "output 'OUT' of step 0 (model 'plus1')"],
    ),
    "misspelt": (ensemble("pluss1 IN OUT"), ["step 0 (model 'pluss1')", "Did you mean 'plus1'?"]),
    "unwritten": (ensemble("plus1 x OUT"), ["step 0 (model 'plus1') reads tensor 'x'"]),
    "unfed": (ensemble("join B=IN OUT"), ["step 0 (model 'join') lacks the model's input 'A'"]),
    "no_output": (ensemble("plus1 IN x"), ["output 'OUT' is not written by any step"]),
    "no_version": (ensemble("plus1:7 IN OUT"), ["'plus1' version 7 is not found"]),
    "ping": (ensemble("pong IN OUT"), ["contain each other in a cycle"]),
    "pong": (ensemble("ping IN OUT"), ["contain each other in a cycle"]),
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    every, patient = "version_policy { all {} }", "max_sequence_idle_microseconds: 60000000"
    models = {
        "plus1": adding(1),
        "plus10": adding(10),
        "doomed": adding(0),
        "rows": adding(5, "max_batch_size: 4"),
        "versioned": adding(100, every, "0") | adding(200, every, "1"),
        "join": model(JOINS, declare("input", "A") + OPTIONAL + OUT),
        "twice": model(TWICE, IN + declare("output", "A", "B")),
        "counts": model(COUNTS, IO + "model_transaction_policy { decoupled: true }"),
        "once": model(COUNTS, IO),
        "totals": model(TOTALS, IO + f"sequence_batching {{ {patient} }}"),
        "fussy": model(FUSSY, IO),
        "diamond": ensemble("join A=a,B=b OUT", "plus1 IN a", "plus10 IN b"),
        "aliased": ensemble("twice IN A=x,B=y", "plus1 x a", "plus10 y b", "join A=a,B=b OUT"),
        "nested": ensemble("diamond IN x", "diamond x OUT"),
        "two_outputs": ensemble("plus1 IN A", "plus10 A B", io=IN + declare("output", "A", "B")),
        "optional": ensemble("join A=IN,B=B OUT", io=IN + OPTIONAL + OUT),
        "streams": ensemble("counts IN n", "plus10 IN base", "join A=n,B=base OUT"),
        "streams_twice": ensemble("counts IN n", "streams n OUT"),
        "by_sender": ensemble("once IN OUT"),
        "sequence": ensemble("plus1 IN x", "totals x OUT"),
        "unbatched": ensemble("rows IN OUT"),
        "version_0": ensemble("versioned:0 IN x", "plus1:0 x OUT"),
        "fails": ensemble("fussy IN x", "plus1 x OUT"),
        "crashes": ensemble("doomed IN x", "plus1 x OUT"),
    }
    broken = {name: files for name, (files, _) in BROKEN.items()}
    return serve_for_module(models | broken, "--exit-on-error=false")


@pytest.mark.parametrize("size", [3, 500_000])
@pytest.mark.parametrize("name", ["diamond", "aliased"])
def test_steps_that_change_a_shared_tensor_each_have_their_own(server, protocol, name, size):
    values = np.arange(size)
    assert np.array_equal(server.infer(name, protocol, IN=values)["OUT"], 2 * values + 11)


def test_independent_steps_run_at_the_same_time(server):
    result = send(server.client("grpc"), "diamond", IN=[-20])
    for gate in "plus1", "plus10":
        server.wait_at_gate(gate)
    for gate in "plus1", "plus10":
        server.open_gate(gate)
    assert result.result(30)["OUT"] == -29


@pytest.mark.parametrize(
    ("name", "expected"), [("nested", 37), ("by_sender", 0), ("unbatched", 6), ("version_0", 102)]
)
def test_a_step_may_be_of_any_kind(server, name, expected):
    assert server.infer(name, IN=[1])["OUT"].tolist() == [expected]


def test_a_large_output_that_a_later_step_changes_arrives_as_it_was_made(server):
    outputs = server.infer("two_outputs", IN=np.zeros(500_000, np.int64))
    assert {name: set(values) for name, values in outputs.items()} == {"A": {1}, "B": {11}}


def test_steps_that_no_requested_output_needs_do_not_run(server):
    before = server.marks("ran-plus10")
    options = {"outputs": [tritonclient.grpc.InferRequestedOutput("A")]}
    assert server.infer("two_outputs", options=options, IN=[1]) == {"A": 2}
    assert server.marks("ran-plus10") == before


def test_an_optional_input_may_be_left_out(server):
    assert server.infer("optional", IN=[1])["OUT"] == 1
    assert server.infer("optional", IN=[1], B=[2])["OUT"] == 3


@pytest.mark.parametrize(
    ("name", "count", "expected"),
    [("streams", 50, range(60, 110)), ("streams", 0, []), ("streams_twice", 3, [11, 12, 13])],
)
def test_later_steps_run_for_each_response_of_a_decoupled_step(server, name, count, expected):
    stream, values, final = Stream(server), [], False
    stream.send(name, {"enable_empty_final_response": True}, IN=[count])
    while not final:
        result = stream.next()
        final = result.get_response().parameters["triton_final_response"].bool_param
        values += [result.as_numpy("OUT").item()] if result.get_response().outputs else []
    assert values == list(expected)


def test_a_sequence_passes_through_to_its_step(server):
    flags = [{"sequence_start": True}, {}, {"sequence_end": True}]
    totals = [server.infer("sequence", options=each | {"sequence_id": 4}, IN=[1]) for each in flags]
    assert [each["OUT"].item() for each in totals] == [2, 4, 6]


def test_a_steps_error_keeps_its_code(server):
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*'fails', .*no such thing"):
        server.infer("fails", IN=[0])


def test_an_ensemble_counts_the_failures_of_both_step_and_request(server):
    def failures():
        return server.statistics("fails")["inference_stats"]["fail"]["count"]

    before = failures()
    with pytest.raises(InferenceServerException):
        server.infer("fails", IN=[0])
    assert failures() == before + 2


def test_cancelling_a_request_cancels_its_running_step(server):
    result = send(server.client("grpc"), "fails", IN=[1])
    server.wait_at_gate("fussy")
    result.call.cancel()
    wait_until(lambda: server.marks("cancelled"), "the step to see the cancellation")


def test_a_crash_in_a_step_fails_that_request_alone(server):
    stream = Stream(server)
    stream.send("crashes", IN=[-1])
    (pid,) = server.wait_at_gate("doomed")
    stream.send("crashes", IN=[4])
    stream.sync()
    os.kill(pid, signal.SIGKILL)
    error = str(stream.next())
    assert "in ensemble 'crashes', model 'doomed' failed" in error
    assert "SIGKILL" in error
    assert stream.values(1) == [[5]]


@pytest.mark.parametrize("name", BROKEN)
def test_a_graph_that_cannot_work_fails_its_load_and_says_where(server, name):
    (row,) = index(server, name)
    assert row["state"] == "UNAVAILABLE"
    for words in BROKEN[name][1]:
        assert words in row["reason"]


def test_an_output_is_classified_with_the_labels_of_the_step_that_made_it(serve):
    config = declare("input", "IN") + declare("output", "OUT", more='label_filename: "labels"')
    models = {"inner": ensemble("labelled IN OUT"), "outer": ensemble("inner IN OUT")}
    server = serve(models | {"labelled": model(config=config) | {"labels": "cat\ndog\n"}})
    body = {
        "inputs": [{"name": "IN", "datatype": "INT64", "shape": [2], "data": [3, 8]}],
        "outputs": [{"name": "OUT", "parameters": {"classification": 1}}],
    }
    for name in models:
        assert server.post(f"/v2/models/{name}/infer", body).json()["outputs"][0]["data"] == [
            "8:1:dog"
        ]
