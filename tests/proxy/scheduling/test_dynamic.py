import random

import numpy as np
import pytest

from stubd.base.errors import Rejection
from stubd.scheduling.batch_inputs import batch_inputs
from stubd.scheduling.dynamic import DynamicBatcher
from tests.support.scheduling import Probe, config_of, lines_run

US = 1000


def make(settings, most=8):
    config = config_of(f"max_batch_size: {most} dynamic_batching {{ {settings} }}")
    return DynamicBatcher(config, config.dynamic_batching)


def add(batcher, *requests):
    for request in requests:
        batcher.add(request, request.received_ns)
    return list(requests)


def test_a_partial_batch_leaves_when_its_oldest_request_is_due():
    batcher = make("max_queue_delay_microseconds: 500")
    requests = add(batcher, Probe(0), Probe(400 * US))
    assert batcher.take(0, 499 * US, False) == []
    assert batcher.next_due_ns(499 * US) == 500 * US
    assert batcher.take(0, 500 * US, False) == requests


@pytest.mark.parametrize(("waiting", "taken"), [(1, 0), (2, 2), (5, 2), (6, 6), (9, 6)])
def test_the_largest_preferred_size_leaves_at_once(waiting, taken):
    batcher = make("preferred_batch_size: [2, 6] max_queue_delay_microseconds: 500")
    add(batcher, *(Probe() for _ in range(waiting)))
    assert len(batcher.take(0, 0, False)) == taken


@pytest.mark.parametrize("misfit", [{"width": 2}, {"rows": 8}])
def test_a_batch_leaves_without_waiting_before_a_request_that_does_not_fit(misfit):
    batcher = make("max_queue_delay_microseconds: 500")
    first, *_ = add(batcher, Probe(), Probe(**misfit), Probe())
    assert batcher.take(0, 0, False) == [first]


@pytest.mark.parametrize(
    ("policy", "asked", "due"),
    [
        ("default_timeout_microseconds: 50", 10, 50),
        ("default_timeout_microseconds: 50 allow_timeout_override: true", 10, 10),
        ("default_timeout_microseconds: 50 allow_timeout_override: true", 90, 50),
        ("allow_timeout_override: true", 90, 90),
    ],
)
def test_a_request_may_only_shorten_its_timeout(policy, asked, due):
    batcher = make(f"default_queue_policy {{ {policy} }}")
    (request,) = add(batcher, Probe(timeout_us=asked))
    assert batcher.expire(due * US - 1) == []
    assert [late for late, _ in batcher.expire(due * US)] == [request]


def test_a_delayed_request_that_is_put_back_keeps_its_place():
    policy = "default_queue_policy { timeout_action: DELAY default_timeout_microseconds: 5 }"
    batcher = make(policy, most=1)
    first, second = add(batcher, Probe(0), Probe(1))
    batcher.expire(9 * US)
    batcher.put_back(batcher.take(0, 9 * US, False))
    (punctual,) = add(batcher, Probe(9 * US))
    batcher.expire(10 * US)
    assert batcher.waiting() == [punctual, first, second]


@pytest.mark.parametrize("priority", [0, 9])
def test_a_request_that_enters_from_quarantine_gets_the_default_priority(priority):
    batcher = make("priority_levels: 3 default_priority_level: 2")
    urgent, idle = add(batcher, Probe(priority=1), Probe(priority=3))
    batcher.put_back([cleared := Probe(priority=priority)])
    assert batcher.waiting() == [urgent, cleared, idle]


@pytest.mark.parametrize("seed", range(40))
def test_random_use_loses_nothing_keeps_order_and_passes_no_limit(seed):
    rng = random.Random(seed)
    most, limit, timeout = rng.choice([1, 4, 8]), rng.choice([0, 5]), rng.choice([0, 40])
    delays = rng.random() < 0.3
    batcher = make(
        f"preferred_batch_size: {rng.randint(1, most)} priority_levels: 3 "
        f"default_priority_level: 2 max_queue_delay_microseconds: {rng.choice([0, 20])} "
        f"default_queue_policy {{ max_queue_size: {limit} default_timeout_microseconds: {timeout} "
        f"timeout_action: {'DELAY' if delays else 'REJECT'} }}",
        most,
    )
    waiting, now = [], 0

    def is_late(request):
        return bool(timeout) and now >= request.received_ns + timeout * US

    def take(full_only):
        waiting.sort(key=lambda each: (each.level, is_late(each), each.key))
        batch = batcher.take(0, now, full_only)
        assert batch == waiting[: len(batch)]
        assert sum(each.rows for each in batch) <= most
        assert len({each.batch_shape for each in batch}) <= 1
        return batch

    for _ in range(400):
        now += rng.randrange(5 * US)
        late = [] if delays else list(filter(is_late, waiting))
        assert {request for request, _ in batcher.expire(now)} == set(late)
        waiting[:] = [each for each in waiting if each not in late]
        action = rng.random()
        if action < 0.55:
            asked = rng.randrange(5)
            request = Probe(now, rng.randint(1, most), rng.choice([1, 1, 1, 2]), priority=asked)
            level = asked if 1 <= asked <= 3 else 2
            if limit and sum(each.level == level for each in waiting) == limit:
                with pytest.raises(Rejection):
                    add(batcher, request)
            else:
                waiting += add(batcher, request)
        elif action < 0.75:
            del waiting[: len(take(rng.random() < 0.3))]
        elif action < 0.9:
            batcher.put_back(take(False))
        elif waiting:
            batcher.withdraw(waiting.pop(rng.randrange(len(waiting))))
        assert batcher.size == len(waiting)

    while waiting:  # what cannot leave now must have a time at which it can
        if batch := take(False):
            del waiting[: len(batch)]
        else:
            due = batcher.next_due_ns(now)
            assert due > now
            now = due
            for request, _ in batcher.expire(now):
                waiting.remove(request)
    assert batcher.waiting() == []


@pytest.mark.parametrize("way_out", ["take", "withdraw", "expire", "put back"])
def test_the_work_is_linear_in_the_length_of_the_queue(way_out):
    def work(count):
        batcher = make(
            "priority_levels: 2 default_priority_level: 1 max_queue_delay_microseconds: 1 "
            "default_queue_policy { default_timeout_microseconds: 9 }"
        )
        requests = [Probe(n, width=n // 5 % 2, priority=n % 3) for n in range(count)]
        for request in add(batcher, *requests):
            if way_out == "take":
                batcher.take(0, 5 * US, False)
            elif way_out == "withdraw":
                batcher.withdraw(request)
            elif way_out == "expire":
                batcher.expire(request.received_ns + 9 * US)
            else:
                batcher.put_back(batcher.take(0, 5 * US, False))
            batcher.next_due_ns(0)

    assert lines_run(lambda: work(1200)) < 4.6 * lines_run(lambda: work(300))


def test_an_absent_optional_input_adds_no_item_to_a_batch_input():
    config = config_of(
        "max_batch_size: 4 batch_input { kind: BATCH_ITEM_SHAPE target_name: 'S' "
        "data_type: TYPE_INT32 source_input: 'IN' }"
    )
    ((_, _, shape, data),) = batch_inputs(config, [Probe(inputs=[]), Probe(rows=2, width=3)])
    assert np.frombuffer(data, np.int32).reshape(shape).tolist() == [[3], [3]]
