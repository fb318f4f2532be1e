"""The endpoint that shims use, as any client would see it."""

import struct

import numpy as np
import orjson
import pytest

from tests.support import sidecar


@pytest.fixture(scope="module")
def stubd(serve_for_module):
    return serve_for_module({"counter": sidecar.COUNTER})


def ask(stubd, values, **members):
    inputs = [{"name": "IN", "datatype": "INT32", "shape": [2], "data": values}]
    return stubd.post("/v2/models/counter/infer_stream", {"inputs": inputs, **members})


def frames(content):
    while content:
        text_size, data_size = struct.unpack_from("<IQ", content)
        end = 12 + text_size
        yield orjson.loads(content[12:end]), content[end : end + data_size]
        content = content[end + data_size :]


def test_each_response_error_and_final_flag_is_a_frame(stubd):
    answer = ask(stubd, [2, 3], parameters={"binary_data_output": True, "error_at": 0})
    (error, _), (response, data), (last, _) = frames(answer.content)
    assert error == {"final": False, "error": "hiccup", "code": "NOT_FOUND"}
    assert response["response"]["outputs"][0]["shape"] == [3]
    assert np.frombuffer(data, np.int32).tolist() == [1, 1, 1]
    assert last == {"final": True}


def test_a_malformed_request_gets_an_ordinary_error(stubd):
    answer = ask(stubd, [1])
    assert answer.status_code == 400 and "IN" in answer.json()["error"]


def test_a_client_that_offers_an_output_region_is_told_that_no_output_is_in_it(stubd):
    region = {"shared_memory_region": "r", "shared_memory_byte_size": 1 << 20}
    answer = ask(stubd, [1, 10_000], output_region=region, parameters={"binary_data_output": True})
    (response, data), _ = frames(answer.content)
    assert response["in_region"] == {} and len(data) == 40_000
