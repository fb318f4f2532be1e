"""An ensemble that runs in the front ends is still one ensemble."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.commands import stubd_json
from tests.support.models import model, signature
from tests.support.waiting import wait_until
from tests.support.wire import document, http_request, raw_http

# The first number says what to do. Each step adds 1 to the others.
PLAIN, FAIL, HOLD, SWELL = range(4)
STEP = f"""
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        numbers = given(request)
        if numbers[0] == {FAIL}:
            raise ValueError("as asked")
        if numbers[0] == {HOLD}:
            hold(request.request_id())
            if request.is_cancelled():
                mark("cancelled", request.request_id())
        if numbers[0] == {SWELL}:
            numbers = np.concatenate([numbers[:1], np.resize(numbers[1:], 50_000)])
        numbers[1:] += 1
        return [answer(OUT=numbers)]
"""


def step(name, source, target):
    maps = (
        f'input_map {{ key: "IN" value: "{source}" }} output_map {{ key: "OUT" value: "{target}" }}'
    )
    return f'step {{ model_name: "{name}" model_version: -1 {maps} }}\n'


def ensemble(first, second):
    steps = step(first, "IN", "MIDDLE") + step(second, "MIDDLE", "OUT")
    config = f'platform: "ensemble"\n{signature("INT64")} ensemble_scheduling {{ {steps} }}'
    return {"config.pbtxt": config, "1/.keep": ""}


MODELS = {
    "step": model(STEP, signature("INT64")),
    "own_step": model(STEP, signature("INT64")),
    "leaving": ensemble("own_step", "own_step"),
    "nested": ensemble("pair", "step"),
    **{name: ensemble("step", "step") for name in ("pair", "counted", "swelling")},
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    flags = "--front-ends=2", "--model-control-mode=explicit", "--load-model=*"
    return serve_for_module(MODELS, *flags)


def test_statistics_have_each_request_as_soon_as_it_is_answered(server, protocol):
    before = server.statistics("counted")["inference_stats"]
    for count in range(1, 7):
        assert server.infer("counted", protocol, IN=[PLAIN, 5])["OUT"].tolist() == [PLAIN, 7]
        success = server.statistics("counted")["inference_stats"]["success"]
        assert success["count"] == before["success"]["count"] + count
    with pytest.raises(InferenceServerException, match=r"in ensemble 'counted', .*as asked"):
        server.infer("counted", protocol, IN=[FAIL])
    with pytest.raises(InferenceServerException, match="expects 'INT64'"):
        server.infer("counted", protocol, IN=[0.5])
    after = server.statistics("counted")["inference_stats"]
    # As in Triton, a step's failure counts beside the request's, and a refusal does not count.
    assert after["fail"]["count"] == before["fail"]["count"] + 2
    assert after["success"]["ns"] >= after["compute_infer"]["ns"] > before["compute_infer"]["ns"]


def test_an_ensemble_may_be_a_step(server):
    assert server.infer("nested", IN=[PLAIN, 5])["OUT"].tolist() == [PLAIN, 8]


def test_large_tensors_between_steps_arrive_whole(server):
    for number in range(4):  # the first for each front end runs there, and the rest in the core
        output = server.infer("swelling", IN=[SWELL, number])["OUT"]
        assert np.array_equal(output[1:], np.full(50_000, number + 2))


def test_a_client_that_leaves_cancels_the_step(server):
    with raw_http(server) as client:
        client.send(http_request(document([HOLD], "INT64", id="left"), model="pair"))
        server.wait_at_gate("left")
        failures = server.statistics("step")["inference_stats"]["fail"]["count"]
    wait_until(
        lambda: server.statistics("step")["inference_stats"]["fail"]["count"] > failures,
        "the step to be cancelled",
    )
    server.open_gate("left")
    wait_until(lambda: server.marks("cancelled") == ["left"], "the model to see that")


def test_an_unload_waits_for_the_requests_that_run_in_a_front_end(server):
    unload = {"parameters": {"unload_dependents": True}}
    with ThreadPoolExecutor() as pool:
        options = {"request_id": "slow"}
        running = pool.submit(server.infer, "leaving", "grpc", options, IN=[HOLD, 5])
        server.wait_at_gate("slow")
        unloading = pool.submit(server.post, "/v2/repository/models/leaving/unload", unload)
        wait_until(lambda: not server.is_ready("leaving"), "the unload to begin")
        (health,) = stubd_json(server, "health")["servers"]
        assert [each["state"] for each in health["models"] if each["name"] == "leaving"] == [
            "unloading"
        ]
        server.open_gate("slow")
        assert running.result()["OUT"].tolist() == [HOLD, 7]
        assert unloading.result().ok
