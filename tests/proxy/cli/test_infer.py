import base64
import json
import os
import subprocess

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import run_stubd, stubd, stubd_json
from tests.support.models import model, signature
from tests.support.server import STUBD
from tests.support.waiting import wait_until

STREAM = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        sender.send(answer(OUT=[1]))
        hold("second")
        sender.send(answer(OUT=[2]), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
PARAMETERS = """
class TritonPythonModel:
    def execute(self, requests):
        told = [requests[0].parameters(), str(requests[0].correlation_id())]
        return [answer(OUT=np.array(told, object))]
"""
SLOW_TO_LOAD = """
class TritonPythonModel:
    def initialize(self, args):
        mark("loading")
        hold("load")
"""
TYPED = ("FP32", "INT8", "BOOL", "BYTES", "UINT8", "UINT64")


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {
            **{each: model(config=signature(each)) for each in TYPED},
            "any": model(),
            "batched": model(config="max_batch_size: 4\n" + signature("INT32", "2")),
            "hwc": model(config=signature("UINT8", "-1, -1, 3")),
            "chw": model(config="max_batch_size: 4\n" + signature("FP32", "3, 2, 2")),
            "stream": model(STREAM, "model_transaction_policy { decoupled: true }"),
            "parameters": model(PARAMETERS),
        }
    )


def echoed(server, name, value):
    return stubd_json(server, "infer", name, f"IN={value}")["outputs"]["OUT"]


@pytest.mark.parametrize(
    ("name", "value", "data"),
    [
        ("FP32", "1,-2.5,NaN", [1, -2.5, "nan"]),
        ("BOOL", "[true,false]", [True, False]),
        ("UINT64", str(2**64 - 1), [2**64 - 1]),
        ("BYTES", "1,2=é", ["1,2=é"]),
        ("BYTES", '["a", "b"]', ["a", "b"]),
        ("BYTES", "@@home", ["@home"]),
        ("batched", "1,2", [[1, 2]]),
        ("any", "[[1,2],[3,4.5]]", [[1, 2], [3, 4.5]]),
    ],
)
def test_a_literal_takes_the_inputs_datatype_and_rank(server, name, value, data):
    assert echoed(server, name, value)["data"] == data


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["INT8", "IN=300"], "INT8 cannot hold"),
        (["INT8", "IN=1.5"], "takes integers"),
        (["FP32", "IN=one"], "Write it like"),
        (["FP32", "IN=[[1],[2,3]]"], "ragged"),
        (["FP32", "INN=1"], "Did you mean 'IN'?"),
        (["FP32"], "give a value for IN (FP32 [-1])"),
        (["FP32", "IN=@absent.npy"], "cannot read absent.npy"),
        (["FP32", f"IN=@{__file__}"], "neither a .npy file nor an image"),
        (["FP33", "IN=1"], "Did you mean 'FP32'?"),
    ],
)
def test_a_bad_input_is_refused_with_its_cause(server, words, complaint):
    result = stubd(server, "infer", *words)
    assert (result.returncode, result.stdout) == (2, "") and complaint in result.stderr


def test_an_npy_file_is_sent_in_its_own_order_and_converted_if_need_be(server, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(4).reshape(2, 2).T)
    for name, datatype in ("any", "INT64"), ("batched", "INT32"):
        output = echoed(server, name, f"@{tmp_path}/a.npy")
        assert output == {"datatype": datatype, "shape": [2, 2], "data": [[0, 2], [1, 3]]}


def test_a_pickle_in_an_npy_file_is_not_loaded(server, tmp_path):
    np.save(tmp_path / "a.npy", np.array(["a"], object))
    assert "not an array that" in stubd(server, "infer", "any", f"IN=@{tmp_path}/a.npy").stderr


def test_an_image_is_sent_as_bytes_or_as_pixels_as_the_input_needs(server, tmp_path):
    path = tmp_path / "a.png"
    Image.new("RGB", (5, 4), (10, 20, 30)).save(path)
    encoded = base64.b64encode(path.read_bytes()).decode()
    assert echoed(server, "BYTES", f"@{path}")["data"] == [{"base64": encoded}]
    assert bytes(echoed(server, "UINT8", f"@{path}")["data"]) == path.read_bytes()
    assert echoed(server, "hwc", f"@{path}")["data"] == [[[10, 20, 30]] * 5] * 4
    result = stubd(server, "infer", "chw", "--json", f"IN=@{path}")
    planes = [[[level] * 2] * 2 for level in (10, 20, 30)]
    assert json.loads(result.stdout)["outputs"]["OUT"]["data"] == [planes]
    assert "resized from 5x4 to 2x2" in result.stderr


@pytest.mark.parametrize(("name", "dtype"), [("a.png", np.uint16), ("a.tiff", np.float32)])
def test_an_image_of_over_8_bits_is_refused_rather_than_clipped(server, tmp_path, name, dtype):
    Image.fromarray(np.full((2, 2), 1000, dtype)).save(tmp_path / name)
    result = stubd(server, "infer", "chw", f"IN=@{tmp_path / name}")
    assert (result.returncode, result.stdout) == (2, "")
    assert "over 8 bits" in result.stderr


def test_a_model_that_is_still_loading_is_said_to_be(serve):
    server = serve({"m": model(SLOW_TO_LOAD)}, wait=False)
    wait_until(lambda: server.marks("loading"), "the load to begin")
    assert "is still loading" in stubd(server, "infer", "m", "IN=1").stderr
    server.open_gate("load")


def test_a_stream_is_printed_as_it_comes(server):
    command = [*STUBD, "infer", "stream", "IN=1", f"--url={server.address('grpc')}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
        first = client.stdout.readline()
        server.open_gate("second")
        assert (first, client.stdout.read()) == ("OUT INT64 [1] [1]\n", "OUT INT64 [1] [2]\n")
    assert client.returncode == 0


def test_parameters_reach_the_model(server):
    words = "--parameter", "heat=0.5", "--parameter", "sequence_id=7"
    given, sequence = stubd_json(server, "infer", "parameters", *words)["outputs"]["OUT"]["data"]
    assert (json.loads(given), sequence) == ({"heat": 0.5}, "7")


def test_what_a_model_answers_cannot_drive_the_terminal(server):
    result = stubd(server, "infer", "BYTES", "IN=\x1b[2J[red]")
    assert result.stdout == "OUT BYTES [1] ['\\x1b[2J[red]']\n"


def test_an_error_from_the_server_exits_1(server):
    env = os.environ | {"STUBD_URL": server.address("grpc")}
    result = run_stubd("infer", "batched", "IN=1,2,3", env=env)
    assert result.returncode == 1 and "unexpected shape" in result.stderr


def test_the_http_port_is_not_mistaken_for_grpc(server):
    for url in server.url(), server.address("http"):
        result = run_stubd("infer", "any", "IN=1", "--url", url)
        assert result.returncode == 2 and "gRPC" in result.stderr
