"""How `generate` and `generate_stream` sort a flat object into inputs and parameters."""

import json

import pytest

from tests.support.models import model

REPORTER = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        inputs = {each.name(): each.as_numpy().tolist() for each in request.inputs()}
        seen = {"inputs": inputs, "parameters": json.loads(request.parameters())}
        return [answer(SEEN=np.array([[json.dumps(seen, default=bytes.decode)]], object))]
"""
CONFIG = """
max_batch_size: 8
input { name: "text" data_type: TYPE_STRING dims: [1] optional: true }
input { name: "max_tokens" data_type: TYPE_INT32 dims: [1] optional: true }
input { name: "ids" data_type: TYPE_INT32 dims: [-1] optional: true }
input { name: "pair" data_type: TYPE_FP64 dims: [2] optional: true }
output { name: "SEEN" data_type: TYPE_STRING dims: [1] }
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"m": model(REPORTER, CONFIG)})


@pytest.fixture(params=["generate", "generate_stream", "large"])
def ask(request, server):
    """Gives what the model saw, or the error."""
    path, padding = ("generate", 2 << 20) if request.param == "large" else (request.param, 0)

    def ask(body):
        text = body if isinstance(body, str) else json.dumps(body)
        reply = server.post(f"/v2/models/m/{path}", data=text + " " * padding)
        answer = json.loads(reply.content.removeprefix(b"data: "))
        assert reply.status_code in (200, 400)
        return json.loads(answer["SEEN"]) if reply.ok else answer["error"]

    return ask


def test_an_input_under_parameters_reaches_the_model_as_that_input(ask):
    seen = ask({"text": "a", "parameters": {"max_tokens": 5, "style": "dry"}})
    assert seen["inputs"] == {"text": [["a"]], "max_tokens": [[5]]}
    assert seen["parameters"] == {"style": "dry"}


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"text": "a", "parameters": {"text": "b"}}, "input 'text' already exists"),
        ('{"parameters": {"text": "a", "text": "b"}}', "input 'text' already exists"),
        ({"parameters": {"max_tokens": "5"}}, "'parameters': attempt to access JSON non-integer"),
        ({"pair": [1, 2, 3]}, "3 element(s), which do not fill [-1,2]"),
        ({"text": ["a"] * 9}, "batch-size must be <= 8"),
        ({"ids": [[1], [2, 3]]}, "ragged"),
        ({"text": "a", "sequence_id": [1]}, "parameter 'sequence_id' has invalid type"),
        ('{"pair": [1, 1e999]}', "1e999 is out of range"),
    ],
)
def test_what_cannot_be_given_to_the_model_is_refused(ask, value, words):
    assert words in ask(value)


@pytest.mark.parametrize(
    ("name", "value", "seen"),
    [
        ("text", ["a", "b"], [["a"], ["b"]]),
        ("pair", [1, 2, 3, 4], [[1, 2], [3, 4]]),
        ("ids", [1, 2, 3, 4], [[1, 2, 3, 4]]),
        ("ids", [[1, 2], [3, 4]], [[1, 2], [3, 4]]),
    ],
)
def test_values_fill_the_last_free_dimension_or_keep_their_nesting(ask, name, value, seen):
    assert ask({name: value})["inputs"] == {name: seen}


@pytest.mark.parametrize("value", [["é", "\n"], [], {"a": [1.5, None, {"b": True}]}])
def test_a_list_or_an_object_as_a_parameter_arrives_as_json_text(ask, value):
    seen = ask({"text": "a", "outer": value, "parameters": {"inner": value}})["parameters"]
    assert json.loads(seen["outer"]) == json.loads(seen["inner"]) == value
