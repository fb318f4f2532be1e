"""One run of a real two-node cluster, judged from several sides."""

import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.embedded import MIRROR, Scratch
from tests.support.installs import ROOT, Fence, install_stubd
from tests.support.manual import block, runs
from tests.support.models import model, write_models

pytestmark = pytest.mark.timeout(600)

PAGE = "docs/deployment.md"
SNIPPETS = {"commands": "serve run", "program": "Stubd.options"}
WHOAMI = """
    class TritonPythonModel:
        def execute(self, requests):
            time.sleep(0.01)  # so that the kill finds requests under way
            node = np.array(os.environ["RAY_RAYLET_PID"], object)
            who = {"REPLICA": os.getppid(), "STUB": os.getpid(), "NODE": node}
            return [answer(OUT=given(request), **who) for request in requests]

        def finalize(self):
            mark("finalized")
"""


@pytest.fixture(scope="module")
def dead_end():
    """A port of ours on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(scope="module")
def seen(tmp_path_factory, dead_end):
    folder = tmp_path_factory.mktemp("ray")
    python = install_stubd(folder / "venv", extra="ray")
    write_models(folder / "models", {"mirror": MIRROR, "whoami": model(WHOAMI)})
    for name in "add_sub", "countdown", "echo":
        shutil.copytree(ROOT / "models" / name, folder / "models" / name)
    fence = Fence(folder)
    # Without this file, Ray asks the clouds' metadata services where it is, usage stats or not.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = fence.env | {
        "PATH": f"{python.parent}{os.pathsep}{fence.env['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": dead_end,  # it reports even that they are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        "TEST_SCRATCH": str(folder),
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for name, words in SNIPPETS.items():
        text = block(PAGE, words).text.replace("/srv/models", str(folder / "models"))
        (folder / name).write_text(text.replace("localhost:8000", f"127.0.0.1:{port}"))
    driver, report, log = Path(__file__).with_name("ray_driver.py"), folder / "seen", folder / "log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [python, driver, str(port), report],
            cwd=folder,
            env=env,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert process.wait(400) == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    fence.check()
    return json.loads(report.read_text()) | {"finalized": Scratch(folder).marks("finalized")}


@runs(PAGE, **SNIPPETS)
def test_the_commands_and_the_program_of_the_manual_work(seen, commands, program):
    """The driver has run both."""
    assert json.loads(seen["commands"])["outputs"]["OUTPUT0"] == [[2, 3, 4, 5]]
    assert seen["program"] == "[3]\n[2]\n[1]\n"


def test_a_handle_carries_arrays_streams_and_errors(seen):
    assert seen["array"] == ["Result", 1, True]
    assert seen["stream"] == [3, 2, 1]
    assert "unknown model: 'nothing'" in seen["unknown"]


def test_http_carries_json_and_gives_each_error_its_status(seen):
    outputs = {"X": [[1, 2]], "T": ["é"], "S": "a"}
    assert seen["http"] == [200, {"outputs": outputs, "parameters": {}}]
    assert seen["http_errors"] == [404, 400, 400, 400, 400]


def test_sequences_are_refused(seen):
    assert ["sequences are not served on Ray" in each for each in seen["sequences"]] == [True, True]


def test_both_nodes_serve(seen):
    assert seen["nodes"] == 2


def test_a_killed_replica_costs_only_the_requests_it_had_and_is_replaced(seen):
    assert seen["wrong"] == seen["failures_before"] == seen["failures_after"] == []
    assert set(seen["failures"]) <= {"ActorDiedError", "ActorUnavailableError"}
    assert len(seen["failures"]) <= seen["callers"]


def test_a_killed_replica_takes_its_stubs_along(seen):
    assert not seen["stub_outlived_replica"]


def test_shutting_down_runs_finalize_in_each_replica(seen):
    assert len(seen["finalized"]) == 4  # two of `serve run`, and the program's two
