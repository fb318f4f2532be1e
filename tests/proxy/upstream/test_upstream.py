"""stubd in front of a Triton that stays up."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import orjson
import pytest
import requests
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support import commands, sidecar
from tests.support.models import model, signature
from tests.support.server import tensors
from tests.support.sidecar import CPU, LARGE, open_stream, pipeline, with_parameters
from tests.support.waiting import wait_until

SMALL = np.float32([1, 2, 3])


@pytest.fixture(scope="module")
def triton(make_triton_for_module):
    models = sidecar.MODELS | {
        "twice": model(version="2") | model(config=CPU + signature() + "version_policy { all {} }"),
    }
    return make_triton_for_module(models).start()


@pytest.fixture(scope="module")
def stubd(serve_for_module, triton):
    models = {
        "caller": model(sidecar.CALLER, signature()),
        "local": sidecar.ECHO,
        "mixed": pipeline("local", "obedient", "local"),
        "mixed_stream": pipeline("counter", datatype="INT32"),
        "native": {"config.pbtxt": 'platform: "tensorrt_plan"', "1/model.plan": ""},
        "onnx": {"1/model.onnx": ""},
    }
    flags = "--stream-buffer-bytes=1000000", "--stream-stall-seconds=2"
    return serve_for_module(models, *sidecar.sharing_upstream(triton), *flags)


def echoes(stubd, values, **parameters):
    answer = stubd.infer("obedient", options=with_parameters(**parameters), IN=values)["OUT"]
    return np.array_equal(answer, np.tile(values, parameters.get("repeat", 1)))


def warm_regions(stubd, triton):
    """Until both the input and the output of a large request have a region."""
    wait_until(lambda: echoes(stubd, LARGE) and len(triton.regions()) >= 2, "two regions")
    assert echoes(stubd, LARGE)


def region_starts(triton):
    paths = [Path("/dev/shm", name) for name in triton.regions()]
    return [np.fromfile(path, np.float32, 3).tolist() for path in paths if path.exists()]


def test_a_model_of_triton_answers_through_stubd(stubd, protocol):
    assert stubd.infer("obedient", protocol, IN=SMALL)["OUT"].tolist() == [1, 2, 3]


def test_strings_id_parameters_and_timeout_reach_the_model(stubd):
    options = {"request_id": "r1", "timeout": 9_000_000, "parameters": {"a": 1, "b": "é"}}
    told = stubd.infer("describer", options=options, IN=np.array([b"hi"], object))["OUT"][0]
    assert orjson.loads(told) == ["hi", "r1", {"a": 1, "b": "é"}, 9_000_000]


@pytest.mark.parametrize("path", ["twice", "twice/versions/1", "history/config", "reshaped"])
def test_metadata_and_config_are_triton_s(stubd, triton, path):
    ours, theirs = (server.get(f"/v2/models/{path}").json() for server in (stubd, triton))
    assert "error" not in theirs
    assert_contains(ours, theirs)


def assert_contains(ours, theirs):
    """Our schema is newer than Triton's, so it may have more fields."""
    if isinstance(theirs, dict):
        for key, value in theirs.items():
            assert_contains(ours[key], value)
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_contains(*pair)
    else:
        assert ours == theirs


def test_the_infer_command_reaches_a_model_of_triton_s(stubd):
    result = commands.stubd(stubd, "infer", "obedient", "IN=1,2")
    assert result.stdout == "OUT FP32 [2] [1.0, 2.0]\n", result.stderr


def test_statistics_count_requests_that_went_straight_to_triton(stubd, triton):
    triton.infer("twice", options={"model_version": "1"}, IN=SMALL)
    wait_until(lambda: stubd.statistics("twice")["inference_count"] == 1, "the count")
    rows = stubd.client("grpc").get_inference_statistics().model_stats
    assert {"twice", "local"} <= {row.name for row in rows}


def test_metrics_count_the_requests_that_were_forwarded(stubd):
    stubd.infer("twice", IN=SMALL)
    page = requests.get(stubd.url("/metrics", "metrics"), timeout=60).text
    assert 'nv_inference_request_success{model="twice",version="2"} 1' in page


