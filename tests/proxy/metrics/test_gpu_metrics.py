"""Triton's GPU metrics, and each instance's GPU memory."""

import re

import pytest

from tests.support.commands import stubd, stubd_json
from tests.support.gpu import MIB, gpu_model, on_stand_in
from tests.support.scraping import samples, value
from tests.support.waiting import wait_until

HOLDS_4_MIB = gpu_model("""
    def respond(request):
        kept.append(pb_utils.stack([asking("x", IN=np.ones(4 << 20, np.uint8))], "IN", device=0))
        return answer(OUT=[0])
""")


@pytest.fixture(scope="module")
def server(serve_gpu_for_module):
    server = serve_gpu_for_module({"m": HOLDS_4_MIB}, "--metrics-interval-ms=50")
    server.infer("m", IN=[1])
    wait_until(lambda: sum(values(server, "nv_gpu_memory_used_bytes")) >= 4 * MIB, "a sample")
    return server


def values(server, name):
    return [each.value for each in samples(server, name)]


def test_each_gpu_has_tritons_metrics_under_its_uuid(server):
    totals = samples(server, "nv_gpu_memory_total_bytes")
    assert totals and all(each.labels.keys() == {"gpu_uuid"} for each in totals)
    assert all(each.labels["gpu_uuid"].startswith("GPU-") for each in totals)
    assert all(0 <= each <= 1 for each in values(server, "nv_gpu_utilization"))


@on_stand_in
def test_the_units_are_tritons_and_a_missing_sensor_is_left_out(server):
    assert values(server, "nv_gpu_utilization") == [0.25, 0.25]
    assert values(server, "nv_gpu_memory_used_bytes") == [4 * MIB, 0]
    assert values(server, "nv_gpu_power_limit") == [700, 700]
    assert values(server, "nv_gpu_power_usage") == [71.5]
    joules = wait_until(
        lambda: value(server, "nv_energy_consumption", gpu_uuid="GPU-100"), "energy to be used"
    )
    assert joules < 7000, "it counts from the server's start"


@on_stand_in  # in a container, a real NVML may know processes only by the host's pids
def test_health_shows_each_instances_gpu_memory(server):
    def memory():
        (model,) = stubd_json(server, "health")["servers"][0]["models"]
        return model["instances"][0]["gpu_memory_bytes"]

    assert wait_until(memory, "the status board") == 4 * MIB
    assert re.search(r"cpu \(4\S* MiB on GPUs\)", stubd(server, "health").stdout)
    assert value(server, "stubd_stub_gpu_memory_bytes") == 4 * MIB
