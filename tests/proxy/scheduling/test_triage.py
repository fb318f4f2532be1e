"""Deadlines under overload, with the clock as a number."""

import heapq
import random

import pytest

from stubd.scheduling.dynamic import DynamicBatcher
from stubd.scheduling.triage import Capacity, Triage
from tests.support.scheduling import Probe, config_of

MS, SECOND = 10**6, 10**9
BATCHES = "max_batch_size: 32 dynamic_batching {}"


def refused(requests, config="", times_ms=(100, 100, 100), free=1, now_ns=0):
    """The indexes of the requests that a model with these recent times refuses."""
    triage = Triage(config_of(config))
    for each in times_ms:
        triage.run_times.observe(1, each * MS)
    decision = triage.review(requests, Capacity(free, free, True), now_ns)
    return [requests.index(request) for request, _ in decision.refused]


def due(*times_ms, **fields):
    return [Probe(deadline_ns=each * MS, **fields) for each in times_ms]


def answers_in_time(config, cost_ms, rate, instances=1, seconds=20):
    """Requests come at random, with a second each. Returns the timely answers a second."""
    config, dice = config_of(config), random.Random(0)
    settings = config.dynamic_batching if config.max_batch_size else None
    batcher, triage = DynamicBatcher(config, settings), Triage(config)
    running, arrival_ns, in_time = [], 0, 0
    while arrival_ns < seconds * SECOND:
        if running and running[0][0] < arrival_ns:
            now_ns, _, took_ns, batch = heapq.heappop(running)
            in_time += sum(now_ns <= request.deadline_ns for request in batch)
            triage.run_times.observe(len(batch), took_ns)
            if batcher.size:
                capacity = Capacity(instances, instances - len(running), True)
                decision = triage.review(batcher, capacity, now_ns)
                batcher.limit_rows(decision.most_rows)
                for request, _ in decision.refused:
                    batcher.withdraw(request)
        else:
            now_ns, arrival_ns = arrival_ns, arrival_ns + int(dice.expovariate(rate) * SECOND)
            batcher.add(Probe(now_ns, deadline_ns=now_ns + SECOND), now_ns)
        while len(running) < instances and (batch := batcher.take(0, now_ns, False)):
            took_ns = int(cost_ms(len(batch)) * dice.uniform(0.8, 1.2) * MS)
            heapq.heappush(running, (now_ns + took_ns, batch[0].key, took_ns, batch))
    return in_time / seconds


@pytest.mark.parametrize("load", [0.8, 1.2, 2, 5])
@pytest.mark.parametrize(
    ("config", "cost_ms", "instances", "capacity"),
    [
        ("", lambda rows: 50, 1, 20),
        ("", lambda rows: 400, 4, 10),
        (BATCHES, lambda rows: 50 * rows, 1, 20),  # a full batch would take 1.6 s
        (BATCHES, lambda rows: 200 + 5 * rows, 1, 88),
    ],
)
def test_most_of_the_capacity_goes_to_timely_answers(config, cost_ms, instances, capacity, load):
    timely = answers_in_time(config, cost_ms, load * capacity, instances)
    assert timely > 0.85 * min(load, 1) * capacity


def test_nothing_is_refused_while_all_can_end_in_time():
    assert refused(due(150, 250, 350)) == []


def test_of_a_burst_as_many_are_kept_as_can_end_in_time():
    assert refused(due(*[350] * 6)) == [3, 4, 5]


def test_the_request_with_the_least_time_makes_room_for_a_later_one():
    assert refused(due(150, 240, 260)) == [0]


def test_a_request_with_no_deadline_is_never_refused():
    assert refused(due(0, 0, 250, 0, 450)) == [2]


def test_a_request_makes_no_room_for_a_lower_priority():
    assert refused([*due(150, level=1), *due(190, level=2)]) == [1]


@pytest.mark.parametrize(("free", "indexes"), [(1, [0, 2]), (2, [0]), (3, [])])
def test_a_free_instance_gets_the_best_chance_however_poor(free, indexes):
    assert refused(due(10, 30, 20), free=free) == indexes


def test_a_late_request_joins_a_batch_that_has_room_and_time_for_it():
    assert refused(due(10, 900), BATCHES) == []


@pytest.mark.parametrize("times_ms", [(900, 900), (10, 10, 10, 9000), (900, 900, 900, 10)])
def test_a_few_slow_batches_or_old_ones_refuse_nothing(times_ms):
    assert refused(due(300, 300, 300), times_ms=times_ms) == []


@pytest.mark.parametrize(
    "config", ["", "dynamic_batching { default_queue_policy { allow_timeout_override: true } }"]
)
def test_the_timeout_parameter_is_no_deadline(config):
    """The third starts after 200 ms, which is within its timeout, and ends after 300."""
    assert refused([Probe(timeout_us=250_000) for _ in range(3)], config) == []
