"""What proxies and other clients expect of HTTP and gRPC."""

import json
import time
from email.utils import parsedate_to_datetime

import pytest
import requests

from tests.support.http2 import DATA, END_HEADERS, END_STREAM, HEADERS, Peer, frame
from tests.support.models import model, signature
from tests.support.waiting import wait_until
from tests.support.wire import (
    MIRROR,
    PARAMETERS_CODE,
    SERVICE,
    call,
    framed,
    infer_message,
)

COMPLAINING = model("""
class TritonPythonModel:
    def execute(self, requests):
        error = pb_utils.TritonError("first " + "\\U0001f600" * 3000 + " last")
        return [pb_utils.InferenceResponse(error=error)]
""")


@pytest.fixture(scope="module")
def server(serve_for_module):
    models = {
        "mirror": MIRROR,
        "echo": model(config=signature()),
        "parameters": model(PARAMETERS_CODE),
        "complaining": COMPLAINING,
    }
    return serve_for_module(models, "--grpc-header-forward-pattern=^x-")


def test_every_answer_has_the_present_date(server):
    def date(path):
        return parsedate_to_datetime(server.get(path).headers["Date"]).timestamp()

    first = date("/v2")
    assert abs(first - time.time()) < 30
    wait_until(lambda: date("/absent") > first, "the date to move on")


@pytest.mark.parametrize(
    ("protocol", "path", "allowed"),
    [
        ("http", "/v2/models/mirror/infer", "POST"),
        ("http", "/v2", "GET, HEAD"),
        ("http", "/v2/logging", "GET, HEAD, POST"),
        ("metrics", "/metrics", "GET, HEAD"),
    ],
)
def test_a_wrong_method_is_told_the_right_ones(server, protocol, path, allowed):
    response = requests.put(server.url(path, protocol))
    assert (response.status_code, response.headers.get("Allow")) == (405, allowed)


@pytest.mark.parametrize("probe", ["live", "ready"])
def test_a_probe_has_the_body_that_kserves_client_reads(server, probe):
    assert server.get(f"/v2/health/{probe}").json() == {probe: True}


def test_tritons_client_goes_on_after_probes_whose_bodies_it_does_not_read(server):
    client = server.client("http")
    assert all(client.is_server_live() and client.is_server_ready() for _ in range(20))
    assert client.get_server_metadata()["name"] == "stubd"


def test_events_ask_nginx_not_to_buffer_them(server):
    response = server.post("/v2/models/echo/generate_stream", {"IN": [1]})
    assert response.headers.get("X-Accel-Buffering") == "no"


def headers_in_answer(server, message, changes):
    fields = {":method": "POST", ":scheme": "http", ":path": SERVICE + "ModelInfer"}
    fields |= {"content-type": "application/grpc"} | changes
    with Peer(server) as peer:
        block = peer.encoder.encode({name: text for name, text in fields.items() if text})
        peer.send(
            frame(HEADERS, END_HEADERS, 1, block) + frame(DATA, END_STREAM, 1, framed(message))
        )
        return peer.next(HEADERS)[3]


def test_a_long_status_fits_nginxs_buffer_and_keeps_both_its_ends(server):
    headers = headers_in_answer(server, infer_message(model="complaining"), {})
    assert len(str(headers)) < 3500
    assert "first" in headers["grpc-message"] and headers["grpc-message"].endswith("last")


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"content-type": "application/json"}, "415"),
        ({"content-type": ""}, "415"),
        ({"content-type": "application/grpc+proto"}, "200"),
        ({":method": "GET"}, "405"),
    ],
)
def test_what_is_not_a_grpc_call_gets_an_http_error(server, changes, status):
    assert headers_in_answer(server, infer_message(), changes)[":status"] == status


@pytest.mark.parametrize(("sent", "seen"), [("héllo".encode(), "héllo"), (b"a\xff", "a\\xff")])
def test_forwarded_binary_metadata_is_decoded(server, sent, seen):
    answer = call(server, infer_message(model="parameters"), metadata=[("x-key-bin", sent)])
    assert json.loads(answer.raw_output_contents[0][4:]) == {"x-key-bin": seen}


def test_the_log_names_what_only_one_protocol_restricts(serve):
    server = serve(
        {},
        "--http-restricted-api=logging,trace:key=SECRET",
        "--grpc-restricted-protocol=trace,statistics:key=SECRET",
    )
    server.wait_for_log("listening for metrics")
    assert "gRPC is open" in server.log and "--grpc-restricted-protocol=logging:" in server.log
    assert "HTTP is open" in server.log and "--http-restricted-api=statistics:" in server.log
    assert "SECRET" not in server.log
