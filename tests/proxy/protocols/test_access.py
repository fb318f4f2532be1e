"""Who can reach the server: addresses, TLS, keys and the Unix socket."""

import socket
import ssl
import stat

import numpy as np
import psutil
import pytest
import requests
import tritonclient.grpc
import trustme
from tritonclient.utils import InferenceServerException

from tests.support.server import PROTOCOLS, tensors
from tests.support.wire import MIRROR, RawHttp, binary_body, connect, document, http_request

MODELS = {"mirror": MIRROR}
REFUSED = (requests.ConnectionError, InferenceServerException)
KEY_HEADERS = {"http": "Key", "grpc": "triton-grpc-protocol-key"}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """Paths by name. Each but `root` holds a key and its certificate."""
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    blobs = {
        "root": authority.cert_pem,
        "server": authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem,
        "client": authority.issue_cert("client").private_key_and_cert_chain_pem,
        "stranger": trustme.CA().issue_cert("client").private_key_and_cert_chain_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return {name: str(folder / name) for name in blobs}


def tls_flags(pems, switch):
    values = {switch: "true", "root-cert": pems["root"]}
    values |= dict.fromkeys(["server-cert", "server-key"], pems["server"])
    return [f"--{each}-{flag}={value}" for each in PROTOCOLS for flag, value in values.items()]


@pytest.fixture(scope="module")
def tls_server(serve_for_module, pems):
    return serve_for_module(MODELS, *tls_flags(pems, "use-ssl"))


@pytest.fixture(scope="module")
def mutual_server(serve_for_module, pems):
    return serve_for_module(MODELS, *tls_flags(pems, "use-ssl-mutual"))


def echo_over_tls(server, protocol, data, root, identity=None):
    address = server.address(protocol)
    if protocol == "http":
        body = binary_body(data, parameters={"binary_data_output": True})
        url = f"https://{address}/v2/models/mirror/infer"
        return requests.post(url, verify=root, cert=identity, **body).content[-len(data) :]
    files = {"root_certificates": root, "private_key": identity, "certificate_chain": identity}
    with tritonclient.grpc.InferenceServerClient(address, ssl=True, **files) as client:
        inputs = tensors(protocol, IN=np.frombuffer(data, np.uint8))
        return client.infer("mirror", inputs).as_numpy("IN").tobytes()


@pytest.mark.parametrize("size", [4, 3 << 20])
def test_tensors_travel_over_tls(tls_server, pems, protocol, size):
    data = np.random.default_rng(7).bytes(size)
    assert echo_over_tls(tls_server, protocol, data, pems["root"]) == data


def test_a_tls_client_that_half_closes_gets_its_answer(tls_server, pems):
    context = ssl.create_default_context(cafile=pems["root"])
    plain = connect(tls_server, "http")
    with RawHttp(context.wrap_socket(plain, server_hostname="127.0.0.1")) as client:
        client.send(http_request(document([7])))
        socket.socket.shutdown(client.socket, socket.SHUT_WR)  # its own method would end TLS
        assert client.reply().data == [7]


def test_a_tls_port_serves_no_plain_text(tls_server):
    with pytest.raises(requests.ConnectionError):
        tls_server.get("/v2")
    with pytest.raises(InferenceServerException):
        tls_server.client("grpc").is_server_live()


def test_mutual_tls_admits_only_clients_of_its_authority(mutual_server, pems, protocol):
    for identity in None, pems["stranger"]:
        with pytest.raises(REFUSED):
            echo_over_tls(mutual_server, protocol, b"data", pems["root"], identity)
    assert echo_over_tls(mutual_server, protocol, b"data", pems["root"], pems["client"]) == b"data"


def test_a_file_that_is_no_key_stops_the_start_with_the_flags_name(serve, pems):
    flags = *tls_flags(pems, "use-ssl"), f"--grpc-server-key={pems['root']}"
    server = serve(MODELS, *flags, wait=False)
    assert server.process.wait(60) != 0
    assert "--grpc-server-key" in server.log


@pytest.fixture(scope="module")
def restricted(serve_for_module):
    rule = "inference,statistics:Key=s3cret"
    flags = f"--http-restricted-api={rule}", f"--grpc-restricted-protocol={rule}"
    return serve_for_module(MODELS, *flags)


@pytest.mark.parametrize("value", [None, "s3cre", "S3CRET", "s3cret!"])
def test_a_restricted_api_refuses_all_but_its_key(restricted, protocol, value):
    headers = {KEY_HEADERS[protocol]: value} if value else None
    with pytest.raises(InferenceServerException, match="restricted, expecting header") as caught:
        restricted.infer("mirror", protocol, {"headers": headers}, IN=[1])
    assert "s3cret" not in str(caught.value) + restricted.log


def test_a_key_opens_its_own_request_and_not_the_connection(restricted, protocol):
    client, headers = restricted.client(protocol), {KEY_HEADERS[protocol]: "s3cret"}
    assert client.infer("mirror", tensors(protocol, IN=[1]), headers=headers).as_numpy("IN") == 1
    with pytest.raises(InferenceServerException, match="restricted"):
        client.infer("mirror", tensors(protocol, IN=[1]))


@pytest.mark.parametrize("path", ["generate", "generate_stream", "versions/1/infer", "infer/?a"])
def test_every_way_to_infer_needs_the_key(restricted, path):
    assert restricted.post(f"/v2/models/mirror/{path}", document()).status_code == 403


def test_other_apis_need_no_key(restricted, protocol):
    assert restricted.client(protocol).is_model_ready("mirror")


def test_by_default_it_listens_on_loopback_only(restricted):
    sockets = psutil.Process(restricted.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"] * 3


@pytest.fixture
def socket_path(tmp_path_factory):
    return tmp_path_factory.mktemp("unix") / "s"  # a socket's path holds only 107 bytes


def echo_over(path):
    with RawHttp(socket.socket(socket.AF_UNIX)) as client:
        client.socket.connect(str(path))
        client.send(http_request(document([1])))
        return client.reply().data


def test_the_unix_socket_replaces_a_stale_one_is_private_and_goes_at_exit(serve, socket_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(socket_path))
    server = serve(MODELS, f"--http-unix-socket={socket_path}")
    assert echo_over(socket_path) == [1]
    assert not socket_path.stat().st_mode & stat.S_IRWXO
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert not socket_path.exists()


def test_a_unix_socket_in_use_is_not_taken_over(serve, socket_path):
    serve(MODELS, f"--http-unix-socket={socket_path}")
    second = serve(MODELS, f"--http-unix-socket={socket_path}", wait=False)
    assert second.process.wait(60) != 0
    assert echo_over(socket_path) == [1]


def test_a_file_at_the_sockets_path_is_left_alone(serve, socket_path):
    socket_path.write_text("precious")
    server = serve(MODELS, f"--http-unix-socket={socket_path}", wait=False)
    assert server.process.wait(60) != 0
    assert f"cannot listen on {socket_path}" in server.log
    assert socket_path.read_text() == "precious"
