"""A parcel of requests to a quick model behaves as those requests do one by one.

The tests run a core in this process and play its front end, so they choose what a parcel holds.
"""

import asyncio
import os
import select
import signal
from contextlib import asynccontextmanager

import msgpack
import numpy as np
import pytest

from stubd.base.settings import Settings
from stubd.inference.parcel import Parcel
from stubd.inference.request import Request
from stubd.server.core import Core
from tests.support.models import model, signature, write_models
from tests.support.waiting import wait_until

# The first number of a request says what to do with it.
ANSWER, FAIL, CRASH, CALL, SEND, LARGE, HOLD = range(7)
CODE = f"""
class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        numbers = given(request)
        action = numbers.flat[0]
        if action == {FAIL}:
            raise ValueError("as asked")
        if action == {CRASH}:
            os.kill(os.getpid(), signal.SIGKILL)
        if action == {CALL}:
            call = pb_utils.InferenceRequest(
                model_name="echo", inputs=request.inputs(), requested_output_names=["OUT"]
            )
            return pb_utils.InferenceResponse(call.exec().output_tensors())
        if action == {SEND}:
            final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            return request.get_response_sender().send(answer(OUT=numbers), final)
        if action == {LARGE}:
            return answer(OUT=np.tile(numbers, 10_000))
        if action == {HOLD}:
            hold("held")
        return answer(OUT=numbers)
"""
CONFIG = signature("INT32")
MODELS = {
    "quick": model(CODE, CONFIG),
    "echo": model(config=CONFIG),
    "batches": model(CODE, CONFIG + "max_batch_size: 4 dynamic_batching {}"),
}


class Member(Request):
    def deliver(self, response):
        outputs = response.outputs
        self.parcel.note(self.index, response.error or bytes(outputs[0][3]))


class Numbered(Parcel):
    """Request `i` has the input `[action, i]`. `outcomes[i]` is the output's `i`, or an error."""

    def __init__(self, model, actions):
        self.revision, self.rows, self.keeps_order = model.info.revision, 1, True
        shape = (1, 2) if model.signature.max_rows else (2,)
        self.members = [Member() for _ in actions]
        for index, (member, action) in enumerate(zip(self.members, actions, strict=True)):
            member.parcel, member.index = self, index
            member.inputs = [("IN", "INT32", shape, np.int32([action, index]).tobytes())]
        self.keys = [member.key for member in self.members]
        self.records = [
            msgpack.packb(each.as_record(each.key, each.inputs)) for each in self.members
        ]
        self.outcomes, self.held, self.holder, self.passed = {}, 0, None, 0

    def note(self, index, outcome):
        assert index not in self.outcomes
        is_data = isinstance(outcome, bytes)
        self.outcomes[index] = np.frombuffer(outcome, np.int32)[1] if is_data else outcome.message

    def request(self, index):
        return self.members[index]

    def note_holder(self, holder, requests):
        self.holder, self.held = holder, self.held + requests

    def pass_on(self, results):
        for packed in results:
            for key, outputs, *_ in msgpack.unpackb(packed)[1]:
                self.note(self.keys.index(key), outputs[0][3])
                self.passed += 1


async def until(condition):
    async def poll():
        while not condition():
            await asyncio.sleep(0.002)

    await asyncio.wait_for(poll(), 30)


@asynccontextmanager
async def core_in(folder, name):
    write_models(folder / "models", {each: MODELS[each] for each in {name, "echo"}})
    core = Core(Settings(model_repository=[folder / "models"]))
    try:
        assert await core.repository.start()
        yield core, core.repository.find(name)
    finally:
        await core.repository.stop()
        core.close()


def send(core, model, actions):
    """Sends a parcel as if the model had proven quick, which on a busy machine it may not."""
    for stub in model.stubs:
        stub.batch_ns = 0
        stub.on_express_done(0)
    parcel = Numbered(model, actions)
    parcel.taken = core.gateway.submit_parcel(parcel, model.name, "")
    for member in parcel.members[parcel.taken :]:
        core.gateway.submit(member, model.name)
    return parcel


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_SCRATCH", str(tmp_path))

    def run(name, actions, meanwhile=None):
        async def main():
            async with core_in(tmp_path, name) as (core, model):
                parcel = send(core, model, actions)
                assert parcel.taken == len(actions) - len(actions) % parcel.batch_size
                if meanwhile is not None:
                    await meanwhile(parcel, model)
                await until(lambda: len(parcel.outcomes) == len(actions))
                assert (model.in_flight, parcel.held) == (0, 0)
                outcomes = [parcel.outcomes[index] for index in range(len(actions))]
                return outcomes, model.statistics.as_dict()

        return asyncio.run(main())

    return run


