import itertools
import random
from pathlib import Path

import pytest

from stubd.base.errors import ModelError, ServingError
from stubd.inference.envelope import SEQUENCE_END as END
from stubd.inference.envelope import SEQUENCE_START as START
from stubd.inference.request import Response
from stubd.scheduling.sequence import SequenceBatcher
from stubd.scheduling.slots import Filler
from tests.support.scheduling import Probe, config_of, lines_run

STATE = "state { input_name: 'S' output_name: 'NEW' data_type: TYPE_UINT8 dims: 1 }"
STRATEGIES = [
    "direct {}",
    "direct { max_queue_delay_microseconds: 9 minimum_slot_utilization: 1 }",
    "oldest { max_candidate_sequences: 3 max_queue_delay_microseconds: 9 }",
]


def make(settings, slots=2, seats=1, abandoned=lambda seat, key: None):
    config = config_of(f"max_batch_size: {slots} sequence_batching {{ {settings} }}")
    batcher = SequenceBatcher(config, Path(), abandoned, lambda: None)
    for seat in range(seats):
        batcher.set_open(seat, True)
    return batcher


def add(batcher, key, flags=0, now=0):
    batcher.add(request := Probe(now, correlation_id=key, flags=flags), now)
    return request


def run(batcher, seat=0):
    batch = batcher.take(seat, 0, False)
    batcher.finish(batch, (), 0)
    return batch


def test_an_idle_slot_below_a_busy_one_gets_a_filler():
    batcher = make("direct {}")
    add(batcher, 1, START), add(batcher, 2, START)
    run(batcher)
    request = add(batcher, 2)
    filler, real = run(batcher)
    assert (type(filler), real) == (Filler, request)


def test_a_new_sequence_of_the_same_id_does_not_jump_the_backlog():
    batcher = make("direct {}", slots=1)
    requests = [add(batcher, key, START | END) for key in (1, 2, 1)]
    assert [*run(batcher), *run(batcher), *run(batcher)] == requests


@pytest.mark.parametrize("way_back", ["put back", "rescheduled"])
def test_a_request_that_comes_back_to_a_cancelled_sequence_is_failed(way_back):
    batcher = make("iterative_sequence: true")
    first, second = add(batcher, 1, START), add(batcher, 1)
    batch = batcher.take(0, 0, False)
    second.cancel()
    batcher.withdraw(second)
    batcher.put_back(batch) if way_back == "put back" else batcher.finish(batch, [first.key], 0)
    assert [request for request, _ in batcher.expire(0)] == [first]


def test_idle_time_counts_from_an_answer_that_comes_after_its_batch():
    batcher = make(f"max_sequence_idle_microseconds: 1 {STATE}")
    request = add(batcher, 1, START)
    run(batcher)
    request.respond(Response([]))
    batcher.expire(5000)
    assert batcher.next_due_ns(5000) == 6000


