"""Grouping by size and refusal under overload, on a real server."""

import numpy as np
import openai
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.models import model, parameter, signature, write_models
from tests.support.plain import plain
from tests.support.scheduling import Stream, declare, ensemble

TEXTS = """
class TritonPythonModel:
    def execute(self, requests):
        lengths = [len(given(request).item()) for request in requests]
        if lengths == [0]:
            hold("texts")
        mark("batches", ",".join(map(str, lengths)))
        return [answer(OUT=given(request)) for request in requests]
"""
BATCHES = signature("BYTES", "1") + "max_batch_size: 8 dynamic_batching {}"
# It takes at least 50 ms, and waits at a gate for a negative input.
SLOW = """
class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.05)
        if given(requests[0])[0] < 0:
            hold("slow")
        return [answer(OUT=given(requests[0]))]
"""
CALLS = """
class TritonPythonModel:
    def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="slow", inputs=requests[0].inputs(), requested_output_names=["OUT"]
        )
        return [call.exec()]
"""
EMBEDS = """
import triton_python_backend_utils as pb_utils

def embed(texts):
    inputs = [pb_utils.Tensor("IN", np.array([0]))]
    call = pb_utils.InferenceRequest(model_name="slow", inputs=inputs, requested_output_names=[])
    raise RuntimeError(call.exec().error().message())
"""
OVERLOADED = "model 'slow' is overloaded, and cannot answer before the request's deadline"


@pytest.fixture(scope="module")
def server(serve_for_module):
    ports = declare("input", "IN") + declare("output", "OUT")
    models = {
        "texts": model(TEXTS, BATCHES + parameter("BATCH_BY_SIZE", "true")),
        "slow": model(SLOW, ports),
        "calls": model(CALLS, ports),
        "embeds": plain(EMBEDS),
        "steps": ensemble("slow IN OUT"),
    }
    return serve_for_module(models, "--model-control-mode=explicit", "--load-model=*")


def test_waiting_texts_are_batched_by_size_and_each_gets_its_own_answer(server):
    def ask(length):
        stream.send("texts", {"request_id": str(length)}, IN=np.array([[b"x" * length]], object))

    stream, lengths = Stream(server), [900, 10, 880, 12, 11]
    ask(0)
    server.wait_at_gate("texts")
    for length in lengths:
        ask(length)
    stream.sync()
    server.open_gate("texts")
    for result in (stream.next() for _ in range(1 + len(lengths))):
        assert len(result.as_numpy("OUT").item()) == int(result.get_response().id)
    assert server.marks("batches") == ["0", "900,880", "10,12,11"]


def test_a_bad_value_of_the_parameter_fails_the_load(server):
    write_models(server.repository, {"bad": model(TEXTS, parameter("BATCH_BY_SIZE", "yes"))})
    with pytest.raises(Exception, match="BATCH_BY_SIZE of model 'bad' must be auto, true or false"):
        server.client("grpc").load_model("bad")


@pytest.fixture(scope="module")
def overloaded(server):
    """The model `slow` has over a minute of work waiting, none of it with a deadline."""
    stream = Stream(server)
    for value in -1, *range(1500):
        stream.send("slow", IN=[value])
    stream.sync()
    server.open_gate("slow")
    yield server
    stream.cancel()


@pytest.mark.parametrize("name", ["slow", "steps", "calls"])
def test_a_request_that_would_miss_its_deadline_is_refused_long_before_it(overloaded, name):
    with pytest.raises(InferenceServerException, match=OVERLOADED):
        overloaded.infer(name, options={"client_timeout": 20}, IN=[0])


def test_envoys_header_is_a_deadline(overloaded):
    options = {"headers": {"X-Envoy-Expected-Rq-Timeout-Ms": "20000"}}
    with pytest.raises(InferenceServerException, match=rf"\[504\] {OVERLOADED}"):
        overloaded.infer("slow", "http", options, IN=[0])


def test_the_timeout_of_openais_client_is_a_deadline(overloaded):
    client = openai.OpenAI(base_url=overloaded.url("/v1"), api_key="unused", max_retries=0)
    with client, pytest.raises(openai.APIStatusError, match="is overloaded"):
        client.embeddings.create(model="embeds", input="text", timeout=20)
