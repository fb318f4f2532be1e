"""Both servers with a /dev/shm of their own: 64 MiB, as a container has by default."""

import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import requests
from tritonclient.utils import InferenceServerException

from tests.support import server as support
from tests.support import sidecar
from tests.support.native import build_backends, native_model, repeated, runs
from tests.support.waiting import wait_until

COUNT = 1 << 18  # a MiB of FP32
TOO_MANY = 70  # times a MiB
OPENS, GOES_ON = {"sequence_id": 1, "sequence_start": True}, {"sequence_id": 1}


class Container(NamedTuple):
    tritonserver: Path
    shm: Path

    def regions(self):
        return [each for each in self.shm.glob("stubd-segment-*") if each.stat().st_size >> 31]

    def regions_with(self, values):
        paths = self.regions()
        return sum(np.array_equal(np.fromfile(p, np.float32, len(values)), values) for p in paths)

    def fill(self):
        with (self.shm / "filler").open("wb", buffering=0) as filler, suppress(OSError):
            while True:
                filler.write(bytes(1 << 20))
        assert not os.statvfs(self.shm).f_bavail

    def make_room(self):
        (self.shm / "filler").unlink()


@pytest.fixture
def size():
    return "64m"


@pytest.fixture
def container(tritonserver, tmp_path, monkeypatch, size):
    """The servers that a test starts from here on run inside it."""
    script = f"mount -t tmpfs -o size={size} tmpfs /dev/shm && echo mounted && exec cat"
    command = ["env", "unshare", "--map-root-user", "--mount", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("cannot give servers a /dev/shm of their own")
        enter = ["nsenter", f"--target={holder.pid}", "-U", "-m", "--preserve-credentials"]
        monkeypatch.setattr(support, "STUBD", [*enter, *support.STUBD])
        launcher = tmp_path / "tritonserver"
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join([*enter, tritonserver])} "$@"\n')
        launcher.chmod(0o755)
        yield Container(launcher, Path(f"/proc/{holder.pid}/root/dev/shm"))


@pytest.fixture
def start(container, serve, make_triton, tmp_path):
    def start(files):
        backends = build_backends(tmp_path / "backends", "repeat", "tensorrt")
        flag = f"--backend-directory={backends}"
        triton = make_triton({"remote": files}, flag, program=container.tritonserver)
        return serve({}, *sidecar.sharing_upstream(triton.start())), triton

    return start


def is_right(server, times=1, count=COUNT, **options):
    values, expected = repeated(times, count)
    return np.array_equal(server.infer("remote", options=options, IN=values)["OUT"], expected)


def wait_for_regions(container, server, number, count=COUNT):
    """Until that many of a request's input and output have gone through one."""

    def has_used_them():
        assert is_right(server, count=count)
        return container.regions_with(repeated(1, count)[0]) >= number

    wait_until(has_used_them, "regions")


@pytest.mark.parametrize("backend", ["repeat", "tensorrt"])
def test_a_model_runs_once_whatever_its_output_s_size(container, start, backend):
    stubd, triton = start(native_model(backend))
    wait_for_regions(container, stubd, 1)
    before = runs(triton)
    assert is_right(stubd) and is_right(stubd, TOO_MANY)
    assert runs(triton) == before + 2


def test_a_request_of_a_sequence_runs_once_whatever_its_output_s_size(start):
    stubd, triton = start(native_model("tensorrt", sidecar.SEQUENCES))
    assert is_right(stubd, **OPENS)
    for times in 1, 1, 1, TOO_MANY:
        assert is_right(stubd, times, **GOES_ON)
    assert runs(triton) == 5


def test_an_output_that_breaks_its_fixed_dims_fails_once_and_is_not_run_again(container, start):
    stubd, triton = start(native_model(dims=COUNT))
    wait_for_regions(container, stubd, 2)
    before = runs(triton)
    with pytest.raises(InferenceServerException, match="has run, and is not run again"):
        is_right(stubd, TOO_MANY)
    assert runs(triton) == before + 1
    assert is_right(stubd, TOO_MANY)


