"""Triton in front: its clients reach stubd's models through shims."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import orjson
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from bench.servers import free_ports
from tests.support import sidecar
from tests.support.models import model, signature, write_models
from tests.support.server import tensors
from tests.support.sidecar import LARGE, open_stream, pipeline, shim, with_parameters
from tests.support.waiting import wait_until

SMALL = np.float32([1, 2, 3])

BATCH_SIZE = """
class TritonPythonModel:
    def execute(self, requests):
        return [answer(OUT=given(request) * 100 + len(requests)) for request in requests]
"""
WAITS_FOR_FOUR = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 50000000 }\n"
TAKES_TIMEOUTS = """max_batch_size: 1 instance_group { kind: KIND_CPU }
    dynamic_batching { default_queue_policy { allow_timeout_override: true } }"""
NEGATE = """
import torch

class TritonPythonModel:
    def execute(self, requests):
        values = [-torch.from_dlpack(request.inputs()[0]) for request in requests]
        tensors = [pb_utils.Tensor.from_dlpack("OUT", each) for each in values]
        return [pb_utils.InferenceResponse([each]) for each in tensors]
"""
COMPLETED = """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "IN", "data_type": "TYPE_STRING", "dims": [-1]})
        config.add_output({"name": "OUT", "data_type": "TYPE_STRING", "dims": [-1]})
        return config

    def execute(self, requests):
        return [answer(OUT=given(request)[::-1]) for request in requests]
