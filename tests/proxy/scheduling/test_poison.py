"""A request that crashes its model, sent again and again beside innocent ones."""

import pytest

from stubd.base.errors import ModelError, ServingError, StubDied
from stubd.inference.request import Request, Response
from stubd.scheduling.quarantine import Quarantine
from tests.support.faults import Stream, ask, faulty

SECOND = 10**9
BATCHES = "dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 2000 }\n"


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"plain": faulty(), "batched": faulty(BATCHES)})


@pytest.mark.parametrize("name", ["plain", "batched"])
def test_repeated_poison_fails_nobody_else_and_lets_them_go_first(server, name):
    with Stream(server) as stream:
        assert "SIGSEGV" in stream.error(stream.send(name, "segfault"))
        stream.send(name, f"hold:{name}")
        server.wait_at_gate(name)
        scripts = ["segfault", "ok:1", "segfault", "ok:2", "ok:3", "segfault", "ok:4"]
        requests = [stream.send(name, script) for script in scripts]
        stream.wait_until_accepted()
        server.open_gate(name)
        stream.finish()
    for script, request in zip(scripts, requests, strict=True):
        assert ("SIGSEGV" in stream.error(request)) == (script == "segfault")
        assert bool(stream.pids(request)) == (script != "segfault")
    assert server.marks(f"ran-{name}")[-2:] == ["segfault"] * 2


def test_poison_that_gives_way_still_gets_its_ending_when_the_others_fall_silent(server):
    with Stream(server) as stream:
        for _ in range(3):
            ask(server, "plain")
            assert "SIGABRT" in stream.error(stream.send("plain", "abort"))


def test_a_bystander_of_a_fatal_batch_is_served_when_it_asks_again(server):
    with Stream(server) as stream:
        errors = []
        for gate in "first", "second":
            stream.send("batched", f"hold:{gate}")
            server.wait_at_gate(gate)
            pair = [stream.send("batched", script) for script in ("kill", "ok:bystander")]
            stream.wait_until_accepted()
            server.open_gate(gate)
            errors.append(["SIGKILL" in stream.error(each) for each in pair])
    assert errors == [[True, True], [True, False]]
    assert stream.pids(pair[1])


class Asked(Request):
    def __init__(self, data):
        super().__init__()
        self.inputs = [("IN", "UINT8", (len(data),), data)]

    def deliver(self, response):
        pass


def after_crashes(count, restart_seconds):
    """The last stub was seated at 1000 s, and the poison waits."""
    quarantine = Quarantine()
    for _ in range(count):
        quarantine.accuse([Asked(b"poison")], (1000 - restart_seconds) * SECOND)
    quarantine.postpone(1000 * SECOND)
    assert quarantine.detain(Asked(b"poison"), 1000 * SECOND)
    return quarantine


def test_repeated_poison_does_not_slip_in_between_the_requests_of_others():
    quarantine = after_crashes(2, restart_seconds=10)
    assert not quarantine.detain(Asked(b"innocent"), 1000 * SECOND)
    assert not quarantine.take(1039 * SECOND, others_wait=False)
    assert quarantine.take(1040 * SECOND, others_wait=True)


def test_a_suspect_does_not_wait_when_nobody_else_asks():
    assert after_crashes(2, restart_seconds=10).take(1000 * SECOND, others_wait=False)


def test_a_first_retry_takes_the_first_gap():
    quarantine = after_crashes(1, restart_seconds=10)
    quarantine.detain(Asked(b"innocent"), 1000 * SECOND)
    assert not quarantine.take(1000 * SECOND, others_wait=True)
    assert quarantine.take(1000 * SECOND, others_wait=False)


@pytest.mark.parametrize(
    ("error", "is_cleared"),
    [
        (None, True),
        (ModelError("raised"), True),
        (StubDied("died"), False),
        (ServingError("cancelled"), False),
    ],
)
def test_a_suspect_is_cleared_when_the_model_lives_through_it(error, is_cleared):
    quarantine = after_crashes(1, restart_seconds=1)
    [suspect] = quarantine.take(1000 * SECOND, others_wait=False)
    suspect.respond(Response(None, error))
    assert quarantine.detain(Asked(b"poison"), 1001 * SECOND) != is_cleared
