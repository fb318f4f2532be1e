import json
import os
import re
import select
import socket

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support.commands import run_stubd
from tests.support.manual import runs
from tests.support.models import model, signature
from tests.support.scheduling import ensemble
from tests.support.server import tensors
from tests.support.waiting import wait_until

SECRET = 31337
PICKY = """
class TritonPythonModel:
    def execute(self, requests):
        (number,) = given(requests[0])
        if number == 0:
            hold("execute")
        if number < 0:
            raise ValueError(f"no {number}")
        return [answer(OUT=np.array([b"\\xff"], object))]
"""
STREAMS = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for number in range(3):
            sender.send(answer(OUT=[number]))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
MODELS = {
    "echo": model(config=signature("INT64")),
    "picky": model(PICKY),
    "streams": model(STREAMS, signature("INT64") + "model_transaction_policy { decoupled: true }"),
    "whole": ensemble("echo IN OUT"),
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(MODELS, "--access-log", "--log-format=json")


def body(request_id, number=SECRET, shape=(1,)):
    tensor = {"name": "IN", "datatype": "INT64", "shape": shape, "data": [number]}
    return {"id": request_id, "inputs": [tensor]}


def lines(server):
    return [json.loads(each) for each in server.log.split("\n")[:-1] if '"access"' in each]


def line_for(server, value, key="id"):
    (line,) = wait_until(lambda: [each for each in lines(server) if each[key] == value], value)
    return line


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_request_gets_one_line_with_its_times_and_no_data(server, protocol):
    result = server.client(protocol).infer(
        "echo", tensors(protocol, IN=[SECRET]), request_id=protocol
    )
    assert "stubd_" not in str(result.get_response())
    line = line_for(server, protocol)
    expected = {"protocol": protocol, "model": "echo", "version": "1", "status": "OK"}
    assert line == line | expected | {"client": "127.0.0.1", "responses": 1}
    assert 0 < line["queue_ms"] + line["compute_ms"] <= line["first_response_ms"]
    assert line["first_response_ms"] <= line["total_ms"]
    assert str(SECRET) not in str(line | {"time": ""})


@pytest.mark.parametrize(
    ("name", "fields", "status"),
    [
        ("picky", {"number": -SECRET}, "INTERNAL"),
        ("picky", {"number": 1}, "INVALID_ARG"),  # its answer is not UTF-8, and so not JSON
        ("echo", {"shape": [2]}, "INVALID_ARG"),
        ("nobody", {}, "NOT_FOUND"),
    ],
)
def test_a_failure_gets_one_line_with_the_status_that_the_client_saw(server, name, fields, status):
    request_id = f"{name} {list(fields)} {status}"
    assert not server.post(f"/v2/models/{name}/infer", body(request_id, **fields)).ok
    line = line_for(server, request_id)
    assert (line["model"], line["status"]) == (name, status)
    assert str(SECRET) not in str(line | {"time": ""})


def test_a_refused_grpc_call_gets_one_line(server):
    with pytest.raises(InferenceServerException):
        server.infer("unheard of", IN=[1])
    assert line_for(server, "unheard of", "model")["status"] == "NOT_FOUND"


def test_a_client_that_leaves_gets_a_line(server):
    text = json.dumps(body("leaves", 0))
    host, port = server.address("http").split(":")
    head = f"POST /v2/models/picky/infer HTTP/1.1\r\nHost: x\r\nContent-Length: {len(text)}\r\n\r\n"
    try:
        with socket.create_connection((host, int(port))) as client:
            client.sendall((head + text).encode())
            server.wait_at_gate("execute")
        line = line_for(server, "leaves")
    finally:
        server.open_gate("execute")
    assert (line["status"], line["compute_ms"]) == ("CANCELLED", None)


def test_a_stream_or_an_ensemble_gets_one_line_and_a_probe_none(server):
    server.is_ready("absent")
    assert server.post("/v2/models/streams/generate_stream", {"id": "stream", "IN": 1}).ok
    assert "stubd_" not in server.post("/v2/models/whole/infer", body("steps")).text
    assert line_for(server, "stream")["responses"] == 3
    assert line_for(server, "steps")["model"] == "whole"
    assert "absent" not in str(lines(server))


@runs("docs/observability.md", shown=" access protocol=")
def test_lines_stay_whole_and_an_unread_pipe_holds_up_no_request(serve, tmp_path, shown):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    server = serve({"echo": MODELS["echo"]}, f"--access-log-file={tmp_path / 'pipe'}")
    forged = '" status="OK"\n\r\x1b\u2028' + "\U0001f600" * 5000
    with tritonclient.grpc.InferenceServerClient(server.address("grpc")) as client:
        for _ in range(100):  # more than the pipe holds
            client.infer("echo", tensors("grpc", IN=np.array([1])), request_id=forged)
    data = bytearray()

    def has_read_all():
        while select.select([reader], [], [], 0)[0] and (more := os.read(reader, 65536)):
            data.extend(more)
        return data.count(b"\n") >= 100

    wait_until(has_read_all, "every line")
    os.close(reader)
    written = data.decode("ascii").splitlines()
    assert len(written) == 100 and len(data) > 65536 and "access" not in server.log
    for line in written:
        pairs = dict(re.findall(r' (\w+)=("(?:\\.|[^"\\])*"|\S+)', line))
        assert list(pairs) == re.findall(r" (\w+)=", shown)
        assert json.loads(pairs["id"]) == forged[:128] and len(line) < select.PIPE_BUF


def test_a_file_that_cannot_be_opened_is_named(tmp_path):
    result = run_stubd("serve", tmp_path, f"--access-log-file={tmp_path}/no/file")
    assert result.returncode == 2 and f"cannot open {tmp_path}/no/file" in result.stderr
