"""The response cache. The model numbers its calls, so a repeated number is a hit."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.models import model
from tests.support.server import PROTOCOLS
from tests.support.wire import call, infer_message

CODE = """
class TritonPythonModel:
    def execute(self, requests):
        mark("calls")
        if requests[0].request_id() == "fail":
            raise ValueError("asked to")
        number = len((SCRATCH / "calls").read_text())
        return [answer(CALL=[number], OUT=given(request)) for request in requests]
"""
CACHED = model(CODE, "response_cache { enable: true }")


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {"cached": CACHED, "twin": CACHED, "uncached": model(CODE)},
        "--cache-config=local,size=250000",
        "--model-control-mode=explicit",
        "--load-model=*",
    )


def call_number(server, array, name="cached", protocol="grpc", **options):
    return server.infer(name, protocol, options, IN=array)["CALL"].item()


def test_an_equal_request_is_a_hit_on_either_protocol(server):
    hits = server.statistics("cached")["inference_stats"]["cache_hit"]["count"]
    assert call_number(server, [1], protocol="http") == call_number(server, [1], protocol="grpc")
    assert server.statistics("cached")["inference_stats"]["cache_hit"]["count"] == hits + 1


def test_a_hit_has_its_own_id_and_the_first_answers_data(server):
    data = bytes(range(256)) * 200
    first = call(server, infer_message(data, model="cached", id="a"))
    call(server, infer_message(bytes(len(data)), model="uncached"))  # reuses the first one's memory
    second = call(server, infer_message(data, model="cached", id="b"))
    assert (second.id, second.raw_output_contents) == ("b", [first.raw_output_contents[0], data])


def test_the_same_bytes_in_another_request_are_another_entry(server):
    array = np.zeros(4, np.int32)
    only_call = [PROTOCOLS["grpc"].InferRequestedOutput("CALL")]

    def numbers():
        return [
            call_number(server, array),
            call_number(server, array.reshape(2, 2)),
            call_number(server, array.view(np.float32)),
            call_number(server, array, "twin"),
            call_number(server, array, outputs=only_call),
            *(call_number(server, array, parameters={"p": each}) for each in (1, 2, True, "1")),
        ]

    first = numbers()
    assert len(set(first)) == len(first)
    assert numbers() == first


def test_a_model_is_cached_only_if_its_config_asks(server):
    assert call_number(server, [2], "uncached") != call_number(server, [2], "uncached")


def test_a_failure_is_not_kept(server):
    with pytest.raises(InferenceServerException, match="asked to"):
        call_number(server, [3], request_id="fail")
    assert call_number(server, [3]) == len(server.marks("calls"))


def test_the_least_recently_used_entry_makes_room(server):
    a, b, c = (np.full(100_000, value, np.uint8) for value in range(3))
    first_a, first_b = call_number(server, a), call_number(server, b)
    call_number(server, a)
    call_number(server, c)
    assert call_number(server, a) == first_a
    assert call_number(server, b) != first_b


def test_an_answer_larger_than_the_cache_evicts_nothing(server):
    small, large = call_number(server, [4]), np.zeros(300_000, np.uint8)
    assert call_number(server, large) != call_number(server, large)
    assert call_number(server, [4]) == small


def test_a_reloaded_model_does_not_get_the_old_answers(server):
    before = call_number(server, [5], "twin")
    code = server.repository / "twin/1/model.py"
    code.write_text(code.read_text().replace("CALL=[number]", "CALL=[-number]"))
    server.client("grpc").load_model("twin")
    assert call_number(server, [5], "twin") < 0 < before
    code.write_text(code.read_text().replace("CALL=[-number]", "CALL=[number]"))
    server.client("grpc").load_model("twin")
