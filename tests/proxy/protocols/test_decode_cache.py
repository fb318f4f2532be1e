"""A request that repeats an earlier one's envelope is still its own request."""

import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.models import model
from tests.support.server import tensors
from tests.support.wire import MIRROR, binary_body, http_head, raw_http

REPORTER = model("""
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        facts = [request.request_id(), request.correlation_id(), json.loads(request.parameters())]
        total = given(request, "A") + given(request, "B")
        return [answer(SUM=total, FACTS=np.array([json.dumps(facts)], object))]
""")


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"reporter": REPORTER, "mirror": MIRROR})


@pytest.mark.parametrize("size", [2, 20_000])
def test_each_repeat_has_its_own_id_data_and_parameters(server, protocol, size):
    ids = ["", "a", "", 'quo"te', "naïve", "b", "b", ""]
    for number, request_id in enumerate(ids * 4):
        parameters = {"mode": [1, True, "1"][number % 3]}
        options = {"request_id": request_id, "sequence_id": number // 12, "parameters": parameters}
        values = np.full(size, number, np.int32)
        outputs = server.infer("reporter", protocol, options, A=values, B=values * 10)
        assert outputs["SUM"].tolist() == [number * 11] * size
        assert outputs["FACTS"][0].decode() == json.dumps([request_id, number // 12, parameters])


def test_a_repeat_with_too_little_data_is_refused(server):
    client, inputs = server.client("grpc"), tensors("grpc", A=[1, 2], B=[3, 4])
    for _ in range(3):
        client.infer("reporter", inputs)
    inputs[1]._raw_content = inputs[1]._raw_content[:8]
    with pytest.raises(InferenceServerException, match="Expected 16, got 8"):
        client.infer("reporter", inputs)


def test_a_repeated_header_with_a_longer_body_is_refused(server):
    entry = {"datatype": "UINT8", "shape": [1], "parameters": {"binary_data_size": 1}}
    text = json.dumps({"inputs": [{"name": name, **entry} for name in "AB"]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(text))}
    statuses = [
        server.post("/v2/models/reporter/infer", data=text + data, headers=headers).status_code
        for data in (b"\1\2", b"\1\2", b"\1\2\3", b"\1", b"\3\4")
    ]
    assert statuses == [200, 200, 400, 400, 200]


@pytest.mark.parametrize("name", ["TEXT", "text:0"])
def test_repeats_may_differ_in_the_length_of_their_strings(server, protocol, name):
    for size in 1, 1, 1, 58, 200, 0, 20_000, 1:
        strings = np.array([b":" * size, b"x"], object)
        assert server.infer("mirror", protocol, **{name: strings})[name].tolist() == [*strings]


def test_a_repeat_goes_to_the_model_that_it_names(server):
    for _ in range(3):
        assert set(server.infer("reporter", "grpc", A=[1], B=[2])) == {"SUM", "FACTS"}
        assert set(server.infer("mirror", "grpc", A=[1], B=[2])) == {"A", "B"}


def test_connections_that_share_a_head_keep_their_own_bodies(server):
    requests = [binary_body(bytes([number] * 3)) for number in range(4)]
    fields = [f"{name}: {value}" for name, value in requests[0]["headers"].items()]
    head = http_head(f"Content-Length: {len(requests[0]['data'])}", *fields)
    with raw_http(server) as first, raw_http(server) as second:
        for number in 0, 2:
            first.send(head)
            second.send(head + requests[number + 1]["data"])
            assert second.reply().data == [number + 1] * 3
            first.send(requests[number]["data"])
            assert first.reply().data == [number] * 3


def test_an_id_that_one_client_gives_twice_does_not_cost_another_its_own(server):
    entry = {"name": "A", "datatype": "UINT8", "shape": [1], "parameters": {"binary_data_size": 1}}
    once = json.dumps({"inputs": [entry], "id": "late"}).encode()
    twice = b'{"id":"late",' + once[1:]
    for text in twice, twice, twice, once:
        headers = {"Inference-Header-Content-Length": str(len(text))}
        reply = server.post("/v2/models/mirror/infer", data=text + b"\1", headers=headers)
        assert reply.json().get("id") == "late"
