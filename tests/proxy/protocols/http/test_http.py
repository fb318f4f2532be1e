"""HTTP/1.1 itself, spoken over plain sockets."""

import gzip
import json
import random
import zlib

import numpy as np
import pytest

from tests.support.models import model, signature
from tests.support.waiting import wait_until
from tests.support.wire import (
    GATED,
    MIRROR,
    binary_body,
    document,
    http_head,
    http_request,
    raw_http,
)

INFER = "/v2/models/mirror/infer"
CHUNKED = "Transfer-Encoding: chunked"
RAW = {"Inference-Header-Content-Length": "0"}
LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: test\r\n\r\n"


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {
            "mirror": MIRROR,
            "gated": GATED,
            "pairs": model(config="max_batch_size: 4\n" + signature("INT16", "-1, 2")),
            "text": model(config=signature("BYTES", "1")),
        }
    )


@pytest.fixture
def client(server):
    with raw_http(server) as client:
        yield client


def chunked(value, size=20, trailers=b""):
    body = json.dumps(value).encode() + b"\r\n\r\n"  # a blank line within is not the end
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    chunks = b"".join(b"%x;a=b\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    return http_head(CHUNKED) + chunks + b"0\r\n" + trailers + b"\r\n"


def test_a_connection_is_kept_through_answers_and_errors(client):
    for number in range(3):
        client.send(http_request(document([number])))
        assert client.reply().data == [number]
        client.send(http_request(document(), model="absent"))
        assert client.reply().status == 404


def test_pipelined_requests_are_answered_in_order(client):
    rng = random.Random(2)
    values = [[number] * rng.choice([1, 1, 8000]) for number in range(30)]
    forms = [http_request, http_request, lambda value: chunked(value, 3000)]
    client.send(b"".join(rng.choice(forms)(document(each)) + LIVE for each in values))
    for each in values:
        assert client.reply().data == each
        assert client.reply().status == 200


@pytest.mark.parametrize("form", [http_request, lambda value: chunked(value, 50, b"A: b\r\n")])
def test_requests_may_be_cut_at_any_byte(server, client, form):
    wire = form(document([1])) + form(document([2]))
    with raw_http(server) as other:
        for cut in range(1, len(wire)):
            client.send(wire[:cut])
            other.send(LIVE)  # once this is answered, the first part has been read by itself
            other.reply()
            client.send(wire[cut:])
            assert [client.reply().data, client.reply().data] == [[1], [2]], cut


@pytest.mark.parametrize("form", [http_request, chunked])
def test_a_request_may_come_one_byte_at_a_time(server, client, form):
    with raw_http(server) as other:
        for byte in form(document([5])):
            client.send(bytes([byte]))
            other.send(LIVE)
            other.reply()
    assert client.reply().data == [5]


@pytest.mark.parametrize(("version", "fields"), [("1.0", []), ("1.1", ["Connection: close"])])
def test_a_connection_that_is_not_to_be_kept_is_closed(client, version, fields):
    client.send(http_request(document([1]), *fields, version=version))
    assert client.reply().data == [1]
    assert client.is_closed()


def test_http_1_0_may_ask_to_keep_its_connection(client):
    for _ in range(2):
        client.send(http_request(document(), "Connection: keep-alive", version="1.0"))
        assert client.reply().headers["Connection"] == "keep-alive"


def test_a_client_that_expects_continue_is_told_to(client):
    head, _, body = http_request(document([3]), "Expect: 100-continue").partition(b"\r\n\r\n")
    for _ in range(2):
        client.send(head + b"\r\n\r\n")
        assert client.reply().status == 100
        client.send(body)
        assert client.reply().data == [3]


def test_an_offer_to_upgrade_is_ignored(client):
    client.send(http_request(document([4]), "Connection: Upgrade", "Upgrade: h2c") + LIVE)
    assert client.reply().data == [4]
    assert client.reply().status == 200


def test_head_has_a_length_and_no_body(server, client):
    client.send(b"HEAD /v2 HTTP/1.1\r\n\r\n" + http_request(document([6])))
    length = client.reply(has_body=False).headers["Content-Length"]
    assert int(length) == len(server.get("/v2").content)
    assert client.reply().data == [6]


def test_a_length_may_have_any_number_of_leading_zeros(client):
    client.send(http_request(document([7])).replace(b"Length: ", b"Length: " + b"0" * 5000))
    assert client.reply().data == [7]


def test_nothing_is_trusted_after_a_request_with_both_chunks_and_a_length(client):
    client.send(chunked(document([8])).replace(b"Host: test", b"Content-Length: 3") + LIVE)
    assert client.reply().data == [8]
    assert client.is_closed()


@pytest.mark.parametrize(
    ("wire", "status"),
    [
        (b"\x16\x03\x01\x02\x00", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (http_head("no colon"), 400),
        (http_head("Content-Length: -1"), 400),
        (http_head("Content-Length: 1", "Content-Length: 2"), 400),
        (http_head("Content-Length: " + "9" * 30), 400),
        (http_head("Inference-Header-Content-Length: -1"), 400),
        (http_head(*[f"Inference-Header-Content-Length: {each}" for each in (1, 2)]), 400),
        (http_head(CHUNKED) + b"xyz\r\n", 400),
        (http_head(CHUNKED) + b"1\r\nabc\r\n", 400),
        (http_head("Transfer-Encoding: gzip, chunked"), 501),
        (http_head("Transfer-Encoding: gzip", CHUNKED), 501),
    ],
)
def test_what_cannot_be_framed_is_refused_and_the_connection_closed(client, wire, status):
    client.send(wire)
    reply = client.reply()
    assert (reply.status, list(json.loads(reply.body))) == (status, ["error"])
    assert client.is_closed()


def test_an_unknown_path_method_or_encoding_has_its_own_status(server):
    assert server.get("/v3").status_code == 404
    assert server.get(INFER).status_code == 405
    for kind in "system", "cuda":
        assert server.get(f"/v2/{kind}sharedmemory/unregister").status_code == 405
    assert server.post(INFER, document(), headers={"Content-Encoding": "br"}).status_code == 501


def test_a_client_that_hangs_up_cancels_its_request(server):
    with raw_http(server) as client:
        client.send(http_request(document(id="hang-up"), model="gated"))
        server.wait_at_gate("hang-up")
    wait_until(lambda: "hang-up" in server.marks("cancelled"), "the model to see it cancelled")


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("GZIP", lambda body: gzip.compress(body[:9]) + gzip.compress(body[9:])),
        ("deflate", zlib.compress),
        ("identity", bytes),
    ],
)
def test_a_body_may_be_compressed(server, encoding, compress):
    body = compress(json.dumps(document([1, 2])).encode())
    response = server.post(INFER, data=body, headers={"Content-Encoding": encoding})
    assert response.json()["outputs"][0]["data"] == [1, 2]


