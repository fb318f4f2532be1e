"""A warm-up that calls another model, which may itself still be loading."""

import pytest

from tests.support.faults import in_background
from tests.support.models import model, signature
from tests.support.scheduling import control, ensemble
from tests.support.waiting import wait_until

WARM = """
model_warmup { name: "w" batch_size: 1
  inputs { key: "IN" value { data_type: TYPE_INT64 dims: [1] zero_data: true } } }
"""
CALLS = """
class TritonPythonModel:
    def execute(self, requests):
        mark("calling")
        call = pb_utils.InferenceRequest(
            model_name=%r, inputs=requests[0].inputs(), requested_output_names=[]
        )
        return [call.exec()]
"""
SLOW = """
class TritonPythonModel:
    def initialize(self, args):
        hold("slow")
        time.sleep(0.7)  # past the time after which a call is looked into

    def execute(self, requests):
        return [answer(OUT=given(requests[0]) + 1)]
"""


def calling(callee):
    return model(CALLS % callee, signature("INT64") + WARM)


def test_a_warm_up_waits_for_its_callee_even_if_that_has_no_place_to_load_in(serve):
    models = {"a": calling("z"), "b": calling("a"), "z": model(SLOW)}
    server = serve(models, "--model-load-thread-count=1", wait=False)
    server.open_gate("slow")
    server.wait_until_started()
    assert server.infer("b", IN=[1])["OUT"] == 2


def test_a_warm_up_waits_for_a_load_that_a_client_asked_for(serve):
    server = serve({"a": calling("z"), "z": model(SLOW)}, "--model-control-mode=explicit")
    callee = in_background(control, server, "load", "z")
    server.wait_at_gate("slow")
    caller = in_background(control, server, "load", "a")
    wait_until(lambda: server.marks("calling"), "the warm-up")
    server.open_gate("slow")
    assert caller.result().ok and callee.result().ok


@pytest.mark.parametrize(
    "models",
    [
        {"a": calling("a")},
        {"a": calling("b"), "b": calling("a")},
        {"a": calling("pipeline"), "pipeline": ensemble("a IN OUT")},
    ],
    ids=["itself", "each other", "its ensemble"],
)
def test_a_warm_up_that_waits_for_itself_fails_the_load(serve, models):
    server = serve(models, "--exit-on-error=false")
    assert "its warm-up is waiting for this call" in server.log and not server.is_ready("a")
