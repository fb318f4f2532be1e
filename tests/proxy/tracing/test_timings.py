import asyncio
import json
import re

import numpy as np
import pytest
import uvloop

from stubd.base.settings import Settings
from stubd.inference.envelope import Envelope
from stubd.inference.request import Request
from stubd.server.runtime import Runtime
from tests.support.commands import stubd, stubd_json
from tests.support.models import model, signature, write_models
from tests.support.server import tensors
from tests.support.waiting import wait_until

SLEEPER = """
class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.05)
        if given(requests[0])[0] < 0:
            raise ValueError("negative")
        return [answer(OUT=given(request)) for request in requests]
"""
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        for _ in range(int(given(requests[0])[0])):
            pb_utils.InferenceRequest(
                model_name="%s", inputs=requests[0].inputs(), requested_output_names=["OUT"]
            ).exec()
        return [answer(OUT=given(requests[0]))]
"""
PIPELINE = f"""platform: "ensemble"
{signature()}
ensemble_scheduling {{
  step {{ model_name: "sleeper" model_version: -1
    input_map {{ key: "IN" value: "IN" }} output_map {{ key: "OUT" value: "between" }} }}
  step {{ model_name: "caller" model_version: -1
    input_map {{ key: "IN" value: "between" }} output_map {{ key: "OUT" value: "OUT" }} }}
}}"""
BODY = {"inputs": [{"name": "IN", "datatype": "FP32", "shape": [1], "data": [1]}]}
ASKING = BODY | {"parameters": {"stubd_timings": True}}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {
            "sleeper": model(SLEEPER, signature()),
            "caller": model(CALLER % "sleeper", signature()),
            "chatty": model(CALLER % "cached", signature()),
            "cached": model(config=signature() + "response_cache { enable: true }"),
            "pipeline": {"config.pbtxt": PIPELINE},
        },
        "--cache-config=local,size=100000",
    )


def test_timings_follow_steps_and_calls(server):
    rows = stubd_json(server, "infer", "pipeline", "IN=2", "--timings")["timings"]
    assert [(row["depth"], row["kind"], row["model"]) for row in rows] == [
        (0, "request", "pipeline"),
        (1, "step", "sleeper"),
        (1, "step", "caller"),
        (2, "call", "sleeper"),
        (2, "call", "sleeper"),
    ]
    whole, first, caller, *calls = rows
    for row in first, *calls:
        assert 50_000 <= row["compute_us"] <= row["total_us"] - row["queue_us"]
    assert caller["start_us"] >= first["start_us"] + first["total_us"]
    assert caller["compute_us"] >= sum(call["total_us"] for call in calls)
    assert whole["total_us"] >= first["total_us"] + caller["total_us"]


def test_the_table_shows_which_step_failed(server):
    result = stubd(server, "infer", "pipeline", "IN=-1", "--timings")
    assert result.returncode == 1
    assert re.search(r"\n  sleeper +step( +\d+\.\d{3}){4} +failed\n", result.stdout)


def test_a_repeated_request_is_timed_each_time(server):
    for _ in range(3):
        result = server.client("grpc").infer(
            "sleeper", tensors("grpc", IN=np.float32([1])), parameters={"stubd_timings": True}
        )
        assert "stubd_timings" in result.get_response().parameters


def test_timings_never_reach_another_request_through_the_cache(server):
    path = "/v2/models/cached/infer"
    replies = [server.post(path, body).json() for body in (ASKING, BODY, ASKING)]
    assert "parameters" not in replies[1]
    (miss,), (hit,) = (json.loads(each["parameters"]["stubd_timings"]) for each in replies[::2])
    assert miss["compute_us"] is not None and hit["compute_us"] is None


def test_the_rows_are_bounded(server):
    rows = stubd_json(server, "infer", "chatty", "IN=1005", "--timings")["timings"]
    assert (len(rows), rows[0]["omitted"]) == (1000, 6)


def test_a_server_that_restricts_its_statistics_gives_no_timings(serve):
    server = serve({"m": model()}, "--http-restricted-api=statistics:key=secret")
    assert "restricts its statistics" in server.post("/v2/models/m/infer", ASKING).json()["error"]


def test_a_model_has_no_layer_once_no_request_is_timed(tmp_path):
    class Asking(Request):
        def deliver(self, response):
            self.answered.set_result(response)

    async def run():
        runtime = Runtime(Settings(model_repository=[tmp_path]))
        try:
            await runtime.repository.start()
            served, request = runtime.repository.find("m"), Asking()
            assert not served.layers
            request.answered = asyncio.get_running_loop().create_future()
            request.inputs = [("IN", "INT8", (1,), b"\1")]
            request.envelope = Envelope(wants_timings=True)
            runtime.frontend.gateway.submit(request, "m")
            assert served.layers and served.statistics.watchers
            assert "stubd_timings" in (await request.answered).parameters
            await asyncio.to_thread(
                wait_until, lambda: not (served.layers or served.statistics.watchers), "no layer"
            )
        finally:
            await runtime.stop()

    write_models(tmp_path, {"m": model()})
    uvloop.run(run())
