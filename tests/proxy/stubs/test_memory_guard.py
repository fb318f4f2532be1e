"""Keeping the kernel's out-of-memory killer away from the proxy."""

import sys
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from tests.support import server as support
from tests.support.faults import ask, faulty, in_background
from tests.support.inside import MIB
from tests.support.parents import start_servers_after

LIMIT = 4096 * MIB
IN_FOLDER = """
import pathlib, sys
from stubd.cli.main import main
from stubd.base import cgroups

cgroups.CGROUPS = pathlib.Path(sys.argv.pop(1))
cgroups.own_cgroups = lambda: {"": "pod/container"}
main()
"""


def score(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


@pytest.mark.parametrize("inherited", [969, 1000])
def test_a_stubs_oom_score_is_above_the_proxys(serve, monkeypatch, inherited):
    if score("self") == 1000:
        pytest.skip("there is no higher score, and lowering one needs a privilege")
    write = f"os.write(os.open('/proc/self/oom_score_adj', os.O_WRONLY), b'{inherited}')"
    start_servers_after(monkeypatch, write)
    server = serve({"plain": faulty()})
    assert score(ask(server, "plain")) > score(server.pid)


def write(cgroup, name, value):
    (cgroup / "draft").write_text(f"{value}\n")
    (cgroup / "draft").rename(cgroup / name)


def fill(cgroup, *, cached):
    write(cgroup, "memory.stat", f"anon {LIMIT - cached}\nactive_file 0\ninactive_file {cached}")
    write(cgroup, "memory.current", LIMIT)


@pytest.fixture(params=["pod/container", "pod"])
def cgroup(request, tmp_path, monkeypatch):
    """The files of a full cgroup, half of it page cache, in whose OOM the container dies whole."""
    (tmp_path / "pod/container").mkdir(parents=True)
    write(tmp_path / "pod/container", "memory.oom.group", 1)
    write(tmp_path / "pod/container", "memory.max", "max")
    write(tmp_path / request.param, "memory.max", LIMIT)
    fill(tmp_path / request.param, cached=LIMIT // 2)
    monkeypatch.setattr(support, "STUBD", [sys.executable, "-c", IN_FOLDER, str(tmp_path)])
    return tmp_path / request.param


def test_the_largest_stub_is_replaced_before_the_whole_cgroup_would_be_killed(cgroup, serve):
    server = serve({"small": faulty(), "large": faulty()})
    greedy = in_background(ask, server, "large", "leak:100,hold:full")
    [large] = server.wait_at_gate("full")
    assert "out of memory" not in server.log
    fill(cgroup, cached=0)
    with pytest.raises(InferenceServerException, match=r"about to run out of memory.*4096 MiB"):
        greedy.result(30)
    fill(cgroup, cached=LIMIT // 2)
    assert server.log.split("about to run out")[0].endswith(
        f"(pid {large}) was killed because the container was "
    )
    assert ask(server, "large") != large
