import json

import grpc
import pytest
import requests
import tritonclient.grpc
import trustme

from tests.support.manual import runs, transcript

PAGE = "docs/protocols.md"


@runs(PAGE, echo="echo/infer", generate="add_sub/generate")
def test_the_requests_are_answered_as_shown(shell, echo, generate):
    shell.run("stubd serve models")
    assert json.loads(shell.run(echo))["outputs"][0]["data"] == [0.5, 2]
    for command, shown in transcript(generate):
        assert shell.run(command).strip() == shown.strip()


@runs("docs/deployment.md", text="--http-use-ssl")
def test_both_protocols_are_served_over_tls(shell, text):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(root := shell.folder / "ca.pem")
    identity = authority.issue_cert("127.0.0.1")
    identity.cert_chain_pems[0].write_to_path(shell.folder / "cert.pem")
    identity.private_key_pem.write_to_path(shell.folder / "key.pem")
    shell.run(text)
    url = f"https://{shell.server.address('http')}/v2/health/ready"
    assert requests.get(url, verify=root, timeout=60).ok
    assert shell.run("stubd infer echo A=1 --root-cert=ca.pem") == "A INT64 [1] [1]\n"


@runs("docs/deployment.md", text="--http-restricted-api")
def test_restricted_apis_need_their_key(shell, text):
    shell.run(text)
    path, client = "/v2/repository/index", shell.server.client("grpc")
    assert shell.server.post(path).status_code == 403
    assert shell.server.post(path, headers={"admin-key": "SECRET"}).ok
    assert client.get_log_settings({"triton-grpc-protocol-admin-key": "SECRET"}).settings
    with pytest.raises(tritonclient.grpc.InferenceServerException) as refusal:
        client.get_log_settings()
    assert refusal.value.status() == str(grpc.StatusCode.UNAVAILABLE)


@runs(PAGE, text="--unix-socket")
def test_curl_reaches_the_unix_socket(shell, text):
    shell.run("stubd serve models --http-unix-socket=socket")
    assert shell.run(text, {"PATH": "socket --write-out '%{http_code}'"}).endswith("200")