class Simulation:
    """Plays the dispatcher and two stubs, whose model checks that it sees each sequence whole."""

    def __init__(self, seed, strategy, stateful):
        self.rng, self.stateful = random.Random(seed), stateful
        settings = f"{strategy} max_sequence_idle_microseconds: 60 {STATE * stateful}"
        self.batcher = make(settings, seats=2)
        self.most_at_once = 3 if "oldest" in strategy else 2
        self.now, self.requests, self.ran = 0, [], set()
        self.sent = {}  # by id: its last request
        self.staged = {0: [], 1: []}
        self.memory = {0: {}, 1: {}}  # by seat and id: the last request, and its place

    def end(self, endings):
        for request, error in endings:
            assert not request.ended
            request.fail(error)

    def add(self):
        key = self.rng.choice([1, 2, 3, 4, 5, "1", "b"])
        flags = self.rng.choice([START, START, START | END, END, 0, 0, 0, 0])
        try:
            request = add(self.batcher, key, flags, self.now)
        except ServingError:
            assert not flags & START
        else:
            request.previous, self.sent[key] = self.sent.get(key), request
            request.count = 1 if flags & START else request.previous.count + 1
            self.requests.append(request)

    def take(self, seat):
        if batch := self.batcher.take(seat, self.now, bool(self.staged[seat])):
            assert len(batch) <= 2
            self.staged[seat].append(batch)

    def recall(self, seat):
        if self.staged[seat]:
            self.batcher.put_back(self.staged[seat].pop())

    def execute(self, seat):
        if not self.staged[seat]:
            return
        batch = self.staged[seat].pop(0)
        self.batcher.finish(batch, (), self.now)
        for place, request in enumerate(batch):
            if isinstance(request, Filler):
                continue
            assert request not in self.ran
            self.ran.add(request)
            if not request.envelope.flags & START:
                previous, previous_place = self.memory[seat][request.previous]
                assert previous.envelope.correlation_id == request.envelope.correlation_id
                assert place == previous_place or self.most_at_once == 3
            self.memory[seat][request] = request, place
            if self.stateful:
                assert request.extra_inputs[-1][3] == bytes([request.count - 1])
            request.respond(Response([("NEW", "UINT8", (1, 1), bytes([request.count]))]))

    def cancel(self):
        if unfinished := [request for request in self.requests if not request.ended]:
            request = self.rng.choice(unfinished)
            is_staged = any(request in batch for each in self.staged.values() for batch in each)
            request.cancel()
            if not is_staged:
                self.end(self.batcher.withdraw(request))

    def crash(self, seat):
        while len(self.staged[seat]) > 1:
            self.recall(seat)
        self.end(self.batcher.remove_seat(seat, "killed"))
        for request in itertools.chain(*self.staged[seat]):
            request.fail(ModelError("killed"))
        self.staged[seat], self.memory[seat] = [], {}
        self.batcher.set_open(seat, True)

    def tick(self):
        self.now += self.rng.randrange(2000)
        self.end(self.batcher.expire(self.now))
        assert self.batcher.size == len(self.batcher.waiting())
        for seat in 0, 1:
            seated = {
                each.envelope.correlation_id
                for each in self.batcher.waiting()
                if self.batcher.seat_of(each) == seat
            }
            assert len(seated) <= self.most_at_once


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_under_random_use_a_model_sees_each_sequence_in_order_with_no_gap(strategy, stateful):
    for seed in range(25):
        world = Simulation(seed, strategy, stateful)
        for _ in range(400):
            seat, dice = world.rng.randrange(2), world.rng.random()
            if dice < 0.3:
                world.add()
            elif dice < 0.34:
                world.cancel()
            elif dice < 0.35:
                world.crash(seat)
            else:
                world.rng.choice([world.take, world.execute] * 3 + [world.recall])(seat)
            world.tick()
        while (due := world.batcher.next_due_ns(world.now)) or not all(
            request.ended for request in world.requests
        ):
            before = len(world.ran)
            for seat in 0, 1:
                world.take(seat)
                while world.staged[seat]:
                    world.execute(seat)
            if len(world.ran) == before:
                world.now = max(world.now, due or world.now + 10**6)
            world.tick()
            assert world.now < 10**8, "some request never ends"
        assert len(world.ran) > 20
        assert all(len(request.responses) == 1 for request in world.requests)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("way_out", ["run", "withdraw"])
def test_the_work_is_linear_in_the_length_of_the_backlog(strategy, way_out):
    def work(count):
        batcher = make(strategy)
        for request in [add(batcher, key + 1, START | END) for key in range(count)]:
            if way_out == "run":
                run(batcher)
            else:
                request.cancel()
                batcher.withdraw(request)
            batcher.expire(0), batcher.next_due_ns(0)
        assert batcher.size == 0

    assert lines_run(lambda: work(800)) < 4.4 * lines_run(lambda: work(200))
