import pytest

from stubd.base.errors import ServingError
from stubd.config.placement import place_instances


@pytest.fixture
def place(load):
    def place(text, gpu_count=0, cpu_fallback=False):
        placements = place_instances(load(text, gpu_count), gpu_count, cpu_fallback)
        return [(each.name, each.kind, each.device_id) for each in placements]

    return place


def test_a_model_without_groups_has_one_instance(place):
    assert place("") == [("m_0", "CPU", 0)]


def test_every_group_is_placed_passive_ones_too(place):
    assert place('instance_group [{count: 2}, {name: "g" kind: KIND_MODEL passive: true}]') == [
        ("m_0_0", "CPU", 0),
        ("m_0_1", "CPU", 0),
        ("g_0", "MODEL", 0),
    ]


def test_a_gpu_group_has_its_count_on_each_of_its_gpus(place):
    assert place("instance_group {count: 2 gpus: [0, 2]}", gpu_count=3) == [
        ("m_0_0", "GPU", 0),
        ("m_0_0", "GPU", 2),
        ("m_0_1", "GPU", 0),
        ("m_0_1", "GPU", 2),
    ]


def test_a_gpu_group_without_a_gpu_fails_and_names_the_flag(place):
    with pytest.raises(ServingError, match=r"no GPUs are available.*--cpu-fallback"):
        place("instance_group {kind: KIND_GPU}")


def test_the_fallback_runs_a_gpu_groups_count_on_the_cpu(place):
    assert place("instance_group {kind: KIND_GPU count: 2 gpus: [0, 1]}", cpu_fallback=True) == [
        ("m_0_0", "CPU", 0),
        ("m_0_1", "CPU", 0),
    ]


@pytest.mark.parametrize("gpu", [-1, 2])
def test_a_gpu_that_is_not_there_is_refused(place, gpu):
    with pytest.raises(ServingError, match=rf"gpu id {gpu}\. The ids here are \[0, 1\]"):
        place(f"instance_group {{gpus: {gpu}}}", gpu_count=2)
