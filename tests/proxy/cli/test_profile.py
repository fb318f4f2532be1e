import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest

from stubd.cli.profile import _request_times
from tests.support.commands import ask, line_of, stubd
from tests.support.manual import runs
from tests.support.models import model, parameter

SLOW = model(
    """
    def fetch():
        time.sleep(0.05)  # <slow>

    class TritonPythonModel:
        def initialize(self, args):
            threading.Thread(target=self.idle, daemon=True).start()

        def idle(self):
            threading.Event().wait()

        def execute(self, requests):
            fetch()
            return [answer(OUT=[1])]
    """,
    "instance_group { count: 2 kind: KIND_CPU }",
)
AWAITS = model(
    """
    import asyncio

    class TritonPythonModel:
        async def execute(self, requests):
            await asyncio.sleep(0.05)
            return [answer(OUT=[1])]
    """,
    parameter("MAX_CONCURRENT_EXECUTES", 8) + parameter("SHARE_WEIGHTS", "true"),
)


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"slow": SLOW, "awaits": AWAITS})


@contextmanager
def under_load(server, name):
    done = threading.Event()

    def load():
        while not done.is_set():
            assert ask(server, "", name).ok

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(load) for _ in range(4)]
        try:
            yield
        finally:
            done.set()
    for client in clients:
        client.result()


def profile(server, name, *words):
    with under_load(server, name):
        result = stubd(server, "profile", name, "--seconds=1", *words)
    if "not allowed to read the memory" in result.stderr:
        pytest.skip("ptrace is not allowed here")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_line_that_waits_comes_first_and_an_idle_thread_apart(server, tmp_path):
    found = json.loads(profile(server, "slow", "--json", f"--flame-graph={tmp_path / 'a.svg'}"))
    first, line = found["lines"][0], line_of(SLOW, "<slow>")
    assert (first["line"], first["source"]) == (line, "time.sleep(0.05)  # <slow>")
    assert found["other_lines"][0]["line"] == line_of(SLOW, "Event().wait()")
    assert found["instances"] == 2 and found["requests"] > 0
    assert found["request_ms"]["model"] > 25 and found["request_ms"]["queue"] > 0
    titles = [each.text for each in ElementTree.parse(tmp_path / "a.svg").findall(".//{*}title")]
    assert any(each.startswith(f"fetch (slow/1/model.py:{line})") for each in titles)


@runs("docs/faster-models.md", shown="The mean request took")
def test_the_report_has_the_parts_that_the_manual_shows(server, shown):
    printed = profile(server, "slow")
    assert "time.sleep(0.05)" in printed
    for words in "The mean request took", "waiting for an instance", "were in execute for":
        assert words in printed and words in shown


def test_time_in_await_is_counted_when_calls_overlap_and_a_parent_is_no_instance(server):
    assert ask(server, "", "awaits").ok
    printed = profile(server, "awaits")
    assert "in await" in printed and "1 instance used" in printed


def test_the_wait_of_abandoned_requests_is_not_blamed_on_the_server():
    ms = 10**6
    after = {
        "success": (10, 510 * ms),
        "fail": (90, 9000 * ms),
        "abandoned": (90, 9000 * ms),
        "queue": (10, 200 * ms),
        "compute_infer": (10, 300 * ms),
    }
    assert _request_times(dict.fromkeys(after, (0, 0)), after) == {
        "requests": 10,
        "abandoned": 90,
        "request_ms": {"queue": 20, "model": 30, "server": 1},
    }
