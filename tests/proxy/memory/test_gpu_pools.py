"""How pools grow, shrink and run out, and what deaths and ruined contexts do to them."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.commands import stubd, stubd_json
from tests.support.gpu import (
    ADD_ONE,
    MIB,
    TO_GPU,
    calls,
    gpu_cases,
    gpu_model,
    on_stand_in,
    pool,
    run,
    wait_for_empty_pool,
)
from tests.support.models import model, parameter
from tests.support.scraping import value
from tests.support.waiting import wait_until

CASES = gpu_cases("""
    def outcome(response):
        return failure(response) if response.has_error() else seen(output(response))

    def small(request):
        return outcome(calling("add_one", IN=ones()).exec())

    def too_large_an_input(request):
        return outcome(calling("add_one", FIRST=ones(), IN=ones(9 * N)).exec())

    def too_large_an_output(request):
        return outcome(calling("to_gpu", IN=np.ones(9 * N, np.float32)).exec())

    def too_large_to_allocate(request):
        return seen(pb_utils.empty(9 * N, np.float32, device=0))

    def larger_than_an_arena(request):
        return pb_utils.empty(70 * N, np.float32, device=0).shape()

    def keep_from_victim(request):
        kept.append(output(calling("victim", IN=ones()).exec()))

    def call_victim(request):
        return outcome(calling("victim", IN=ones(), HOLD=ones(1)).exec())

    def let_go(request):
        return seen(kept.pop())

    def call_renumbered(request):
        return [outcome(calling("renumbered", IN=each).exec()) for each in (np.ones(1), ones())]

    def call_faulty(request):
        return outcome(calling("faulty", IN=ones(), FAULT=ones(1)).exec())
""")
VICTIM = gpu_model("""
    def respond(request):
        kept.append(pb_utils.empty(3 * N, np.float32, device=0))
        array = cupy.from_dlpack(tensor(request))
        if tensor(request, "HOLD"):
            hold("victim")
        array += 1
        return reply(OUT=array)
""")
FAULTY = gpu_model("""
    def respond(request):
        array = ones()
        how = tensor(request, "FAULT")
        if how is not None:
            fault()
        how = how.as_numpy()[0] if how and how.is_cpu() else None
        if how == b"raised":
            array.get()
        if how == b"caught":
            try:
                array.get()
            except Exception as error:
                return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))
        if tensor(request, "RAISE"):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        mark("faulty", os.getpid())
        return reply(OUT=array)
""")
RENUMBERED = gpu_model("""
    os.environ["CUDA_VISIBLE_DEVICES"] = "1,0"

    def respond(request):
        return reply(OUT=ones() if tensor(request).is_cpu() else cupy.from_dlpack(tensor(request)))
