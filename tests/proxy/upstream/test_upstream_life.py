"""stubd in front of a Triton that comes and goes, or that asks for more than an address."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import sidecar
from tests.support.models import model, signature, write_models
from tests.support.server import STUBD
from tests.support.sidecar import CPU, LARGE, pipeline, sharing_upstream, upstream, with_parameters
from tests.support.waiting import wait_until

SMALL = np.float32([1, 2, 3])
LOCAL = {"local": sidecar.ECHO}


def echoes(server, name, values=SMALL):
    return np.array_equal(server.infer(name, IN=values)["OUT"], values)


def use_regions(stubd, triton):
    return wait_until(lambda: echoes(stubd, "remote", LARGE) and triton.regions(), "a region")


def test_triton_may_start_later(serve, make_triton):
    triton = make_triton({"remote": sidecar.ECHO})
    stubd = serve(LOCAL | {"mixed": pipeline("local", "remote")}, upstream(triton))
    assert echoes(stubd, "local") and stubd.is_ready("local")
    assert not (stubd.is_ready("remote") or stubd.is_ready("mixed") or stubd.is_ready())
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*upstream Triton"):
        stubd.infer("mixed", IN=SMALL)
    triton.start()
    wait_until(stubd.is_ready, "stubd to find Triton")
    assert echoes(stubd, "remote") and echoes(stubd, "mixed")


def test_a_killed_triton_fails_only_its_own_requests_and_comes_back(serve, make_triton):
    triton = make_triton({"remote": sidecar.OBEDIENT}).start()
    stubd = serve(LOCAL, *sharing_upstream(triton), "--strict-readiness=false")
    old_regions = use_regions(stubd, triton)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(stubd.infer, "remote", options=with_parameters(gate="g"), IN=LARGE)
        triton.wait_at_gate("g")
        triton.kill()
        assert held.exception().status() == "StatusCode.UNAVAILABLE"
    wait_until(lambda: stubd.get("/v2/models/remote").status_code == 503, "stubd to notice")
    assert echoes(stubd, "local") and stubd.is_ready()
    rows = stubd.post("/v2/repository/index").json()
    assert [row["state"] for row in rows] == ["READY", "UNAVAILABLE"]

    triton.start()
    wait_until(lambda: stubd.is_ready("remote"), "the model to come back")
    assert not use_regions(stubd, triton) & old_regions
    assert echoes(stubd, "remote", LARGE + 1)
    assert "over the wire" not in stubd.log


def test_the_regions_of_a_killed_stubd_are_unregistered_by_the_next(serve, make_triton):
    triton = make_triton({"remote": sidecar.ECHO}).start()
    first = serve(LOCAL, *sharing_upstream(triton))
    left_behind = use_regions(first, triton)
    first.process.kill()
    first.process.wait()
    assert echoes(triton, "remote")

    second = serve(LOCAL, *sharing_upstream(triton))
    use_regions(second, triton)
    wait_until(lambda: not left_behind & triton.regions(), "the old regions to go")
    second.stop()
    assert not triton.regions()


def test_tensors_go_over_the_wire_when_triton_refuses_regions(serve, make_triton):
    restriction = "--grpc-restricted-protocol=shared-memory:key=secret"
    triton = make_triton({"remote": sidecar.ECHO}, restriction).start()
    stubd = serve(LOCAL, *sharing_upstream(triton))
    assert echoes(stubd, "remote", LARGE)
    stubd.wait_for_log("over the wire")
    assert echoes(stubd, "remote", LARGE + 1) and echoes(stubd, "remote", LARGE + 2)
    assert stubd.log.count("over the wire") == 1


def test_both_servers_read_one_repository_and_models_are_loaded_through_stubd(
    serve, make_triton, tmp_path
):
    # This Triton has only its Python backend, so a backend written in Python stands for TensorRT.
    repository, backends = tmp_path / "models", tmp_path / "backends"
    write_models(backends, {"engine": model(version="")})
    config = 'backend: "engine" instance_group { kind: KIND_CPU }\n'
    write_models(repository, LOCAL | {"remote": {"config.pbtxt": config + signature(), "1/x": ""}})
    triton = make_triton(repository, "--model-control-mode=explicit")
    triton.add_backends(backends)
    triton.start()
    stubd = serve(repository, upstream(triton), "--model-control-mode=explicit")

    for name in "local", "remote":
        stubd.client("grpc").load_model(name)
        assert echoes(stubd, name)
    assert triton.is_ready("remote") and not triton.is_ready("local")
    stubd.client("grpc").unload_model("remote")
    assert not triton.is_ready("remote") and not stubd.is_ready("remote")


def test_a_model_that_triton_loads_or_changes_by_itself_is_followed(serve, make_triton):
    triton = make_triton({"remote": sidecar.ECHO}, "--model-control-mode=explicit").start()
    stubd = serve(LOCAL, upstream(triton))
    assert not stubd.is_ready("remote")
    triton.client("grpc").load_model("remote")
    wait_until(lambda: stubd.is_ready("remote"), "the new model")
    write_models(triton.repository, {"remote": model(config=CPU + signature("INT32"))})
    triton.client("grpc").load_model("remote")
    wait_until(lambda: "INT32" in stubd.get("/v2/models/remote").text, "the new signature")
    assert echoes(stubd, "remote", np.int32([1]))


def test_tls_a_client_certificate_and_headers_are_used(serve, make_triton, tmp_path):
    pem = sidecar.write_certificates(tmp_path)
    triton = make_triton(
        {"remote": sidecar.ECHO},
        "--grpc-use-ssl-mutual=true",
        "--grpc-infer-response-compression-level=high",
        f"--grpc-root-cert={pem['ca']}",
        f"--grpc-server-cert={pem['cert']}",
        f"--grpc-server-key={pem['key']}",
        "--grpc-restricted-protocol=inference,model-repository:key=secret",
    ).start()
    flags = [
        upstream(triton),
        f"--upstream-client-cert={pem['cert']}",
        f"--upstream-client-key={pem['key']}",
        "--upstream-header=triton-grpc-protocol-key=secret",
    ]
    trusting = serve(LOCAL, *flags, f"--upstream-root-cert={pem['ca']}")
    assert echoes(trusting, "remote", LARGE) and not triton.regions()
    doubting = serve(LOCAL, *flags, f"--upstream-root-cert={pem['other']}")
    assert "CERTIFICATE_VERIFY_FAILED" in doubting.log and not doubting.is_ready("remote")


def test_an_upstream_that_never_answers_is_given_up_on(serve):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        stubd = serve(LOCAL, f"--upstream=127.0.0.1:{mute.getsockname()[1]}", wait=False)
        assert echoes(stubd, "local")
        stubd.wait_for_log("it has been silent for 10 s")
        stubd.stop()
    assert stubd.process.returncode == 0


def test_an_upstream_that_is_an_http_port_is_reported(serve):
    other = serve(LOCAL)
    stubd = serve(LOCAL, f"--upstream={other.address('http')}")
    assert f"upstream Triton at {other.address('http')} is unavailable" in stubd.log
    assert echoes(stubd, "local")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--upstream=http://localhost:1"], "expected HOST:PORT"),
        (["--upstream=localhost"], "expected HOST:PORT"),
        (["--upstream=localhost:1", "--upstream-header=a=b\r\nc: d"], "printable ASCII"),
        (["--upstream=localhost:1", "--upstream-root-cert=absent"], "--upstream-root-cert=absent"),
    ],
)
def test_a_bad_flag_is_refused_at_the_start(tmp_path, flags, complaint):
    result = subprocess.run([*STUBD, "serve", tmp_path, *flags], capture_output=True, text=True)
    assert result.returncode == 2 and complaint in result.stderr
