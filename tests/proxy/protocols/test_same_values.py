"""The same values give the same tensor, or a refusal, through every interface."""

import json
import math
import random

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

import stubd
from stubd.cli.client.values import tensors_for
from stubd.inference.signature import TensorSpec
from stubd_shm.datatypes import BY_NAME
from tests.support.models import model, signature
from tests.support.wire import call, document

REFUSED = "refused"
# It answers with a text that tells apart any two tensors.
DESCRIBER = """
class TritonPythonModel:
    def execute(self, requests):
        array = given(requests[0])
        text = f"{array.dtype} {array.shape} {array.tolist()}"
        return [answer(OUT=np.array([text], object))]
"""
RETURNER = """
class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse(requests[0].inputs())]
"""
MODELS = {name: model(RETURNER, signature(name).replace('"OUT"', '"IN"')) for name in BY_NAME} | {
    "open": model(DESCRIBER)
}

EDGES = [sign * 2**bits + step for bits in (7, 8, 15, 16, 31, 32, 63, 64)
         for sign in (1, -1) for step in (-1, 0)]  # fmt: skip
FLOATS = [0.1, -0.0, 1.0, 257.0, 259.0, 65519.9, 65520.0, 3.38e38, 3.4e38, -3.4e38, 3.41e38, 1e308]
FLOATS += [1e-8, 1e-46, 5e-324, math.inf, -math.inf, math.nan]
TEXTS = ["", "1", "é\0", "\U0001f600", "\ud800"]
ODD = [*EDGES, *FLOATS, *TEXTS, 0, 1, True, False, None, 10**40, 10**400]
TYPED_FIELDS = {"BOOL": "bool", "INT64": "int64", "UINT64": "uint64", "FP64": "fp64"}
TYPED_FIELDS |= {f"{u}INT{bits}": f"{u.lower()}int" for u in ("", "U") for bits in (8, 16, 32)}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(MODELS)


@pytest.fixture(scope="module")
def embedded(server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(server.scratch))
        with stubd.Server(server.repository) as embedded:
            yield embedded


def plain(datatype, data):
    if datatype == "BF16":
        return (np.frombuffer(data, "u2").astype("u4") << 16).view("f4").tolist()
    return np.frombuffer(data, BY_NAME[datatype].storage).tolist()


def through_infer(server, datatype, values):
    reply = server.post(f"/v2/models/{datatype}/infer", data=json.dumps(document(values, datatype)))
    return REFUSED if reply.status_code == 400 else reply.json()["outputs"][0]["data"]


def through_generate(server, datatype, values):
    reply = server.post(f"/v2/models/{datatype}/generate", data=json.dumps({"IN": values}))
    return REFUSED if reply.status_code == 400 else reply.json()["IN"]


def through_python(embedded, datatype, values):
    try:
        found = embedded.infer(datatype, {"IN": values})["IN"].tolist()
    except stubd.ServingError as error:
        assert error.code is stubd.Code.INVALID_ARG
        return REFUSED
    return [each.decode() for each in found] if datatype == "BYTES" else found


def through_command_line(datatype, values):
    specs = {"IN": TensorSpec("IN", datatype, (-1,), None, optional=False)}
    try:
        return plain(datatype, tensors_for({"IN": json.dumps(values)}, specs, print)[0][3])
    except stubd.ServingError:
        return REFUSED


def through_typed_contents(server, datatype, values):
    """None if protobuf cannot carry these values as they are."""
    kind = {"BOOL": bool, "FP64": float}.get(datatype, int)
    if datatype not in TYPED_FIELDS or any(type(each) is not kind for each in values):
        return None
    entry = {"name": "IN", "datatype": datatype, "shape": [len(values)]}
    entry["contents"] = {f"{TYPED_FIELDS[datatype]}_contents": values}
    try:
        message = service_pb2.ModelInferRequest(model_name=datatype, inputs=[entry])
    except ValueError:
        return None
    try:
        return plain(datatype, call(server, message).raw_output_contents[0])
    except grpc.RpcError as error:
        assert error.code() is grpc.StatusCode.INVALID_ARGUMENT
        return REFUSED


def usual_value(datatype, dice):
    if datatype in ("BOOL", "BYTES"):
        return dice.choice([True, False] if datatype == "BOOL" else TEXTS[:-1])
    return (
        dice.randrange(128) if "INT" in datatype else dice.uniform(-1, 1) * 10 ** dice.randrange(5)
    )


@pytest.mark.parametrize("datatype", BY_NAME)
def test_values_give_one_tensor_or_a_refusal_everywhere(server, embedded, datatype):
    dice = random.Random(datatype)
    for odd in ODD:
        values = [usual_value(datatype, dice) for _ in range(dice.choice([1, 1, 5, 600]))]
        values.insert(dice.randrange(len(values) + 1), odd)
        expected = repr(through_infer(server, datatype, values))
        assert repr(through_generate(server, datatype, values)) == expected, odd
        assert repr(through_python(embedded, datatype, values)) == expected, odd
        if datatype != "BYTES":  # there, whatever is not a list of text is one string
            assert repr(through_command_line(datatype, values)) == expected, odd
        if (typed := through_typed_contents(server, datatype, values)) is not None:
            assert repr(typed) == expected, odd


def test_a_number_is_rounded_to_bf16_once(embedded):
    """Each is so near a tie that FP32 would make it one."""
    near_ties = [1.00390626, -1.00390626, 1.01171874, 2**24 + 2**16 + 1]
    nearest = [1.0078125, -1.0078125, 1.0078125, 2**24 + 2**17]
    assert embedded.infer("BF16", {"IN": near_ties})["IN"].tolist() == nearest


def test_a_number_that_bf16_would_round_to_infinity_is_refused(embedded):
    with pytest.raises(stubd.ServingError, match=r"3\.4e\+38, which is out of range for BF16"):
        embedded.infer("BF16", {"IN": [1, 3.4e38]})


@pytest.mark.parametrize("beside", ["1", "NaN"])
def test_a_number_beyond_fp64_is_not_taken_for_infinity(server, embedded, beside):
    text = f"[{beside}, 1e999]"
    body = json.dumps(document("DATA", "FP64", [2])).replace('"DATA"', text)
    assert server.post("/v2/models/FP64/infer", data=body).status_code == 400
    assert server.post("/v2/models/FP64/generate", data=f'{{"IN": {text}}}').status_code == 400
    with pytest.raises(stubd.ServingError):
        tensors_for({"IN": text}, {"IN": TensorSpec("IN", "FP64", (-1,), None, False)}, print)
    assert through_python(embedded, "FP64", [np.longdouble("1e999")]) == REFUSED


@pytest.mark.parametrize("values", [[0.1, 2], [1], [True], ["a"], [], [[1, 2], [3, 4]]], ids=str)
def test_a_model_that_declares_no_inputs_gets_one_datatype_everywhere(server, embedded, values):
    seen = server.post("/v2/models/open/generate", {"IN": values}).json()["OUT"]
    assert seen == embedded.infer("open", {"IN": values})["OUT"][0].decode()
