import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import (
    ask,
    crash,
    crash_model,
    instances,
    on_terminal,
    run_stubd,
    stopped,
    stubd,
    stubd_json,
)
from tests.support.models import model, parameter
from tests.support.server import STUBD
from tests.support.waiting import wait_until

HOLDS = """
class TritonPythonModel:
    def execute(self, requests):
        hold("execute")
        return [answer(OUT=[1]) for _ in requests]
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    spare = model(config=parameter("SPARE_INSTANCES", 1))
    holds = model(HOLDS, parameter("STALL_SECONDS", 0))
    return serve_for_module({"crash": crash_model(), "holds": holds, "spared": spare})


def test_a_healthy_server_exits_0_and_lists_its_real_stubs(server):
    result = stubd(server, "health", "--json")
    (health,) = json.loads(result.stdout)["servers"]
    assert (result.returncode, health["pid"], health["state"]) == (0, server.pid, "healthy")
    rows = [(row, each) for row in health["models"] for each in row["instances"]]
    assert {each["pid"] for _, each in rows} == {stub.pid for stub in server.stubs()}
    assert [(row["name"], row["version"], each["state"], each["device"]) for row, each in rows] == [
        ("crash", "1", "ready", "cpu"),
        ("holds", "1", "ready", "cpu"),
        ("spared", "1", "ready", "cpu"),
        ("spared", "1", "spare", "cpu"),
    ]


def test_a_busy_instance_is_healthy_and_shows_its_queue(server):
    def holds():
        return stubd_json(server, "health")["servers"][0]["models"][1]

    with ThreadPoolExecutor() as pool:
        try:
            for _ in range(3):
                pool.submit(ask, server, "", "holds")
            server.wait_at_gate("execute")
            wait_until(lambda: holds()["queue_depth"] == 2, "two requests to queue")
            assert holds()["instances"][0]["state"] == "executing"
            assert stubd(server, "health").returncode == 0
        finally:
            server.open_gate("execute")
    assert instances(server, "holds")[0]["requests"] == 3


def test_a_crash_shows_as_a_restart_with_its_id_and_the_new_pid(server):
    (before,) = instances(server, "crash")
    crash_id = crash(server)
    pid = ask(server, "fine").json()["outputs"][0]["data"][0]
    (after,) = instances(server, "crash")
    assert (after["pid"], after["state"]) == (pid, "ready")
    assert (after["restarts"], after["last_crash"]["id"]) == (before["restarts"] + 1, crash_id)


@pytest.mark.parametrize("columns", [40, 60, 160])
def test_the_table_fits_the_terminal_and_loses_nothing(server, columns):
    lines = on_terminal(server, columns, "health")
    assert max(map(len, lines)) <= columns
    for stub in server.stubs():
        assert str(stub.pid) in " ".join(lines).split()


def test_a_pipe_gets_one_plain_line_for_each_instance(server):
    shown = stubd(server, "health").stdout
    assert "\x1b" not in shown
    rows = [line.split() for line in shown.splitlines() if line.startswith("spared:1")]
    assert [(row[2], row[5], row[-1]) for row in rows] == [
        ("ready", "cpu", "0"),
        ("spare", "cpu", "0"),
    ]


def test_watch_prints_again_and_ends_quietly_when_its_reader_leaves(server):
    command = [*STUBD, "health", "--watch", "--json", f"--pid={server.pid}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        first, second = (json.loads(watch.stdout.readline())["servers"][0] for _ in range(2))
        watch.stdout.close()
        assert second["uptime_seconds"] > first["uptime_seconds"]
        assert (watch.stderr.read(), watch.wait()) == (b"", 141)


@pytest.mark.parametrize("words", [["--help"], ["health"]])
def test_the_command_starts_without_the_heavy_libraries(server, words):
    command = [sys.executable, "-X", "importtime", "-m", "stubd", *words, f"--pid={server.pid}"]
    report = subprocess.run(command, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "stubd.cli.main" in imported
    assert not imported & {"numpy", "google.protobuf", "uvloop", "grpc"}


def test_a_stopped_stub_makes_the_server_degraded(server):
    with stopped(instances(server, "holds")[0]["pid"]):
        result = stubd(server, "health")
    assert result.returncode == 1
    assert "is degraded" in result.stdout and " stopped " in result.stdout


def test_a_stopped_proxy_is_called_hung_and_its_dead_stub_dead(serve):
    server = serve({"echo": model()})
    (instance,) = instances(server, "echo")
    with stopped(server.pid):
        assert instances(server, "echo")[0]["state"] == "ready"
        os.kill(instance["pid"], signal.SIGKILL)
        (health,) = stubd_json(server, "health")["servers"]
        table = stubd(server, "health")
        refusal = stubd(server, "restart", "echo")
    assert (health["state"], health["models"][0]["state"]) == ("hung", "unavailable")
    assert health["models"][0]["instances"][0]["state"] == "dead"
    assert table.returncode == 1 and f"kill -CONT {server.pid}" in table.stdout
    assert refusal.returncode == 2 and "is hung" in refusal.stderr


def test_a_proxy_whose_loop_is_blocked_is_called_hung(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal, time\n"
        "def block(*_):\n"
        "    open(os.environ['TEST_SCRATCH'] + '/at-loop', 'w').write('0')\n"
        "    while not os.path.exists(os.environ['TEST_SCRATCH'] + '/loop'): time.sleep(0.01)\n"
        "signal.signal(signal.SIGUSR1, block)\n"
    )
    server = serve({}, env={"PYTHONPATH": str(tmp_path)})
    os.kill(server.pid, signal.SIGUSR1)
    server.wait_at_gate("loop")
    result = stubd(server, "health")
    server.open_gate("loop")
    assert result.returncode == 1 and "has not run its event loop" in result.stdout
    wait_until(lambda: stubd(server, "health").returncode == 0, "it to be healthy again")


def test_a_stub_that_is_starting_again_is_not_called_ready(serve):
    code = """
    class TritonPythonModel:
        def initialize(self, args):
            if (SCRATCH / "died").exists():
                hold("initialize")

        def execute(self, requests):
            mark("died")
            os._exit(0)
    """
    server = serve({"exits": model(code)})
    crash(server, model="exits")
    (pid,) = server.wait_at_gate("initialize")
    (instance,) = instances(server, "exits")
    assert (instance["state"], instance["pid"]) == ("restarting", pid)
    assert stubd(server, "health").returncode == 1
    server.open_gate("initialize")
    wait_until(lambda: stubd(server, "health").returncode == 0, "it to be healthy again")


def test_a_model_that_failed_to_load_is_shown_with_its_reason_as_text(serve):
    broken = model('raise ValueError("[red]no \\x1b[2J weights")')
    result = stubd(serve({"broken": broken}, "--exit-on-error=false"), "health")
    assert result.returncode == 1
    assert "ValueError: [red]no \\x1b[2J weights" in result.stdout


def test_a_killed_server_is_no_server_though_its_segments_remain(serve):
    server = serve({})
    server.process.kill()
    server.process.wait()
    result = stubd(server, "health", "--json")
    assert (result.returncode, json.loads(result.stdout)) == (2, {"servers": []})
    assert f"no stubd server of this user has pid {server.pid}" in result.stderr


def test_a_misspelt_flag_or_a_stray_word_is_named():
    assert "Did you mean --watch?" in run_stubd("health", "--wach").stderr
    assert "argument 'echo'. See stubd health --help" in run_stubd("health", "echo").stderr
