"""Bad input gets a refusal that names the cause, costs little, and harms nobody else."""

import json
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from tritonclient.grpc import service_pb2

from tests.support.models import model, signature
from tests.support.wire import MIRROR, RawGrpc, binary_body, call, document, framed, infer_message

BATCHING = """
max_batch_size: 2
dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 60000000 }
"""
INFER = "/v2/models/mirror/infer"
SUBJECT = "input 'IN' for model 'mirror'"


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {"mirror": MIRROR, "four": model(config=BATCHING + signature("UINT8", "4"))}
    )


@pytest.fixture(autouse=True)
def little_memory_is_used(server):
    def peak_mb():
        statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in server.socket_owners())
        return sum(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) >> 10 for status in statuses)

    before = peak_mb()
    yield
    assert peak_mb() - before < 150


def http_error(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]


def grpc_error(server, message):
    with pytest.raises(grpc.RpcError) as caught:
        call(server, message)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT, caught.value
    return caught.value.details()


def error_for(server, protocol, data, datatype, shape, name="mirror"):
    if protocol == "grpc":
        return grpc_error(server, infer_message(data, datatype, shape, name))
    return http_error(server.post(f"/v2/models/{name}/infer", **binary_body(data, datatype, shape)))


@pytest.mark.parametrize(
    ("data", "datatype", "shape", "words"),
    [
        (b"1", "UINT8", [-1], "shape [-1]; a size cannot be negative"),
        (b"1234", "UINT8", [-2, -2], "shape [-2,-2]; a size cannot be negative"),
        (b"1", "UINT8", [2**40], f"Expected {2**40}, got 1"),
        (b"", "UINT8", [2**32, 2**32], "exceeds the maximum element count"),
        (b"", "FP64", [2**62, 0], "exceeds the maximum element count"),
        (b"1", "UINT8", [1] * 33, "has 33 dimensions; the most is 32"),
        (b"123", "FP32", [1], "Expected 4, got 3"),
        (b"1234", "FLOAT", [1], "invalid datatype 'FLOAT'"),
        (b"\xff\xff\xff\xffab", "BYTES", [1], "length of 4294967295 bytes, but only 2 remain"),
        (b"\1\0", "BYTES", [1], "incomplete length field"),
        (bytes(4), "BYTES", [2**40], f"expected {2**40} string elements"),
        (bytes(12), "BYTES", [1], "expecting 1 (got 3 in all)"),
    ],
)
def test_data_must_fill_a_possible_shape(server, protocol, data, datatype, shape, words):
    error = error_for(server, protocol, data, datatype, shape)
    assert SUBJECT in error
    assert words in error


@pytest.mark.parametrize(
    ("data", "datatype", "shape", "words"),
    [
        (bytes(4), "INT8", [1, 4], "'IN' data-type is 'INT8', but model 'four' expects 'UINT8'"),
        (bytes(5), "UINT8", [1, 5], "'IN' for model 'four'. Expected [-1,4], got [1,5]"),
        (bytes(4), "UINT8", [4], "Expected [-1,4], got [4]. The first dimension is the batch"),
        (bytes(12), "UINT8", [3, 4], "batch-size must be <= 2 for 'four'"),
        (b"", "UINT8", [0, 4], "and at least 1; input 'IN' has shape [0,4]"),
    ],
)
def test_an_input_must_match_the_config(server, protocol, data, datatype, shape, words):
    assert words in error_for(server, protocol, data, datatype, shape, "four")


def test_requests_of_the_wrong_size_do_not_touch_the_batch_beside_them(server, protocol):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(call, server, infer_message(b"abcd", shape=[1, 4], model="four"))
        for size in 2, 6:
            error = error_for(server, protocol, b"x" * size, "UINT8", [1, 4], "four")
            assert f"input 'IN' for model 'four'. Expected 4, got {size}" in error
        second = call(server, infer_message(b"efgh", shape=[1, 4], model="four"))
    assert [*first.result().raw_output_contents, *second.raw_output_contents] == [b"abcd", b"efgh"]


