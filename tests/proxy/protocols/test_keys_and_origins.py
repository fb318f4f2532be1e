"""--api-keys-file and --cors-origin."""

import queue
import subprocess
from contextlib import closing
from types import SimpleNamespace

import grpc
import numpy as np
import openai
import pytest
import requests
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.utils import InferenceServerException

from stubd.base.api_keys import read_keys
from stubd.shim.model.connection import StubdAddress, StubdConnection
from tests.support.models import model
from tests.support.server import STUBD, tensors
from tests.support.waiting import wait_until

KEY, SITE = "sk-first_0123", "https://app.example.com"
WITH_KEY = {"authorization": f"Bearer {KEY}"}
INFER = "/v2/models/echo/infer"
BODY = {"inputs": [{"name": "IN", "datatype": "INT32", "shape": [1], "data": [7]}]}


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.txt"
    path.write_text(KEY)
    return path


@pytest.fixture(scope="module")
def server(serve_for_module, key_file):
    flags = f"--api-keys-file={key_file}", "--cors-origin=HTTPS://App.Example.com:443/"
    return serve_for_module({"echo": model()}, *flags)


@pytest.mark.parametrize(
    "value", [None, KEY, "Bearer", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", f"Basic {KEY}"]
)
def test_a_request_without_a_valid_key_is_refused(server, value):
    headers = {} if value is None else {"authorization": value}
    for answer in (
        server.post(INFER, BODY, headers=headers),
        server.post(INFER, data=bytes(1 << 20), headers=headers),
        server.post("/v2/repository/index", headers=headers),
        requests.get(server.url("/nowhere"), headers=headers),
    ):
        assert answer.status_code == 401 and answer.headers["WWW-Authenticate"] == "Bearer"
    with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
        server.infer("echo", options={"headers": headers}, IN=[1])
    assert KEY[:-1] not in server.log


def test_a_key_opens_both_protocols(server, protocol):
    assert server.infer("echo", protocol, {"headers": dict(WITH_KEY)}, IN=[1])["OUT"] == [1]


def test_openais_client_gets_its_own_error_for_a_wrong_key(server):
    with openai.OpenAI(base_url=server.url("/v1"), api_key=KEY) as client:
        assert [each.id for each in client.models.list()] == ["echo"]
        with pytest.raises(openai.AuthenticationError) as caught:
            client.with_options(api_key="wrong").models.list()
    assert caught.value.code == "invalid_api_key"


def test_a_shim_sends_the_key_in_its_environment(server, monkeypatch):
    monkeypatch.setenv("STUBD_API_KEY", KEY)
    with closing(StubdConnection(StubdAddress({"STUBD_ADDRESS": server.address("http")}))) as shim:
        shim.sender = SimpleNamespace(is_cancelled=lambda: False)
        shim.post(f"{INFER}_stream", BODY)
        shim.read_head()
        assert shim.read_frame()[0]["response"]["outputs"][0]["data"] == [7]


def test_health_probes_need_no_key(server, protocol):
    client = server.client(protocol)
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("echo")
    with grpc.insecure_channel(server.address("grpc")) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status


def test_a_withdrawn_key_stops_working_on_connections_that_are_open(server, key_file):
    def status(key):
        headers = {"Authorization": f"bearer {key}"}
        return session.post(server.url(INFER), json=BODY, headers=headers).status_code

    errors, client = queue.Queue(), server.client("grpc")
    key_file.write_text(f"{KEY}\nsecond\n")
    with requests.Session() as session:
        wait_until(lambda: status("second") == 200, "the new key")
        wait_until(lambda: _grpc_accepts(client, "second"), "the new key over gRPC")
        headers = {"authorization": "Bearer second"}
        client.start_stream(lambda result, error: errors.put(error), headers=headers)
        client.async_stream_infer("echo", tensors("grpc", IN=np.ones(1)))
        assert errors.get(timeout=30) is None
        key_file.unlink()
        wait_until(lambda: status("second") == 401, "the key to be withdrawn")
        assert "UNAUTHENTICATED" in errors.get(timeout=30).status()
        server.wait_for_log("cannot read --api-keys-file")
        key_file.write_text(KEY)
        assert (status(KEY), status("second")) == (200, 401)


def _grpc_accepts(client, key):
    try:
        return client.get_server_metadata(headers={"authorization": f"Bearer {key}"})
    except InferenceServerException:
        return False


@pytest.mark.parametrize(
    "content",
    [b"\xef\xbb\xbfa=\r\n\r\n  b-2 \t\r\n", b"a=\rb-2", b"# ours\na=  # for Ann\n\n\nb-2\n#c\n"],
)
def test_a_key_file_is_read_as_people_save_it(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    assert read_keys(tmp_path / "keys") == ([b"a=", b"b-2"], [])


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"\n# none\n", "has no keys"),
        (b"good\nann secret\n", "keys:2: expected one key"),
        (b'"secret",\n', "keys:1: expected one key"),
        ("secret".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_faulty_key_file_is_named_and_not_quoted(tmp_path, content, fault):
    (tmp_path / "keys").write_bytes(content)
    (found,) = read_keys(tmp_path / "keys")[1]
    assert fault in found and "secret" not in found.replace(str(tmp_path), "")


@pytest.mark.parametrize("flag", ["--api-keys-file=missing", "--cors-origin=example.com/app"])
def test_a_server_does_not_start_with_a_faulty_flag(tmp_path, flag):
    done = subprocess.run([*STUBD, "serve", tmp_path, flag], capture_output=True, text=True)
    assert done.returncode == 2 and flag.partition("=")[2] in done.stderr


def test_a_named_site_passes_its_preflight_and_may_read_answers_and_errors(server):
    asked = {"Origin": SITE, "Access-Control-Request-Headers": "authorization,content-type"}
    preflight = requests.options(server.url(INFER), headers=asked)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,content-type"
    answers = [
        preflight,
        server.post(INFER, BODY, headers=WITH_KEY | {"Origin": SITE}),
        server.post(f"{INFER[:-5]}generate_stream", {"IN": 1}, headers=WITH_KEY | {"Origin": SITE}),
        server.post(INFER, BODY, headers={"Origin": SITE}),
        server.post(INFER, data=bytes(1 << 20), headers={"Origin": SITE}),
    ]
    assert [each.status_code for each in answers] == [200, 200, 200, 401, 401]
    assert {each.headers["Access-Control-Allow-Origin"] for each in answers} == {SITE}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://app.example.com.other.example"},
        {"Origin": "http://app.example.com"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"},
        {"Origin": "http://rebound.example:8000", "Host": "rebound.example:8000"},
    ],
)
def test_a_page_of_another_site_can_change_and_read_nothing(server, headers):
    before = requests.get(server.url("/v2/models/echo/stats"), headers=WITH_KEY | headers)
    assert before.ok and "Access-Control-Allow-Origin" not in before.headers
    for path in INFER, "/v2/repository/models/echo/unload", "/v2/logging":
        answer = server.post(path, BODY, headers=WITH_KEY | headers)
        assert answer.status_code == 403 and "--cors-origin" in answer.json()["error"]
    assert requests.get(before.url, headers=WITH_KEY).json() == before.json()


def test_the_servers_own_pages_may_call_it(server):
    behind_gateway = {"Origin": "https://models.example", "Sec-Fetch-Site": "same-origin"}
    for headers in {"Origin": server.url()}, behind_gateway:
        assert server.post(INFER, BODY, headers=WITH_KEY | headers).ok
