"""Long lists of numbers are held to the same rules as short ones."""

import numpy as np
import pytest

from tests.support.wire import MIRROR, document


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"mirror": MIRROR})


@pytest.mark.parametrize("datatype", ["INT32", "FP32", "BF16"])
@pytest.mark.parametrize("filler", [0, 7])
@pytest.mark.parametrize("stranger", [True, False, None, "1", {}, 10**40])
def test_one_wrong_value_among_many_is_named(server, datatype, filler, stranger):
    values = [filler] * 2000
    values[1234] = stranger
    reply = server.post("/v2/models/mirror/infer", document(values, datatype))
    assert reply.status_code == 400
    assert "element 1234" in reply.json()["error"]


@pytest.mark.parametrize("datatype", ["UINT8", "INT64", "FP16", "FP64"])
def test_many_zeros_and_ones_are_numbers(server, datatype):
    values = (np.arange(2000) % 3).tolist()
    reply = server.post("/v2/models/mirror/infer", document(values, datatype))
    assert reply.json()["outputs"][0]["data"] == values


def test_many_values_each_in_an_array_of_its_own_are_flattened(server):
    reply = server.post("/v2/models/mirror/infer", document([[each] for each in range(2000)]))
    assert reply.json()["outputs"][0]["data"] == list(range(2000))
