"""GPU tensors to an upstream and back. A second stubd has the extension that Triton has."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc

from bench.servers import free_ports
from tests.support.gpu import (
    DESCRIBE,
    ENV,
    IS_REAL,
    MIB,
    TAKES_DEVICE,
    TO_GPU,
    calls,
    gpu_cases,
    gpu_model,
    on_stand_in,
    region_owner,
    run,
    wait_for_empty_pool,
)
from tests.support.models import signature
from tests.support.server import tensors
from tests.support.sidecar import pipeline, sharing_upstream, upstream
from tests.support.waiting import wait_until

N = MIB // 4
DETOUR = "go to the upstream Triton through the host"

# Adds 1, wherever its input is, and leaves a note of where that was.
_STEP = """
    def respond(request):
        told = json.loads(request.parameters())
        mark("inputs", seen(tensor(request))[0])
        if "gate" in told:
            hold(told["gate"])
        values = given(request) if tensor(request).is_cpu() else host(tensor(request))
        return reply(OUT=cupy.asarray(np.tile(values + 1, told.get("repeat", 1))))

    def host(tensor):
        return cupy.from_dlpack(tensor).get()
"""


def step(config):
    files = gpu_model(_STEP, TAKES_DEVICE + config)
    return files | {"config.pbtxt": files["config.pbtxt"].replace("KIND_CPU", "KIND_MODEL")}


REMOTE = {"fixed": step(signature(dims=N)), "free": step(signature())}
LOCAL = {
    "to_gpu": TO_GPU | {"config.pbtxt": TO_GPU["config.pbtxt"] + signature()},
    "through": pipeline("to_gpu", "fixed"),
    "onwards": pipeline("to_gpu", "fixed", "describe", output="BYTES"),
    "describe": gpu_model(DESCRIBE, TAKES_DEVICE + signature(output="BYTES")),
    "cases": gpu_cases("""
        GPU = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_GPU, 0)

        def call(name, values, **options):
            return seen(output(calling(name, options, IN=values).exec()))

        def plain(request):
            return call("fixed", ones())

        def preferring(request):
            return call("fixed", ones(), preferred_memory=GPU)

        def small(request):
            return call("free", ones(3))

        def growing(request):
            return call("free", ones(), preferred_memory=GPU, parameters={"repeat": 5})

        def huge(request):
            return call("free", ones(9 * N))
    """),
}


@pytest.fixture(scope="module")
def shared_remote(serve_for_module):
    return serve_for_module(REMOTE, "--allow-client-shm=true", env=ENV)


@pytest.fixture
def start(serve, shared_remote):
    """Starts servers that have the same GPU. The stand-in keeps that in TEST_SCRATCH."""
    servers, scratch = [], shared_remote.scratch
    (scratch / "inputs").unlink(missing_ok=True)

    def start(models, *flags):
        servers.append(serve(models, *flags, env=ENV | {"TEST_SCRATCH": str(scratch)}))
        servers[-1].scratch = scratch
        return servers[-1]

    yield start
    for server in reversed(servers):
        server.stop()
    assert servers[0].marks("cuda-violations") == []


@pytest.fixture
def remote(shared_remote):
    assert shared_remote.post("/v2/cudasharedmemory/unregister").ok
    return shared_remote


@pytest.fixture
def stubd(start, remote):
    return start(LOCAL, *sharing_upstream(remote))


def regions(server):
    return {each["name"] for each in server.get("/v2/cudasharedmemory/status").json()}


def warm(stubd, remote, case="plain", answer=("cpu", 2), count=1):
    """Until the input arrives on the GPU, and that many regions are registered."""

    def is_warm():
        had = len(regions(remote))
        assert run(stubd, case) == list(answer)
        return had >= count and remote.marks("inputs")[-1] == "gpu"

    wait_until(is_warm, "a call through CUDA shared memory")
    return regions(remote)


def test_a_gpu_input_goes_through_a_region_that_is_reused(stubd, remote):
    registered = warm(stubd, remote)
    assert [run(stubd, "plain") for _ in range(5)] == [["cpu", 2]] * 5
    assert remote.marks("inputs")[-5:] == ["gpu"] * 5
    assert regions(remote) == registered and DETOUR not in stubd.log
    wait_for_empty_pool(stubd)


def test_a_small_gpu_input_goes_over_the_wire(stubd, remote):
    assert [run(stubd, "small") for _ in range(3)] == [["cpu", 2]] * 3
    assert remote.marks("inputs") == ["cpu"] * 3 and not regions(remote)


def test_a_call_that_prefers_the_gpu_never_touches_the_host(stubd, remote):
    warm(stubd, remote, "preferring", ("gpu", 2), count=2)
    before = [calls(stubd, kind, stubd.pid) for kind in ("download", "upload")]
    assert run(stubd, "preferring") == ["gpu", 2]
    assert IS_REAL or before == [calls(stubd, kind, stubd.pid) for kind in ("download", "upload")]
    wait_for_empty_pool(stubd)


def test_an_ensemble_s_tensor_stays_on_the_gpu_across_an_upstream_step(stubd):
    def described():
        return stubd.infer("onwards", IN=np.full(N, 6, np.float32))["OUT"][0]

    wait_until(lambda: described() == b'["gpu", 7.0]', "the step's output to come on the GPU")


def test_concurrent_requests_each_get_their_own_bytes(stubd, remote):
    def is_right(offset):
        values = np.arange(N, dtype=np.float32) + offset
        return np.array_equal(stubd.infer("through", IN=values)["OUT"], values + 1)

    warm(stubd, remote, "preferring", ("gpu", 2), count=2)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(24)))


def test_an_output_of_unknown_size_is_not_risked_in_a_region(stubd, remote):
    warm(stubd, remote)
    for _ in range(3):
        before = len(remote.marks("inputs"))
        assert run(stubd, "growing") == ["gpu", 2]
        assert remote.marks("inputs")[before:] == ["gpu"]


def test_a_client_s_cuda_region_is_forwarded_on_the_device(start, remote):
    stubd = start({}, *sharing_upstream(remote), "--allow-client-shm=true")
    with region_owner(stubd) as owner:
        pointer, handle = owner("create", 2 * MIB)
        owner("write", pointer, np.full(N, 4, np.float32).tobytes())
        client = stubd.client("grpc")
        client.register_cuda_shared_memory("mine", base64.b64encode(handle), 0, MIB)
        given = tritonclient.grpc.InferInput("IN", [N], "FP32").set_shared_memory("mine", MIB)
        wanted = tritonclient.grpc.InferRequestedOutput("OUT")
        wanted.set_shared_memory("mine", MIB)

        def has_used_two_regions():
            had = len(regions(remote))
            client.infer("fixed", [given], outputs=[wanted])
            return had >= 2

        wait_until(has_used_two_regions, "regions")
        client.unregister_cuda_shared_memory("mine")
        assert set(owner("read", pointer, N)) == {4 + len(remote.marks("inputs"))}
    assert remote.marks("inputs")[-1] == "gpu"


def test_regions_take_no_more_than_the_pool_s_limit(start, remote):
    stubd = start(LOCAL, *sharing_upstream(remote), f"--cuda-memory-pool-byte-size=0:{12 * MIB}")
    assert [run(stubd, "huge") for _ in range(3)] == [["cpu", 2]] * 3
    assert not regions(remote) and stubd.log.count(DETOUR) == 1
    assert "--cuda-memory-pool-byte-size=0:BYTES" in stubd.log
    warm(stubd, remote)


def test_regions_are_registered_again_after_the_upstream_restarts(start):
    (port,) = free_ports(1)
    flags = "--allow-client-shm=true", f"--grpc-port={port}"
    remote = start(REMOTE, *flags)
    stubd = start(LOCAL, *sharing_upstream(remote))
    old = warm(stubd, remote)
    remote.process.kill()
    remote.process.wait()
    wait_until(lambda: not stubd.is_ready("fixed"), "stubd to notice")
    remote = start(REMOTE, *flags)
    wait_until(lambda: stubd.is_ready("fixed"), "the model to come back")
    assert not warm(stubd, remote) & old and DETOUR not in stubd.log
    wait_until(lambda: IS_REAL or freed(stubd) >= len(old), "the old regions to be freed")


def freed(stubd):
    return calls(stubd, "free", stubd.pid).count(str(2 * MIB))


def test_a_region_that_somebody_unregisters_costs_no_request(stubd, remote):
    warm(stubd, remote)
    assert remote.post("/v2/cudasharedmemory/unregister").ok
    before = len(remote.marks("inputs"))
    assert run(stubd, "plain") == ["cpu", 2]
    assert remote.marks("inputs")[before:] == ["cpu"]
    warm(stubd, remote)


def test_the_regions_of_a_cancelled_request_are_not_lent_again(stubd, remote):
    before = warm(stubd, remote)
    inputs, client = tensors("grpc", IN=np.zeros(N, np.float32)), stubd.client("grpc")
    running = client.async_infer("through", inputs, lambda **_: None, parameters={"gate": "late"})
    remote.wait_at_gate("late")
    running.cancel()
    wait_until(lambda: before - regions(remote), "its region to be unregistered")
    remote.open_gate("late")
    warm(stubd, remote)


@on_stand_in
def test_an_idle_region_is_unregistered_and_then_freed(stubd, remote):
    count = len(warm(stubd, remote))
    wait_until(lambda: freed(stubd) >= count, "the regions to be freed")
    assert not regions(remote)


def test_a_server_that_stops_unregisters_its_regions(stubd, remote):
    warm(stubd, remote)
    stubd.stop()
    assert not regions(remote)


def test_the_regions_of_a_killed_server_are_unregistered_by_the_next(start, stubd, remote):
    left_behind = warm(stubd, remote)
    stubd.process.kill()
    stubd.process.wait()
    warm(start(LOCAL, *sharing_upstream(remote)), remote)
    wait_until(lambda: not left_behind & regions(remote), "the old regions to go")


def test_an_upstream_with_the_extension_off_gets_tensors_from_the_host(start):
    remote = start(REMOTE)
    stubd = start(LOCAL, *sharing_upstream(remote))
    assert run(stubd, "preferring") == ["gpu", 2]
    stubd.wait_for_log(DETOUR)
    assert [run(stubd, "preferring") for _ in range(3)] == [["gpu", 2]] * 3
    assert set(remote.marks("inputs")) == {"cpu"} and stubd.log.count(DETOUR) == 1


def test_no_region_is_made_if_upstream_shm_is_off(start, remote):
    stubd = start(LOCAL, upstream(remote))
    assert [run(stubd, "plain") for _ in range(3)] == [["cpu", 2]] * 3
    assert not regions(remote) and DETOUR not in stubd.log