def counts(statistics):
    each = statistics["inference_stats"]
    return each["success"]["count"], each["fail"]["count"], statistics["execution_count"]


def test_every_request_is_answered_and_counted(run):
    outcomes, statistics = run("quick", [ANSWER] * 40)
    assert outcomes == list(range(40))
    assert counts(statistics) == (40, 0, 40)
    each = statistics["inference_stats"]
    assert 0 < each["compute_infer"]["ns"] + each["queue"]["ns"] <= each["success"]["ns"]


def test_full_batches_take_the_lane_and_the_rest_is_queued(run):
    outcomes, statistics = run("batches", [ANSWER] * 10)
    assert outcomes == list(range(10))
    sizes = {row["batch_size"]: row["compute_infer"]["count"] for row in statistics["batch_stats"]}
    assert sizes == {4: 2, 2: 1}


def test_a_streams_parcel_does_not_pass_the_requests_that_are_queued(tmp_path):
    async def main():
        async with core_in(tmp_path, "batches") as (core, model):
            assert [send(core, model, [ANSWER] * 6).taken for _ in range(2)] == [4, 0]

    asyncio.run(main())


@pytest.mark.parametrize("action", [CALL, SEND, LARGE])
def test_a_request_may_do_whatever_any_other_may(run, action):
    outcomes, statistics = run("quick", [ANSWER, ANSWER, action, ANSWER, ANSWER])
    assert outcomes == list(range(5))
    assert counts(statistics)[:2] == (5, 0)


@pytest.mark.parametrize(("action", "words"), [(FAIL, "as asked"), (CRASH, "SIGKILL")])
def test_a_failure_costs_only_the_request_that_was_running(run, action, words):
    outcomes, statistics = run("quick", [ANSWER] * 3 + [action] + [ANSWER] * 3)
    assert words in outcomes.pop(3)
    assert outcomes == [0, 1, 2, 4, 5, 6]
    assert counts(statistics)[:2] == (6, 1)


def test_answers_do_not_wait_for_a_later_request_that_turns_out_slow(run, tmp_path):
    async def meanwhile(parcel, model):
        await until(lambda: len(parcel.outcomes) == 3 and model.dispatcher.queue_depth == 2)
        (tmp_path / "held").touch()

    outcomes, _ = run("quick", [ANSWER] * 3 + [HOLD] + [ANSWER] * 2, meanwhile)
    assert outcomes == list(range(6))


def test_one_request_of_a_parcel_can_be_cancelled(run):
    async def meanwhile(parcel, model):
        parcel.holder.unpack()
        parcel.members[1].cancel()

    outcomes, statistics = run("quick", [ANSWER] * 3, meanwhile)
    assert outcomes == [0, "Request was cancelled", 2]
    assert counts(statistics)[:2] == (2, 1)


def test_a_stub_that_dies_before_it_starts_a_parcel_costs_nothing(run):
    async def meanwhile(parcel, model):
        (stub,) = model.stubs
        os.kill(stub.process.pid, signal.SIGKILL)
        os.waitid(os.P_PID, stub.process.pid, os.WEXITED | os.WNOWAIT)

    outcomes, _ = run("quick", [ANSWER] * 5, meanwhile)
    assert outcomes == list(range(5))


def test_another_message_to_the_stub_does_not_send_a_parcel_without_its_tickets(run):
    async def meanwhile(parcel, model):
        (stub,) = model.stubs
        stub.set_verbose()
        stub.link.flush()
        select.select([stub.link.channel.reader.filled], [], [], 0.2)  # the dispatcher is late

    outcomes, _ = run("quick", [ANSWER], meanwhile)
    assert outcomes == [0]


@pytest.mark.parametrize("action", [FAIL, SEND, LARGE])
def test_one_stubs_answers_keep_their_order(run, action, tmp_path):
    async def meanwhile(parcel, model):
        (stub,) = model.stubs
        stub.flush()
        wait_until((tmp_path / "at-held").exists, "all answers to be there for one read")
        (tmp_path / "held").touch()
        await until(lambda: len(parcel.outcomes) == 4)
        assert list(parcel.outcomes) == [0, 1, 2, 3]

    run("quick", [ANSWER, action, ANSWER, HOLD], meanwhile)


def test_health_counts_the_requests_of_a_parcel(run):
    async def meanwhile(parcel, model):
        status = model.status()
        assert status.instances[0].open_requests == 3

    run("quick", [ANSWER] * 3, meanwhile)