""")
BASE = {"cases": CASES, "add_one": ADD_ONE, "to_gpu": TO_GPU}


def limit(mebibytes):
    return f"--cuda-memory-pool-byte-size=0:{mebibytes * MIB}"


@pytest.fixture(scope="module")
def tight(serve_gpu_for_module):
    return serve_gpu_for_module(BASE | {"faulty": FAULTY, "renumbered": RENUMBERED}, limit(8))


@on_stand_in
def test_a_model_that_answers_clients_from_the_gpu_gives_the_proxy_no_context(serve_gpu):
    server = serve_gpu({"to_gpu": TO_GPU})
    assert server.infer("to_gpu", IN=np.ones(MIB, np.uint8))["OUT"].all()
    assert calls(server, "context") == ["0"]
    assert calls(server, "context", server.pid) == calls(server, "malloc") == []


@pytest.mark.parametrize(
    ("case", "expected"),
    [("too_large_an_input", 2), ("too_large_an_output", 1), ("too_large_to_allocate", 0)],
)
def test_what_does_not_fit_the_pool_stays_on_the_gpu_and_is_freed_at_once(tight, case, expected):
    assert run(tight, case) == ["gpu", expected]
    assert tight.log.count("--cuda-memory-pool-byte-size=0:BYTES") == 1
    wait_for_empty_pool(tight)
    assert pool(tight, "bytes") <= 8 * MIB


@on_stand_in
def test_a_tensor_for_which_the_gpu_itself_has_no_room_goes_through_the_host(serve_gpu):
    server = serve_gpu(BASE, limit(0), STAND_IN_BYTES=str(8 * MIB))
    assert run(server, "too_large_an_output") == ["cpu", 1]
    assert run(server, "small") == ["gpu", 2]
    with pytest.raises(InferenceServerException, match="CUDA failed on GPU 0"):
        run(server, "too_large_to_allocate")
    wait_for_empty_pool(server)


@on_stand_in
def test_a_model_that_renumbers_the_gpus_sends_through_the_host_and_opens_no_block(tight):
    sent, received = run(tight, "call_renumbered")
    assert sent == ["cpu", 1]
    assert "go through the host: GPU 0 is" in tight.log
    assert "CUDA_VISIBLE_DEVICES" in received[1]
    wait_for_empty_pool(tight)


def test_an_idle_arena_is_freed_and_the_pool_grows_again(tight):
    run(tight, "small")
    wait_until(lambda: not pool(tight, "bytes"), "the pool to shrink")
    assert run(tight, "small") == ["gpu", 2]


def test_an_empty_arena_makes_way_for_a_larger_one(serve_gpu):
    server = serve_gpu(BASE, limit(80))
    run(server, "small")
    wait_for_empty_pool(server)
    assert run(server, "larger_than_an_arena") == [70 * MIB // 4]
    wait_until(lambda: pool(server, "bytes") != 64 * MIB, "the small arena to be freed")
    run(server, "larger_than_an_arena")
    assert pool(server, "bytes") <= 80 * MIB


@on_stand_in
def test_an_arena_waits_for_a_stub_that_has_it_open_until_that_dies(serve_gpu):
    stuck = gpu_model("""
        def respond(request):
            if not request.inputs():
                hold("stuck")
            return answer(OUT=pb_utils.empty(N, np.float32, device=0).shape())
    """)
    server = serve_gpu({"stuck": stuck, "cases": CASES}, limit(80))
    server.infer("stuck", IN=[1])
    with ThreadPoolExecutor() as threads:
        threads.submit(server.infer, "stuck")
        (pid,) = server.wait_at_gate("stuck")
        assert run(server, "larger_than_an_arena") == [70 * MIB // 4]
        wait_until(lambda: calls(server, "free"), "the overflow to be freed")
        assert calls(server, "free") == [str(70 * MIB)]
        os.kill(pid, signal.SIGKILL)
        server.open_gate("stuck")
    wait_until(lambda: str(64 * MIB) in calls(server, "free"), "the arena to be freed")


def test_a_killed_stub_leaks_no_block_and_what_it_had_sent_stays(serve_gpu):
    server = serve_gpu({"cases": CASES, "victim": VICTIM})
    run(server, "keep_from_victim")
    with ThreadPoolExecutor() as threads:
        outcome = threads.submit(run, server, "call_victim")
        (pid,) = server.wait_at_gate("victim")
        held = value(server, "stubd_stub_gpu_pool_bytes", model="victim")
        os.kill(pid, signal.SIGKILL)
        assert "SIGKILL" in outcome.result()[1]
    assert held == 7 * MIB + 4
    wait_until(lambda: pool(server) == MIB, "all but the caller's block to be free")
    (gpu,) = wait_until(
        lambda: [
            each
            for each in stubd_json(server, "health")["servers"][0]["gpus"]
            if each["pool_used_bytes"] == MIB
        ],
        "the status board",
    )
    assert gpu["pool_bytes"] == 64 * MIB <= gpu["memory_used_bytes"] < gpu["memory_total_bytes"]
    assert "GPU 0: tensors use 1" in stubd(server, "health").stdout
    assert run(server, "let_go") == ["gpu", 2]
    wait_for_empty_pool(server)


@pytest.mark.parametrize("how", [b"raised", b"caught", b"unnoticed"])
def test_a_sticky_error_is_a_crash_and_the_stub_is_replaced(serve_gpu, how):
    server = serve_gpu({"faulty": FAULTY})
    with pytest.raises(InferenceServerException, match="met an illegal memory access on GPU 0"):
        server.infer("faulty", FAULT=np.array([how], object))
    assert server.infer("faulty", IN=[1])["OUT"].all()
    assert value(server, "stubd_stub_restarts_total", cause="cuda") == 1
    assert "an illegal memory access" in stubd(server, "crashes").stdout.replace("\n", " ")


def test_a_crash_with_gpu_inputs_is_recorded_without_holding_their_blocks(tight):
    assert "illegal memory access" in run(tight, "call_faulty")[1]
    wait_for_empty_pool(tight)


def test_an_exception_that_only_sounds_like_a_sticky_error_costs_no_stub(tight):
    tight.infer("faulty", IN=[1])
    with pytest.raises(InferenceServerException, match="RuntimeError"):
        tight.infer("faulty", RAISE=[1])
    tight.infer("faulty", IN=[1])
    assert len(set(tight.marks("faulty")[-2:])) == 1


@on_stand_in
def test_without_cupy_the_server_moves_tensors_through_the_host_and_says_why(serve_gpu):
    server = serve_gpu(BASE, STAND_IN_HIDES_CUPY="server")
    assert run(server, "too_large_an_output") == ["cpu", 1]
    assert "go through the host: a GPU's pool needs CuPy" in server.log
    with pytest.raises(InferenceServerException, match="pip install cupy-cuda12x"):
        run(server, "too_large_to_allocate")


def test_force_cpu_only_input_tensors_is_yes_or_no(serve):
    config = parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "false")
    server = serve({"m": model(config=config)}, "--exit-on-error=false")
    assert not server.is_ready("m")
    assert "FORCE_CPU_ONLY_INPUT_TENSORS" in server.log