"""


def echoes(server, values=SMALL, name="obedient", **parameters):
    answer = server.infer(name, options=with_parameters(**parameters), IN=values)["OUT"]
    return np.array_equal(answer, np.tile(values, parameters.get("repeat", 1)))


@pytest.fixture(scope="module")
def stubd(serve_for_module):
    models = sidecar.MODELS | {
        "impatient": sidecar.OBEDIENT | {"config.pbtxt": signature() + TAKES_TIMEOUTS},
        "negate": model(NEGATE, signature("BF16", "2, -1")),
        "batched": model(BATCH_SIZE, signature("INT32") + WAITS_FOR_FOUR),
        "completed": model(COMPLETED, version=""),
    }
    return serve_for_module(models)


@pytest.fixture(scope="module")
def triton(make_triton_for_module, stubd, tmp_path_factory):
    repository = tmp_path_factory.mktemp("shims")
    write_models(repository, {"own": sidecar.ECHO, "mixed": pipeline("own", "obedient")})
    triton = make_triton_for_module(shim(stubd.repository, repository, stubd.address("http")))
    return triton.start()


def test_a_model_of_stubd_answers_through_triton(triton, protocol):
    assert triton.infer("obedient", protocol, IN=SMALL)["OUT"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", ["history", "reshaped", "batched", "completed"])
def test_a_shim_has_its_model_s_signature(triton, stubd, name):
    assert triton.get(f"/v2/models/{name}").json() == stubd.get(f"/v2/models/{name}").json()


@pytest.mark.parametrize("strings", [[b"a", b"", b"\xff\0"], [], [b"x" * 200_000, b"y"]], ids=len)
def test_strings_pass(triton, strings):
    assert triton.infer("completed", IN=np.array(strings, object))["OUT"].tolist() == strings[::-1]


@pytest.mark.parametrize("count", [0, 3, 200_000])
def test_bf16_passes(triton, count):
    values = np.float32(np.arange(2 * count).reshape(2, count) % 100) / 4
    given = tritonclient.grpc.InferInput("IN", values.shape, "BF16")
    given._raw_content = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    for _ in range(2):  # the second time on a connection that is reused
        result = triton.client("grpc").infer("negate", [given], client_timeout=60).get_response()
        assert (result.outputs[0].datatype, result.outputs[0].shape) == ("BF16", [2, count])
        bits = np.frombuffer(result.raw_output_contents[0], np.uint16).astype(np.uint32) << 16
        assert np.array_equal(bits.view(np.float32), -values.ravel())


def test_id_parameters_and_timeout_reach_the_model_and_a_priority_does_no_harm(triton):
    options = {"request_id": "r1", "timeout": 9_000_000, "priority": 2, "parameters": {"b": "é"}}
    told = triton.infer("describer", options=options, IN=np.array([b"hi"], object))["OUT"][0]
    assert orjson.loads(told) == ["hi", "r1", {"b": "é"}, 9_000_000]


def test_a_request_s_timeout_ends_its_wait_in_stubd_s_queue(triton, stubd):
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(echoes, triton, SMALL[None], "impatient", gate="busy")
        stubd.wait_at_gate("busy")
        try:
            with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*timeout expired"):
                options = {"timeout": 1000, "client_timeout": 30}
                triton.infer("impatient", options=options, IN=SMALL[None])
        finally:
            stubd.open_gate("busy")
        assert held.result()


def test_a_reshape_is_applied_once(triton):
    assert triton.infer("reshaped", IN=np.int32(range(6)))["OUT"].tolist() == [[2, 3]]


def test_classification_has_the_labels(triton):
    outputs = [tritonclient.grpc.InferRequestedOutput("OUT", class_count=1)]
    best = triton.infer("classifier", options={"outputs": outputs}, IN=np.float32([1, 5, 2]))
    assert best["OUT"].tolist() == [b"5.000000:1:bee"]


def test_a_shim_is_a_step_of_triton_s_ensemble(triton):
    assert echoes(triton, LARGE, "mixed")


@pytest.mark.parametrize(
    ("code", "status"),
    [("NOT_FOUND",) * 2, ("ALREADY_EXISTS",) * 2, ("INVALID_ARG", "INVALID_ARGUMENT")],
)
def test_an_error_keeps_its_code_and_text(triton, code, status):
    with pytest.raises(InferenceServerException, match=f"{status}] refusé 100%"):
        echoes(triton, code=code)


def test_stubd_batches_requests_that_came_to_triton_separately(triton):
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda n: triton.infer("batched", IN=np.int32([[n]])), range(4))
        assert [answer["OUT"].item() for answer in answers] == [4, 104, 204, 304]


def test_a_stream_keeps_its_order_and_goes_on_after_an_error(triton):
    with open_stream(triton) as stream:
        stream.send(
            "counter", [40, 1], enable_empty_final_response=True, parameters={"error_at": 0}
        )
        assert stream.next().message() == "hiccup"
        assert stream.outputs(39) == [[index] for index in range(1, 40)]
        assert stream.next().get_response().parameters["triton_final_response"].bool_param


def test_each_large_response_of_a_stream_has_its_own_bytes(triton):
    with open_stream(triton) as stream:
        for _ in range(2):
            stream.send("counter", [5, 100_000])
            assert stream.outputs(5) == [[index] * 100_000 for index in range(5)]


def test_a_cancelled_stream_is_cancelled_in_stubd(triton, stubd):
    with open_stream(triton) as stream:
        stream.send("counter", [-1, 1], request_id="endless")
        stream.outputs(1)
    wait_until(lambda: "endless" in stubd.marks("cancelled"), "the model to see it")


def test_a_cancelled_request_is_cancelled_in_stubd(triton, stubd):
    running = triton.client("grpc").async_infer(
        "obedient", tensors("grpc", IN=LARGE), lambda **_: None, parameters={"watch": "it"}
    )
    stubd.wait_at_gate("it")
    running.cancel()
    wait_until(lambda: stubd.marks("cancelled-it"), "the model to see it")
    assert echoes(triton, LARGE + 1)


@pytest.mark.parametrize("sequence_id", [7, "seven"])
def test_a_sequence_sent_without_waiting_stays_in_order(triton, sequence_id):
    with open_stream(triton) as stream:
        stream.send_sequence("history", sequence_id, range(40))
        assert stream.outputs(40) == [list(range(count + 1)) for count in range(40)]


def test_a_decoupled_sequence_does_not_wait_for_its_earlier_requests(triton):
    with open_stream(triton) as stream:
        stream.send_sequence("transcriber", 8, [1, 2, 3])
        assert sorted(stream.outputs(3)) == [[102], [201], [300]]


def test_concurrent_large_requests_each_get_their_own_bytes(triton):
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda n: echoes(triton, LARGE[: 50_000 * n] + n), range(1, 19)))


def test_a_crash_in_stubd_fails_one_request_and_leaves_triton_healthy(triton):
    with pytest.raises(InferenceServerException, match="SIGKILL"):
        echoes(triton, crash=True)
    assert triton.is_ready() and echoes(triton)


def test_a_shim_whose_model_stubd_lacks_does_not_go_round_in_circles(serve, make_triton, tmp_path):
    repository, (port,) = tmp_path / "models", free_ports(1)
    write_models(repository, {"obedient": sidecar.OBEDIENT})
    triton = make_triton(shim(repository, tmp_path / "shims", f"127.0.0.1:{port}")).start()
    stubd = serve({}, f"--http-port={port}", sidecar.upstream(triton))
    for server in triton, stubd:
        with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*only a shim"):
            server.infer("obedient", options={"client_timeout": 20}, IN=SMALL)


def test_stubd_may_start_later_be_killed_and_come_back(serve, make_triton, tmp_path):
    repository, (port,) = tmp_path / "models", free_ports(1)
    write_models(repository, {"obedient": sidecar.OBEDIENT})
    triton = make_triton(shim(repository, tmp_path / "shims", f"127.0.0.1:{port}")).start()
    with pytest.raises(InferenceServerException, match=f"UNAVAILABLE] stubd at 127.0.0.1:{port}"):
        echoes(triton)

    flag = f"--http-port={port}"
    stubd = serve(repository, flag)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(echoes, triton, LARGE, gate="g")
        stubd.wait_at_gate("g")
        stubd.process.kill()
        assert held.exception().status() == "StatusCode.UNAVAILABLE"
    assert triton.is_ready()

    stubd = serve(repository, flag)
    assert echoes(triton, LARGE)
    stubd.stop()  # this time the shim is left with an idle connection to it
    stubd = serve(repository, flag)
    assert echoes(triton, LARGE + 1)


def test_a_killed_triton_s_requests_are_cancelled(stubd, make_triton, tmp_path):
    shim(stubd.repository, tmp_path, stubd.address("http"), "--model=obedient")
    triton = make_triton(tmp_path).start()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(echoes, triton, LARGE, watch="orphan")
        stubd.wait_at_gate("orphan")
        triton.kill()
    wait_until(lambda: stubd.marks("cancelled-orphan"), "the model to see it")
    assert echoes(triton.start(), LARGE)


def test_large_tensors_go_both_ways_over_a_unix_socket(serve, make_triton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unix")
    stubd = serve({"obedient": sidecar.OBEDIENT}, f"--http-unix-socket={folder / 's'}")
    triton = make_triton(shim(stubd.repository, folder / "shims", folder / "s")).start()
    assert echoes(triton, LARGE) and echoes(triton, LARGE + 1, repeat=2)
    stubd.stop()
    serve(stubd.repository, f"--http-unix-socket={folder / 's'}")
    assert echoes(triton, LARGE)


def test_a_shim_uses_tls_and_shows_its_certificate(serve, make_triton, tmp_path):
    pem = sidecar.write_certificates(tmp_path)
    stubd = serve(
        dict.fromkeys(["trusting", "doubting", "anonymous"], sidecar.OBEDIENT),
        "--http-use-ssl-mutual=true",
        f"--http-server-cert={pem['cert']}",
        f"--http-server-key={pem['key']}",
        f"--http-root-cert={pem['ca']}",
    )
    identity = f"--client-cert={pem['cert']}", f"--client-key={pem['key']}"
    for name, flags in {
        "trusting": [f"--root-cert={pem['ca']}", *identity],
        "doubting": [f"--root-cert={pem['other']}", *identity],
        "anonymous": [f"--root-cert={pem['ca']}"],
    }.items():
        shim(stubd.repository, tmp_path / "shims", stubd.address("http"), "--model", name, *flags)
    triton = make_triton(tmp_path / "shims").start()
    assert echoes(triton, SMALL, "trusting", repeat=100_000) and echoes(triton, LARGE, "trusting")
    running = triton.client("grpc").async_infer(
        "trusting", tensors("grpc", IN=SMALL), lambda **_: None, parameters={"watch": "it"}
    )
    stubd.wait_at_gate("it")
    running.cancel()
    wait_until(lambda: stubd.marks("cancelled-it"), "the model to see the cancellation")
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*CERTIFICATE_VERIFY_FAILED"):
        echoes(triton, name="doubting")
    with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
        echoes(triton, name="anonymous")