def test_the_index_has_both_servers_models(stubd):
    rows = stubd.post("/v2/repository/index").json()
    states = {(row["name"], row.get("version")): row.get("state") for row in rows}
    assert states["local", "1"] == states["twice", "1"] == states["twice", "2"] == "READY"
    assert stubd.is_ready() and stubd.is_ready("twice")


@pytest.mark.parametrize("name", ["native", "onnx"])
def test_a_native_model_in_the_repository_is_left_to_triton(stubd, name):
    response = stubd.get(f"/v2/models/{name}")
    assert response.status_code == 404
    assert "the upstream Triton has not loaded it" in response.json()["error"]
    assert {"name": name} in stubd.post("/v2/repository/index").json()


@pytest.mark.parametrize("path", ["nobody", "twice/versions/3"])
def test_a_model_that_neither_has_is_not_found(stubd, path):
    assert stubd.get(f"/v2/models/{path}").status_code == 404
    assert not stubd.is_ready(path)


@pytest.mark.parametrize("code", ["NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED"])
def test_an_error_keeps_its_code_and_text(stubd, triton, protocol, code):
    def error_from(server):
        with pytest.raises(InferenceServerException) as caught:
            server.infer("obedient", protocol, with_parameters(code=code), IN=SMALL)
        return caught.value.status(), caught.value.message()

    assert error_from(stubd) == error_from(triton)


def test_a_reshape_is_applied_once(stubd):
    assert stubd.infer("reshaped", IN=np.int32(range(6)))["OUT"].tolist() == [[2, 3]]


def test_classification_has_triton_s_labels(stubd):
    outputs = [tritonclient.grpc.InferRequestedOutput("OUT", class_count=1)]
    for _ in range(3):  # a request that repeats another is read from a cache
        best = stubd.infer("classifier", options={"outputs": outputs}, IN=np.float32([1, 5, 2]))
        assert best["OUT"].tolist() == [b"5.000000:1:bee"]


def test_a_deadline_cancels_the_request_in_triton(stubd, triton):
    def times_out_in_execute():
        options = with_parameters(watch="deadline") | {"client_timeout": 0.3}
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            stubd.infer("obedient", options=options, IN=SMALL)
        return triton.marks("at-deadline")

    wait_until(times_out_in_execute, "a request that reaches the model before its deadline")
    wait_until(lambda: triton.marks("cancelled-deadline"), "the model to see it")


def test_a_stream_keeps_its_order_and_ends_with_a_final_flag(stubd):
    with open_stream(stubd) as stream:
        stream.send("counter", [50, 1], enable_empty_final_response=True)
        assert stream.outputs(50) == [[index] for index in range(50)]
        last = stream.next().get_response()
    assert last.parameters["triton_final_response"].bool_param and not last.outputs


def test_a_stream_goes_on_after_an_error(stubd):
    with open_stream(stubd) as stream:
        stream.send("counter", [3, 1], **with_parameters(error_at=0))
        assert stream.next().message() == "hiccup"
        assert stream.outputs(2) == [[1], [2]]


def test_a_client_s_stream_that_ends_at_an_error_does_not_upset_triton(stubd, triton):
    with open_stream(stubd, {"triton_grpc_error": "true"}) as stream:
        stream.send("counter", [3, 1], **with_parameters(error_at=0))
        assert str(stream.next()) == "[StatusCode.INTERNAL] hiccup"
    assert echoes(stubd, SMALL) and "HandleCancellation" not in triton.log


def test_a_cancelled_stream_is_cancelled_in_triton(stubd, triton):
    with open_stream(stubd) as stream:
        stream.send("counter", [-1, 1], request_id="endless")
        stream.outputs(1)
    wait_until(lambda: "endless" in triton.marks("cancelled"), "the model to see it")


def test_a_stream_far_larger_than_its_buffer_arrives_whole(stubd):
    with open_stream(stubd) as stream:
        stream.send("counter", [20, 500_000])
        for index in range(20):
            assert np.array_equal(stream.next().as_numpy("OUT"), np.full(500_000, index))


