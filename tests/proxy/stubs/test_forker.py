"""The template process that stubs are forked from."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stubd.base.errors import StubDied
from stubd.environments.choice import Environment
from stubd.stubs import forker
from tests.support.models import model
from tests.support.scraping import page
from tests.support.waiting import wait_until

STOPS_ONCE = """
import os, signal
if os.path.exists(order := os.path.join(os.path.dirname(__file__), "stop")):
    os.remove(order)
    os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_template_whose_idle_time_ends_as_it_is_wanted_stays_for_that_stub(monkeypatch):
    monkeypatch.setattr(forker, "_IDLE_SECONDS", 0)

    async def scenario():
        forkers, environment = forker.Forkers(), Environment(sys.executable, dict(os.environ), "")
        try:
            first = await forkers.ready_for(environment)  # its time ends in the loop's next turn
            assert await forkers.ready_for(environment) is first
            while not first.is_closed:
                await asyncio.sleep(0.01)
        finally:
            forkers.close()

    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_a_template_that_cannot_start_is_reported_with_its_last_words(tmp_path):
    (tmp_path / "numpy.py").write_text("raise ImportError('no good')")
    environment = Environment(sys.executable, {"PYTHONPATH": str(tmp_path)}, "")
    with pytest.raises(StubDied, match="starts stubs has failed: ImportError: no good"):
        asyncio.run(forker.Forkers().ready_for(environment))


def test_a_template_that_is_killed_as_it_starts_fails_no_waiting_request(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STOPS_ONCE)
    server = serve({"echo": model()}, env={"PYTHONPATH": str(tmp_path)})
    (stub,) = server.stubs()
    proxy = psutil.Process(server.pid)
    wait_until(lambda: len(proxy.children()) == 1, "the first template to go")
    (tmp_path / "stop").touch()
    stub.kill()

    def stopped():
        return [each for each in proxy.children() if each.status() == psutil.STATUS_STOPPED]

    def queued():
        return 'stubd_queue_depth{model="echo",version="1"} 1' in page(server)

    (template,) = wait_until(stopped, "the next template")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.infer, "echo", IN=[7])
        try:
            wait_until(queued, "the request to wait")
        finally:
            template.kill()
    assert answer.result()["OUT"] == 7
