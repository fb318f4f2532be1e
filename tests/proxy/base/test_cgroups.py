import pytest

from stubd.base import cgroups

V1 = {"cpu,cpuacct": "pod/box", "memory": "other", "": ""}
V2 = {"": "pod/box"}


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        (V2, {}, 16),
        (V2, {"pod/box/cpu.max": "max 100000\n"}, 16),
        (V2, {"pod/box/cpu.max": "250000 100000\n"}, 2),
        (V2, {"pod/box/cpu.max": "10000 100000\n"}, 1),
        (V2, {"pod/box/cpu.max": "6400000 100000\n"}, 16),
        (V2, {"pod/box/cpu.max": "max 100000\n", "pod/cpu.max": "150000 50000\n"}, 3),
        (V1, v1("cpu/pod/box", -1), 16),
        (V1, v1("cpu/pod/box", 400000), 4),
        (V1, v1("cpu", 400000), 4),  # as Docker mounts it
    ],
)
def test_the_usable_cores_are_the_fewest_that_the_affinity_or_a_quota_allows(
    tmp_path, monkeypatch, own, files, cores
):
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(cgroups, "CGROUPS", tmp_path)
    monkeypatch.setattr(cgroups, "own_cgroups", lambda: own)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(16)))
    assert cgroups.usable_cores() == cores
