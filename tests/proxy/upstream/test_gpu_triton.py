"""GPU tensors to a real Triton. It cannot open the stand-in's handles, and can a real GPU's."""

from pathlib import Path

import numpy as np
import pytest

from tests.support import sidecar
from tests.support.gpu import ENV, IS_REAL, calls, gpu_cases, on_stand_in, run
from tests.support.models import model, signature
from tests.support.waiting import wait_until

DETOUR = "tensors on GPU 0 go to the upstream Triton through the host"
CASES = gpu_cases("""
    def round_trip(request):
        options = {"preferred_memory": pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_GPU)}
        return seen(output(calling("remote", options, IN=ones()).exec()))
""")


@pytest.fixture
def triton(make_triton):
    return make_triton({"remote": model(config=sidecar.CPU + signature(dims=1 << 18))}).start()


@pytest.fixture
def stubd(serve, triton):
    return serve({"cases": CASES}, *sidecar.sharing_upstream(triton), env=ENV)


def cuda_regions(triton):
    return triton.get("/v2/cudasharedmemory/status").json()


def make_round_trips(stubd, until, what):
    def is_done():
        assert run(stubd, "round_trip") == ["gpu", 1]
        return until()

    wait_until(is_done, what)


@on_stand_in
def test_a_triton_that_cannot_open_a_handle_gets_system_shared_memory(stubd, triton):
    def has_gone_both_ways():
        starts = [np.fromfile(Path("/dev/shm", name), np.float32, 1) for name in triton.regions()]
        return DETOUR in stubd.log and sum(start[0] == 1 for start in starts) >= 2

    make_round_trips(stubd, has_gone_both_ways, "the host's regions to be used")
    assert stubd.log.count(DETOUR) == 1 and "over the wire" not in stubd.log
    assert not cuda_regions(triton) and stubd.marks("cuda-violations") == []
    made, freed = (calls(stubd, kind).count(str(2 << 20)) for kind in ("malloc", "free"))
    assert made == freed > 0


@pytest.mark.skipif(not IS_REAL, reason="needs a GPU: make test-gpu")
def test_triton_reads_and_writes_cuda_regions(stubd, triton):
    make_round_trips(stubd, lambda: len(cuda_regions(triton)) >= 2, "two CUDA regions")
    assert [run(stubd, "round_trip") for _ in range(3)] == [["gpu", 1]] * 3
    assert DETOUR not in stubd.log
    stubd.stop()
    assert not cuda_regions(triton)