def test_a_stream_that_is_not_read_is_cancelled_and_holds_up_nothing_else(stubd, triton):
    body = b'{"id": "unread", "IN": [-1, 20000]}'
    head = b"POST /v2/models/counter/generate_stream HTTP/1.1\r\nHost: x\r\nContent-Length: %d"
    host, port = stubd.address("http").split(":")
    with socket.create_connection((host, port)) as client:
        client.sendall(head % len(body) + b"\r\n\r\n" + body)
        wait_until(lambda: echoes(stubd, SMALL) and "unread" in triton.marks("cancelled"), "it")


@pytest.mark.parametrize("sequence_id", [7, "seven"])
def test_a_sequence_sent_without_waiting_stays_in_order(stubd, sequence_id):
    with open_stream(stubd) as stream:
        stream.send_sequence("history", sequence_id, range(40))
        assert stream.outputs(40)[-1] == list(range(40))


def test_a_decoupled_sequence_does_not_wait_for_its_earlier_requests(stubd):
    with open_stream(stubd) as stream:
        stream.send_sequence("transcriber", 8, [1, 2, 3])
        assert stream.outputs(3) == [[102], [201], [300]]


@pytest.mark.parametrize("name", ["history", "transcriber"])
def test_triton_s_refusal_of_a_sequence_reaches_the_client(stubd, name):
    with open_stream(stubd) as stream:
        stream.send(name, [[1]], sequence_id=404)
        assert "START flag" in stream.next().message()


@pytest.mark.parametrize("values", [SMALL, LARGE], ids=["small", "large"])
def test_a_bls_call_reaches_triton(stubd, values):
    answer = stubd.infer("caller", options=with_parameters(callee="obedient"), IN=values)
    assert np.array_equal(answer["OUT"], values + 1)


@pytest.mark.parametrize("values", [SMALL, LARGE], ids=["small", "large"])
def test_an_ensemble_mixes_steps_of_both_servers(stubd, values):
    assert np.array_equal(stubd.infer("mixed", IN=values)["OUT"], values)


def test_an_ensemble_streams_from_a_step_of_triton_s(stubd):
    with open_stream(stubd) as stream:
        stream.send("mixed_stream", [3, 1])
        assert stream.outputs(3) == [[0], [1], [2]]


def test_large_tensors_go_both_ways_through_regions_that_are_reused(stubd, triton):
    warm_regions(stubd, triton)
    regions = triton.regions()
    for offset in 10, 20, 30:
        assert echoes(stubd, LARGE + offset)
    assert triton.regions() <= regions
    assert region_starts(triton).count([30, 31, 32]) == 2


def test_an_output_in_a_region_may_be_any_size(stubd, triton):
    warm_regions(stubd, triton)
    assert echoes(stubd, LARGE, repeat=9)
    assert echoes(stubd, SMALL)


def test_concurrent_large_requests_each_get_their_own_bytes(stubd):
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda n: echoes(stubd, LARGE[: 50_000 * n] + n), range(1, 19)))


def test_regions_of_a_cancelled_request_are_not_reused_while_triton_has_them(stubd, triton):
    warm_regions(stubd, triton)
    client, before = stubd.client("grpc"), triton.regions()
    running = client.async_infer(
        "obedient", tensors("grpc", IN=LARGE - 1), lambda **_: None, parameters={"gate": "late"}
    )
    triton.wait_at_gate("late")
    running.cancel()
    gone = wait_until(
        lambda: {name for name in before if not Path("/dev/shm", name).exists()}, "deletions"
    )
    # Triton writes the cancelled output only now, after another request has been sent.
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(echoes, stubd, LARGE + 5)
        for name in gone:
            triton.post(f"/v2/systemsharedmemory/region/{name}/unregister")
        triton.open_gate("late")
        assert following.result()
    wait_until(lambda: not gone & triton.regions(), "their unregistration")


def test_regions_that_somebody_unregisters_cost_no_request(stubd, triton):
    warm_regions(stubd, triton)
    wait_until(lambda: triton.post("/v2/systemsharedmemory/unregister").ok, "Triton to let go")
    assert echoes(stubd, LARGE + 1)
    warm_regions(stubd, triton)
