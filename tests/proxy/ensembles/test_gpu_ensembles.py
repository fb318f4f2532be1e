"""GPU tensors between steps, and at the places where the proxy itself needs their bytes."""

import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.gpu import (
    ADD_ONE,
    DESCRIBE,
    MIB,
    TAKES_DEVICE,
    TO_GPU,
    calls,
    gpu_model,
    on_stand_in,
    wait_for_empty_pool,
)
from tests.support.models import signature

ONES = np.ones(MIB // 4, np.float32)
FLOATS, TEXT = signature(), signature(output="BYTES")
STATE = """
    sequence_batching { state {
      input_name: "STATE" output_name: "NEXT" data_type: TYPE_FP32 dims: [1]
      initial_state { name: "zero" data_type: TYPE_FP32 dims: [1] zero_data: true }
    } }
"""


def declared(files, config):
    return files | {"config.pbtxt": files["config.pbtxt"] + config}


def ensemble(config, *steps):
    text = ", ".join(
        f'{{ model_name: "{name}" model_version: -1 input_map {{ key: "IN" value: "{source}" }} '
        f'output_map {{ key: "OUT" value: "{target}" }} }}'
        for source, name, target in map(str.split, steps)
    )
    scheduling = f"ensemble_scheduling {{ step [{text}] }}"
    return {"1/.keep": "", "config.pbtxt": f'platform: "ensemble"\n{config}{scheduling}'}


SECOND_OUTPUT = 'output { name: "OTHER" data_type: TYPE_FP32 dims: [-1] }\n'
SECOND_TEXT = 'output { name: "TEXT" data_type: TYPE_STRING dims: [-1] }\n'
MODELS = {
    "to_gpu": declared(TO_GPU, FLOATS),
    "add_one": declared(ADD_ONE, FLOATS),
    "on_gpu": gpu_model(DESCRIBE, TAKES_DEVICE + TEXT),
    "on_cpu": gpu_model(DESCRIBE, TEXT),
    "cached": gpu_model(
        """
        def respond(request):
            mark("cached")
            return reply(OUT=cupy.asarray(given(request) * 3))
        """,
        TAKES_DEVICE + FLOATS + "response_cache { enable: true }",
    ),
    "total": gpu_model(
        """
        def respond(request):
            total = cupy.asarray(given(request, "STATE") + given(request))
            return reply(OUT=total, NEXT=total)
        """,
        FLOATS + STATE,
    ),
    "chain": ensemble(TEXT, "IN to_gpu a", "a add_one b", "b add_one c", "c on_gpu OUT"),
    "to_host": ensemble(TEXT, "IN to_gpu a", "a on_cpu OUT"),
    "fan": ensemble(FLOATS + SECOND_OUTPUT, "IN to_gpu a", "a add_one OUT", "a add_one OTHER"),
    "twice": ensemble(TEXT + SECOND_TEXT, "IN to_gpu a", "a on_gpu OUT", "a on_gpu TEXT"),
    "inner": ensemble(FLOATS, "IN add_one OUT"),
    "outer": ensemble(TEXT, "IN to_gpu a", "a inner b", "b on_gpu OUT"),
    "through_cache": ensemble(FLOATS, "IN to_gpu a", "a cached OUT"),
    "sum": ensemble(FLOATS, "IN total OUT"),
}


@pytest.fixture(scope="module")
def server(serve_gpu_for_module):
    return serve_gpu_for_module(
        MODELS, "--cache-config=local,size=10000000", f"--cuda-memory-pool-byte-size=0:{8 * MIB}"
    )


@pytest.fixture(autouse=True)
def nothing_leaks(server):
    yield
    wait_for_empty_pool(server)


def described(server, name):
    return json.loads(server.infer(name, IN=ONES)["OUT"][0])


def test_each_step_sees_device_memory(server):
    assert described(server, "chain") == ["gpu", 3]


@on_stand_in
def test_a_chain_costs_one_device_copy_and_none_through_the_host(server):
    before = len(server.marks("cuda-calls"))
    described(server, "chain")
    made = [line.split()[1] for line in server.marks("cuda-calls")[before:]]
    assert [each for each in made if each.endswith(("copy", "load"))] == ["device_copy"]


@on_stand_in
def test_a_stub_opens_a_handle_once(server):
    for _ in range(5):
        described(server, "chain")
    openings = [line for line in server.marks("cuda-calls") if " open " in line]
    assert len(set(openings)) == len(openings) >= 3
    assert calls(server, "open", server.pid) == []


def test_a_step_that_wants_the_host_gets_it(server):
    assert described(server, "to_host") == ["cpu", 1]


@pytest.mark.parametrize("count", [2, len(ONES)])
def test_each_reader_of_a_tensor_gets_its_own(server, count):
    outputs = server.infer("fan", IN=ONES[:count])
    assert [outputs[name].tolist() for name in ("OUT", "OTHER")] == [[2] * count] * 2


def test_a_copy_for_a_second_reader_need_not_fit_the_pool(server):
    outputs = server.infer("twice", IN=np.tile(ONES, 5))
    assert [json.loads(outputs[name][0]) for name in ("OUT", "TEXT")] == [["gpu", 1]] * 2


@on_stand_in
def test_a_tensor_that_no_step_takes_on_the_gpu_never_enters_the_pool(server):
    before = len(calls(server, "device_copy")), len(calls(server, "download", server.pid))
    assert described(server, "to_host") == ["cpu", 1]
    assert (len(calls(server, "device_copy")), len(calls(server, "download", server.pid))) == before


def test_a_tensor_stays_on_the_device_through_a_nested_ensemble(server):
    assert described(server, "outer") == ["gpu", 2]


def test_the_cache_keys_on_and_keeps_the_bytes_of_gpu_tensors(server):
    answers = [server.infer("through_cache", IN=ONES * each)["OUT"] for each in (1, 2, 1)]
    assert [np.unique(each).tolist() for each in answers] == [[3], [6], [3]]
    assert len(server.marks("cached")) == 2


def test_implicit_state_may_be_returned_from_the_gpu(server):
    options = [{"sequence_id": 1, "sequence_start": not index} for index in range(3)]
    totals = [server.infer("sum", options=each, IN=np.float32([2]))["OUT"][0] for each in options]
    assert totals == [2, 4, 6]
    server.infer("sum", options={"sequence_id": 1, "sequence_end": True}, IN=np.float32([0]))


@on_stand_in
def test_a_copy_that_finds_the_gpu_full_leaves_no_bytes_counted_as_in_flight(serve_gpu):
    limits = f"--cuda-memory-pool-byte-size=0:{8 * MIB}", f"--max-bytes-in-flight={32 * MIB}"
    models = {name: MODELS[name] for name in ("fan", "to_gpu", "add_one")}
    server = serve_gpu(models, *limits, STAND_IN_BYTES=str(8 * MIB))
    for _ in range(8):
        with pytest.raises(InferenceServerException, match="CUDA failed on GPU 0"):
            server.infer("fan", IN=np.tile(ONES, 5))
        wait_for_empty_pool(server)
