"""Large inputs in the express lane stay whole and private, and their blocks are freed."""

import json
import random

import numpy as np
import pytest
from tritonclient.grpc.service_pb2 import ModelInferResponse

from tests.support.front_ends import heap_bytes, kill_and_await_successor, owner_of
from tests.support.models import model, signature
from tests.support.waiting import wait_until
from tests.support.wire import RawGrpc, framed, http_head, infer_message, raw_http

SIZE = 100_000
# A request's id says what to do with it.
CODE = """
import itertools
import stubd_stub.batch

# By this clock the model is quick enough for the lane, however busy the machine is.
stubd_stub.batch.monotonic_ns = itertools.count(time.monotonic_ns()).__next__


class TritonPythonModel:
    kept = kept_copy = np.zeros(1)

    def execute(self, requests):
        if sys._getframe(1).f_locals["is_express"]:
            mark("express", requests[0].request_id())
        return self.respond(requests)

    def respond(self, requests):
        return [getattr(self, each.request_id())(given(each), each) for each in requests]

    def echo(self, data, request):
        return answer(OUT=data)

    def tail(self, data, request):
        return answer(OUT=data[50_000:])

    def summary(self, data, request):
        return answer(OUT=data[:8].copy())

    def invert(self, data, request):
        return answer(OUT=~data)

    def keep(self, data, request):
        assert np.array_equal(self.kept, self.kept_copy)
        self.kept, self.kept_copy = data, data.copy()
        return answer(OUT=data[:8].copy())

    def pass_to_thread(self, data, request):
        threading.Thread(target=data.sum).start()
        return answer(OUT=data[:8].copy())

    def call(self, data, request):
        call = pb_utils.InferenceRequest(
            model_name="echo", inputs=request.inputs(), requested_output_names=["OUT"]
        )
        return pb_utils.InferenceResponse(call.exec().output_tensors())

    def call_and_summarize(self, data, request):
        self.call(data, request)
        return self.summary(data, request)

    def fail(self, data, request):
        raise ValueError("as asked")

    def wait(self, data, request):
        hold("held")
        mark("seen", set(data.tolist()))
        return answer(OUT=data)
"""
ASYNC_CODE = (
    CODE
    + """

class TritonPythonModel(TritonPythonModel):
    async def respond(self, requests):
        return super().respond(requests)
"""
)
EXPECTED = {
    "echo": lambda data: data,
    "tail": lambda data: data[50_000:],
    "summary": lambda data: data[:8],
    "invert": lambda data: np.invert(np.frombuffer(data, np.uint8)).tobytes(),
    "keep": lambda data: data[:8],
    "pass_to_thread": lambda data: data[:8],
    "call": lambda data: data,
    "call_and_summarize": lambda data: data[:8],
    "fail": None,
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    config = signature("UINT8")
    models = {"m": model(CODE, config), "echo": model(config=config)}
    return serve_for_module(models | {"later": model(ASYNC_CODE, config)}, "--front-ends=2")


def exchange(client, rng, actions, name="m"):
    calls = [(client.open(), action, rng.randbytes(SIZE)) for action in actions]
    for number, action, data in calls:
        client.send(number, framed(infer_message(data, model=name, id=action)), end=True)
    for number, action, data in calls:
        outcome = client.outcome(number)
        if action == "fail":
            assert "as asked" in outcome.message
        else:
            (response,) = map(ModelInferResponse.FromString, outcome.replies)
            assert response.raw_output_contents[0] == EXPECTED[action](data)


@pytest.mark.parametrize(
    ("name", "action"), [*(("m", action) for action in EXPECTED), ("later", "summary")]
)
def test_answers_are_right_and_no_block_leaks(server, name, action):
    rng, before = random.Random(1), heap_bytes(server)
    marks = len(server.marks("express"))
    with RawGrpc(server) as client:
        for _ in range(50):
            exchange(client, rng, rng.choices([action, "echo"], [3, 1], k=4), name)
    assert action in server.marks("express")[marks:]
    assert heap_bytes(server) - before < 75 * SIZE  # half of what the action's requests carried


def test_a_running_input_outlives_its_front_end(server):
    rng = random.Random(2)
    with RawGrpc(server) as client:
        for _ in range(20):
            exchange(client, rng, ["echo"])
    with raw_http(server) as client:
        victim = owner_of(server, client)
        entry = {"name": "IN", "datatype": "UINT8", "shape": [SIZE]}
        entry["parameters"] = {"binary_data_size": SIZE}
        text = json.dumps({"id": "wait", "inputs": [entry]}).encode()
        json_length = f"Inference-Header-Content-Length: {len(text)}"
        head = http_head(f"Content-Length: {len(text) + SIZE}", json_length, model="m")
        client.send(head + text + b"\7" * SIZE)
        server.wait_at_gate("held")
        assert server.marks("express")[-1] == "wait"
        kill_and_await_successor(server, victim)
    server.open_gate("held")
    assert wait_until(lambda: server.marks("seen"), "the model to read its input") == ["{7}"]
    with RawGrpc(server) as client:
        exchange(client, rng, ["echo", "summary"])