@pytest.mark.parametrize(
    ("accepted", "encoding"),
    [("gzip", "gzip"), ("gzip;q=0.2, deflate", "deflate"), ("gzip;q=0", None), ("br", None)],
)
def test_the_answer_is_compressed_as_the_client_prefers(server, accepted, encoding):
    response = server.post(INFER, document([1]), headers={"Accept-Encoding": accepted})
    assert response.headers.get("Content-Encoding") == encoding
    assert response.json()["outputs"][0]["data"] == [1]


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
def test_a_tensor_may_expand_as_far_as_it_declares(server, encoding):
    options = {f"{way}_compression_algorithm": encoding for way in ("request", "response")}
    array = np.ones(20 << 20, np.uint8)
    assert np.array_equal(server.infer("mirror", "http", options, IN=array)["IN"], array)


def test_a_binary_answer_says_where_its_json_ends(server):
    response = server.post(INFER, **binary_body(b"abc", parameters={"binary_data_output": True}))
    length = int(response.headers["Inference-Header-Content-Length"])
    assert response.headers["Content-Type"] == "application/octet-stream"
    assert json.loads(response.content[:length])["outputs"] == [
        {"name": "IN", "datatype": "UINT8", "shape": [3], "parameters": {"binary_data_size": 3}}
    ]
    assert response.content[length:] == b"abc"


@pytest.mark.parametrize("pairs", [3, 10_000])
@pytest.mark.parametrize("name", ["pairs", "text"])
def test_a_raw_body_is_the_only_input(server, name, pairs):
    body = random.Random(3).randbytes(4 * pairs)
    response = server.post(f"/v2/models/{name}/infer", data=body, headers=RAW)
    length = int(response.headers["Inference-Header-Content-Length"])
    shape = json.loads(response.content[:length])["outputs"][0]["shape"]
    assert shape == ([1, pairs, 2] if name == "pairs" else [1])
    assert response.content[length + 4 * (name == "text") :] == body


def test_a_raw_body_must_fill_its_shape(server):
    response = server.post("/v2/models/pairs/infer", data=b"12345", headers=RAW)
    assert response.status_code == 400
    assert "Expected 4, got 5" in response.json()["error"]


def test_json_may_have_a_byte_order_mark(server):
    response = server.post(INFER, data=json.dumps(document([9])).encode("utf-8-sig"))
    assert response.json()["outputs"][0]["data"] == [9]