@pytest.mark.parametrize(
    ("data", "datatype", "shape", "words"),
    [
        ([1, 300], "INT8", [2], "is 300, which is out of range for INT8"),
        ([-1], "UINT64", [1], "is -1, which is out of range for UINT64"),
        ([2**63], "INT64", [1], "out of range for INT64"),
        ([70000], "FP16", [1], "out of range for FP16"),
        ([3.4e38], "BF16", [1], "out of range for BF16"),
        ([1e39], "FP32", [1], "out of range for FP32"),
        ([1.5], "INT32", [1], "is INT32, but element 0 is 1.5"),
        ([True], "INT32", [1], "is INT32, but element 0 is true"),
        ([1], "BOOL", [1], "is BOOL, but element 0 is 1"),
        ([1, None], "FP32", [2], "is FP32, but element 1 is null"),
        (["1"], "FP32", [1], 'is FP32, but element 0 is "1"'),
        ([{}], "BYTES", [1], "is BYTES, but element 0 is an object"),
        ([1], "FP32", [2**40], f"has 1 element(s) of data, but its shape [{2**40}] needs"),
        ([1], "FP32", [-1], "a size cannot be negative"),
        ([1], "FP32", [1.0], "must be a JSON integer"),
        ("1", "BYTES", [1], "must be a JSON array, but is a JSON string"),
    ],
)
def test_json_values_are_never_bent_to_fit(server, data, datatype, shape, words):
    error = http_error(server.post(INFER, document(data, datatype, shape)))
    assert SUBJECT in error
    assert words in error


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "failed to parse"),
        (json.dumps(document()).encode()[:-3], "failed to parse"),
        (json.dumps(document()).encode() * 2, "failed to parse"),
        (b'{"id": "\xff"}', "failed to parse"),
        (b'{"id": "\\ud800"}', "failed to parse"),
        (b"[" * 1_000_000, "nested too deeply"),
        (b'{"a":' * 2000 + b"1" + b"}" * 2000, "nested too deeply"),
        (b"[]", "must be a JSON object"),
        (b'{"id": 1}', "'id' must be a JSON string"),
        (b'{"parameters": {"n": "\\udc00"}}', "failed to parse"),
    ],
    ids=lambda value: repr(value[:20]),
)
@pytest.mark.parametrize("endpoint", ["infer", "generate"])
def test_broken_json_is_the_clients_fault(server, endpoint, body, words):
    assert words in http_error(server.post(f"/v2/models/mirror/{endpoint}", data=body))


def test_a_parameter_beyond_64_bits_is_refused(server):
    body = json.dumps(document([float("nan")], "FP32", parameters={"n": 10**30}))
    assert "parameter 'n' is an integer that does not fit" in http_error(
        server.post(INFER, data=body)
    )


@pytest.mark.parametrize(
    "template",
    [
        '{"inputs": [{"name": "IN", "datatype": "BOOL", "shape": [1],'
        ' "parameters": {"binary_data_size": DEEP}}]}',
        '{"inputs": [], "outputs": [{"name": "IN", "parameters": {"classification": DEEP}}]}',
    ],
)
def test_a_deep_value_in_place_of_a_number_is_refused(server, template):
    body = template.replace("DEEP", "[" * 1010 + "]" * 1010)
    assert "'IN'" in http_error(server.post(INFER, data=body))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda body: body[:-1], "binary_data_size 4, and 3 bytes of binary data are left"),
        (lambda body: body + b"!", "account for 4 of 5 bytes"),
        (lambda body: body[:10], "but the whole body has only 10 bytes"),
    ],
)
def test_binary_data_must_be_as_long_as_it_says(server, change, words):
    request = binary_body(b"1234")
    response = server.post(INFER, data=change(request["data"]), headers=request["headers"])
    assert words in http_error(response)


@pytest.mark.parametrize(
    ("contents", "raw", "words"),
    [
        ({"int_contents": [300]}, [], "is 300, which is out of range for INT8"),
        ({"int_contents": [1, 2]}, [], "needs 1 element(s) in int_contents, but it has 2"),
        ({"fp32_contents": [1]}, [], "needs 1 element(s) in int_contents, but it has 0"),
        ({"int_contents": [1]}, [b"1"], "contents field must not be specified"),
        ({}, [b"1", b"2"], "has 2 raw_input_contents for 1 input(s)"),
    ],
)
def test_typed_contents_are_never_bent_to_fit(server, contents, raw, words):
    entry = {"name": "IN", "datatype": "INT8", "shape": [1], "contents": contents}
    message = service_pb2.ModelInferRequest(
        model_name="mirror", inputs=[entry], raw_input_contents=raw
    )
    assert words in grpc_error(server, message)


def test_an_input_cannot_be_given_twice(server):
    inputs = document()["inputs"] * 2
    assert "input 'IN' already exists" in http_error(server.post(INFER, {"inputs": inputs}))


def gzip_of(start, megabytes=0):
    """`start` and then spaces. After a full flush, each megabyte compresses to the same bytes."""
    deflater = zlib.compressobj(9, wbits=31)
    head = deflater.compress(start) + deflater.flush(zlib.Z_FULL_FLUSH)
    megabyte = deflater.compress(b" " * (1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    return head + megabyte * megabytes


@pytest.mark.parametrize("body", [b"plain", gzip_of(b"{}"), gzip_of(b"{}") + b"\xff" * 20])
def test_corrupt_gzip_is_refused(server, body):
    response = server.post(INFER, data=body, headers={"Content-Encoding": "gzip"})
    assert "not valid gzip" in http_error(response)


@pytest.mark.parametrize("binary", [False, True])
def test_two_megabytes_of_gzip_do_not_become_two_gigabytes_over_http(server, binary):
    request = binary_body(b"1") if binary else {"data": json.dumps(document()).encode()}
    headers = {"Content-Encoding": "gzip", **request.get("headers", {})}
    response = server.post(INFER, data=gzip_of(request["data"], 2048), headers=headers)
    assert "more than its tensors declare" in http_error(response, 413)


def test_two_megabytes_of_gzip_do_not_become_two_gigabytes_over_grpc(server):
    start = infer_message().SerializeToString() + b"\x3a\xff\xff\xff\xff\x07"
    with RawGrpc(server) as client:
        number = client.open("ModelInfer", ("grpc-encoding", "gzip"))
        client.send(number, framed(gzip_of(start, 2048), compressed=True), end=True)
        assert "more than its tensors declare" in client.outcome(number).message
