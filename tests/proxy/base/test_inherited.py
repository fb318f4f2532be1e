"""A server whose parent process or sandbox has left it limits, masks and odd streams."""

import os
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.faults import ask, faulty, kill
from tests.support.inside import MIB, cases, run
from tests.support.models import model, signature
from tests.support.parents import command_after, limit, start_servers_after
from tests.support.waiting import wait_until

SIZES = cases("""
    def grow(request):
        return answer(OUT=np.repeat(given(request), 8))

    def build(request):
        array = pb_utils.empty(given(request).size, np.uint8)
        array[:] = given(request)
        return answer(OUT=array)
""")
DELAYED = "max_batch_size: 4\ndynamic_batching { max_queue_delay_microseconds: 1000 }\n"


def noise(size):
    return np.random.default_rng(size).integers(0, 256, size, np.uint8)


@pytest.mark.parametrize("file_bytes", [100 << 30, 16 * MIB])
def test_large_tensors_pass_under_a_limit_on_file_size(serve, monkeypatch, file_bytes):
    start_servers_after(monkeypatch, limit("FSIZE", file_bytes))
    server = serve({"first": SIZES, "second": SIZES})
    for name in "first", "second":
        for data in noise(3000), noise(2 * MIB):
            assert np.array_equal(run(server, name, "grow", IN=data)["OUT"], np.repeat(data, 8))
            assert np.array_equal(run(server, name, "build", "http", IN=data)["OUT"], data)


def test_a_limit_on_file_size_that_is_too_low_for_a_stub_is_named(tmp_path):
    command = [*command_after(limit("FSIZE", 4096)), "serve", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "`ulimit -f` limits files to 4096 bytes" in done.stderr


def test_a_hundred_models_load_and_serve_with_1024_descriptors(serve, monkeypatch):
    start_servers_after(monkeypatch, limit("NOFILE", 1024))
    echo = model(config=signature("UINT8") + DELAYED)
    server = serve({f"m{number}": echo for number in range(100)}, seconds=110)
    data = noise(20_000)[None]
    for number in range(100):
        assert np.array_equal(server.infer(f"m{number}", IN=data)["OUT"], data)
    assert psutil.Process(server.pid).num_fds() < 950


def test_a_stubs_death_spares_the_others_on_its_lifeline(serve):
    server = serve({"first": faulty(), "second": faulty()})
    survivor = ask(server, "second")
    kill(ask(server, "first"))
    assert ask(server, "first") and ask(server, "second") == survivor


@pytest.mark.parametrize(
    "code",
    [
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
        "for each in signal.valid_signals() - {9, 19}: signal.signal(each, signal.SIG_IGN)",
        "os.close(0)",
    ],
)
def test_crashes_and_sigterm_work_whatever_signals_the_parent_left(serve, monkeypatch, code):
    start_servers_after(monkeypatch, code)
    server = serve({"plain": faulty(EXECUTE_TIMEOUT_SECONDS=1)})
    with pytest.raises(InferenceServerException, match="exited with code 3"):
        ask(server, "plain", "os_exit:3")
    with pytest.raises(InferenceServerException, match="time limit"):
        ask(server, "plain", "deadlock")
    server.wait_for_log("in deadlock")
    server.process.terminate()
    assert server.process.wait(20) == 0


def test_a_umask_does_not_lock_the_server_out_of_its_own_files(serve, monkeypatch):
    start_servers_after(monkeypatch, "os.umask(0o777)")
    server = serve({"echo": model()})
    assert {stat.S_IMODE(each.stat().st_mode) for each in server.segments()} == {0o600}


def test_output_to_a_full_non_blocking_pipe_waits_for_the_reader():
    reader, writer = os.pipe2(os.O_NONBLOCK)
    filler = os.write(writer, bytes(MIB))
    command = subprocess.Popen([*command_after(""), "--version"], stdout=writer)

    def is_writing():
        return "pipe_write" in Path(f"/proc/{command.pid}/wchan").read_text()

    wait_until(lambda: command.poll() is not None or is_writing(), "the command to write")
    assert not os.get_blocking(writer)
    os.close(writer)
    os.set_blocking(reader, True)
    with open(reader, "rb") as pipe:
        assert pipe.read()[filler:].startswith(b"stubd ")
    assert command.wait(30) == 0


def test_a_server_works_and_stops_where_holes_cannot_be_punched(serve, monkeypatch):
    start_servers_after(monkeypatch, "refuse('fallocate', errno.EOPNOTSUPP)")
    server, data = serve({"m": SIZES}), noise(MIB)
    for _ in range(2):
        assert np.array_equal(run(server, "m", "grow", IN=data)["OUT"], np.repeat(data, 8))
        kill(server.stubs()[0].pid)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(20) == 0


def test_a_missing_system_call_is_named(tmp_path):
    command = [*command_after("refuse('pidfd_open', errno.ENOSYS)"), "serve", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert done.returncode == 2 and "the system call pidfd_open is not available" in done.stderr
