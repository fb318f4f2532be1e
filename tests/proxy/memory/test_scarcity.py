"""A server that runs out of memory, /dev/shm or descriptors. Each limit binds that server alone."""

import os
import resource
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import server as support
from tests.support.faults import Stream, ask, faulty
from tests.support.waiting import wait_until

MEMORY_BYTES = 400 << 20


@pytest.fixture
def memory_cgroup():
    """A child of this process's own cgroup, with a memory limit and no swap."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    if "memory" in paths:
        parent = f"/sys/fs/cgroup/memory{paths['memory']}"
        limit, swap = "memory.limit_in_bytes", "memory.swappiness"
    else:
        parent, limit, swap = f"/sys/fs/cgroup{paths['']}", "memory.max", "memory.swap.max"
    cgroup = Path(parent, f"stubd-test-{os.getpid()}")
    try:
        cgroup.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        if not (cgroup / limit).exists():
            pytest.skip("the memory controller is not delegated to this cgroup's children")
        (cgroup / limit).write_text(str(MEMORY_BYTES))
        with suppress(OSError):  # the kernel may have no swap
            (cgroup / swap).write_text("0")
        yield cgroup
    finally:
        wait_until(lambda: not (cgroup / "cgroup.procs").read_text(), "the cgroup to empty")
        cgroup.rmdir()


def test_the_oom_killer_takes_the_stub_and_is_named(memory_cgroup, serve, monkeypatch):
    join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(memory_cgroup / "cgroup.procs")]
    monkeypatch.setattr(support, "STUBD", [*join, *support.STUBD])
    server = serve({"greedy": faulty()})
    with Stream(server) as stream:
        fatal, queued = stream.send("greedy", "devour"), stream.send("greedy")
        stream.finish()
    assert "ran out of memory" in stream.error(fatal)
    assert not stream.error(queued)
    with pytest.raises(InferenceServerException, match="SIGKILL, sent from outside"):
        ask(server, "greedy", "kill")


def test_a_full_dev_shm_fails_the_load_with_the_cause(serve, monkeypatch):
    mount = 'mount -t tmpfs -o size=500k tmpfs /dev/shm && exec "$@"'  # room for one stub
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    trial = subprocess.run(["env", *private, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"cannot give a server a /dev/shm of its own: {trial.stderr}")
    monkeypatch.setattr(support, "STUBD", [*private, *support.STUBD])
    flags = "--model-control-mode=explicit", "--load-model=first"
    server = serve({"first": faulty(), "second": faulty()}, *flags)
    with pytest.raises(InferenceServerException, match=r"No space left on device.*/dev/shm"):
        server.client("grpc").load_model("second")
    assert ask(server, "first")


@contextmanager
def no_descriptors(server):
    proxy = psutil.Process(server.pid)
    limits = proxy.rlimit(resource.RLIMIT_NOFILE)
    proxy.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        proxy.rlimit(resource.RLIMIT_NOFILE, limits)


def test_with_no_descriptor_left_requests_still_end_and_the_model_recovers(serve):
    server = serve({"plain": faulty(EXECUTE_TIMEOUT_SECONDS=1)})
    with Stream(server) as stream:
        assert not stream.error(stream.send("plain"))
        with no_descriptors(server):
            stuck, queued = stream.send("plain", "deadlock"), stream.send("plain")
            assert "time limit" in stream.error(stuck)
            assert "file descriptors" in stream.error(queued)
    wait_until(lambda: server.is_ready("plain"), "the model to recover")
    assert ask(server, "plain")