def test_while_dev_shm_is_full_tensors_go_over_the_wire(container, start):
    stubd, triton = start(native_model("tensorrt"))
    container.fill()
    for times in 1, 1, 2, 3:
        assert is_right(stubd, times)
    assert runs(triton) == 4 and stubd.log.count("has too little room") == 1
    container.make_room()
    wait_for_regions(container, stubd, 1)


def test_regions_in_use_when_dev_shm_fills_are_not_written_beyond_their_pages(container, start):
    stubd, _ = start(native_model("tensorrt"))
    wait_for_regions(container, stubd, 1)
    container.fill()
    assert is_right(stubd, 5) and is_right(stubd) and is_right(stubd, count=3 * COUNT)


def test_concurrent_requests_that_together_exceed_dev_shm_all_succeed(start):
    stubd, _ = start(native_model("tensorrt"))
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda n: is_right(stubd, 1 + n % 3, 5 * COUNT), range(24)))


def test_many_requests_at_once_all_find_regions(container, start):
    batch = "max_batch_size: 12 dynamic_batching { max_queue_delay_microseconds: 50000000 }"
    stubd, _ = start(native_model(config=batch, dims=COUNT // 4))
    values = repeated(1, COUNT // 4)[0]

    def all_have_used_them():
        with ThreadPoolExecutor(12) as pool:
            answers = pool.map(lambda _: stubd.infer("remote", IN=values[None]), range(12))
            assert all(np.array_equal(answer["OUT"], values) for answer in answers)
        return container.regions_with(values) >= 24

    wait_until(all_have_used_them, "a region for each input and output")


def test_an_output_with_fixed_dims_comes_through_a_region(container, start):
    stubd, _ = start(native_model(dims=COUNT))
    wait_for_regions(container, stubd, 2)
    values = repeated(1, COUNT)[0]
    values[1] = -1
    for _ in range(2):
        assert np.array_equal(stubd.infer("remote", IN=values)["OUT"], values)
    assert container.regions_with(values) == 2 and "too little room" not in stubd.log


@pytest.mark.parametrize("size", ["5g"])
@pytest.mark.parametrize("dims", [-1, COUNT])
def test_with_room_for_any_size_an_output_may_grow_in_its_region(container, start, dims):
    stubd, triton = start(native_model(dims=dims))
    wait_for_regions(container, stubd, 2)
    before = runs(triton)
    assert is_right(stubd, TOO_MANY)
    assert runs(triton) == before + 1


@pytest.mark.parametrize("size", ["5g"])
def test_the_room_promised_to_a_cancelled_request_is_kept_while_it_runs(
    container, serve, make_triton
):
    triton = make_triton({"remote": sidecar.OBEDIENT}, program=container.tritonserver).start()
    stubd = serve({}, *sidecar.sharing_upstream(triton))
    wait_for_regions(container, stubd, 2)
    client, small = stubd.client("grpc"), support.tensors("grpc", IN=np.float32([1]))
    cancelled = client.async_infer("remote", small, lambda **_: None, parameters={"gate": "g"})
    triton.wait_at_gate("g")
    before = len(container.regions())
    cancelled.cancel()
    wait_until(lambda: len(container.regions()) < before, "its region to be deleted")
    with ThreadPoolExecutor(1) as pool:
        options = {"parameters": {"repeat": COUNT}}
        following = pool.submit(stubd.infer, "remote", options=options, IN=np.float32([7]))
        in_flight = 'stubd_requests_in_flight{model="remote",version="1"} 1'
        metrics = stubd.url("/metrics", "metrics")
        wait_until(lambda: in_flight in requests.get(metrics, timeout=60).text, "it to be sent")
        triton.open_gate("g")
        assert np.array_equal(following.result()["OUT"], sevens := np.full(COUNT, 7, np.float32))
    assert container.regions() and not container.regions_with(sevens)
