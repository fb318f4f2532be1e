"""BATCH_BY_SIZE, against models whose cost is a formula."""

import random

import pytest

from stubd.scheduling.dynamic import DynamicBatcher
from stubd.scheduling.grouping import grouping_for
from stubd.scheduling.lengths import lengths_of
from stubd_shm.strings import pack_strings
from tests.support.scheduling import Probe, config_of

MS = 10**6
TEXT = 'input { name: "IN" data_type: TYPE_STRING dims: 1 }'
MODELS_THAT_PAD = {
    "an encoder": lambda sizes: 5 + 0.05 * len(sizes) * max(sizes),
    "one that truncates": lambda sizes: 5 + 0.05 * len(sizes) * min(max(sizes), 600),
    "attention": lambda sizes: 5 + 0.03 * len(sizes) * max(sizes) * (1 + max(sizes) / 2000),
}
MODELS_THAT_DO_NOT = {
    "by the byte": lambda sizes: 20 + 0.05 * sum(sizes),
    "by the row": lambda sizes: 20 + 2 * len(sizes),
    "by the batch": lambda sizes: 20,
    "by the longest": lambda sizes: 20 + 0.1 * max(sizes),
    "by the square": lambda sizes: 20 + sum(size**2 for size in sizes) / 10**4,
    "one that truncates": lambda sizes: 20 + 0.05 * sum(min(size, 300) for size in sizes),
}


def make(settings="", is_wanted=True, most=8):
    config = config_of(f"max_batch_size: {most} dynamic_batching {{ {settings} }} {TEXT}")
    return DynamicBatcher(config, config.dynamic_batching, grouping_for(config, is_wanted))


def text(size, now_ns=0, **fields):
    request = Probe(now_ns, **fields)
    request.inputs = [
        ("IN", "BYTES", (request.rows, 1), pack_strings([bytes(size)] * request.rows))
    ]
    request.size = size
    return request


def batches(batcher, *requests):
    for request in requests:
        batcher.add(text(request) if isinstance(request, int) else request, 0)
    return [[each.size for each in batch] for batch in iter(lambda: batcher.take(0, 0, False), [])]


def serve_clients(batcher, cost_ms, seed, count=1500):
    """48 clients each send a text as soon as their last is answered. Returns the time taken."""
    dice, now_ns, batch = random.Random(seed), 0, range(48)
    while count > 0:
        for _ in batch:
            batcher.add(text(min(int(dice.lognormvariate(5.3, 0.9)), 3000), now_ns), now_ns)
        batch, began_ns = batcher.take(0, now_ns, False), now_ns
        noise = dice.uniform(0.9, 1.1) * (3 if dice.random() < 0.02 else 1)
        now_ns += int(cost_ms([each.size for each in batch]) * noise * MS)
        batcher.observe(batch, (began_ns, began_ns, now_ns, now_ns))
        count -= len(batch)
    return now_ns / (1500 - count)


def gain(cost_ms, seed):
    plain, auto = (make(is_wanted=each, most=32) for each in (False, None))
    return serve_clients(plain, cost_ms, seed) / serve_clients(auto, cost_ms, seed)


@pytest.mark.parametrize("name", MODELS_THAT_PAD)
def test_a_model_that_pads_is_found_out_and_becomes_faster(name):
    assert min(gain(MODELS_THAT_PAD[name], seed) for seed in range(2)) > 1.4


@pytest.mark.parametrize("name", MODELS_THAT_DO_NOT)
def test_a_model_that_does_not_pad_keeps_its_full_batches(name):
    batcher = make(is_wanted=None, most=32)
    serve_clients(batcher, MODELS_THAT_DO_NOT[name], seed=0)
    sizes = [request.size for request in batcher]
    assert batches(batcher, 10, 3000) == [[*sizes, 10, 3000]]


def test_grouping_ends_when_a_model_stops_padding():
    batcher = make(is_wanted=None, most=32)
    serve_clients(batcher, MODELS_THAT_PAD["an encoder"], seed=0)
    assert not batcher.fills_batches
    batches(batcher)
    serve_clients(batcher, MODELS_THAT_DO_NOT["by the byte"], seed=0, count=3000)
    assert batcher.fills_batches


def test_texts_of_similar_length_share_a_batch_and_the_oldest_goes_first():
    assert batches(make(), 900, 10, 12, 880, 11) == [[900, 880], [10, 12, 11]]


def test_texts_of_one_length_stay_in_their_order():
    batcher, requests = make(most=4), [text(10) for _ in range(6)]
    for request in requests:
        batcher.add(request, 0)
    assert [batcher.take(0, 0, False) for _ in range(2)] == [requests[:4], requests[4:]]


def test_false_keeps_the_order_of_arrival():
    assert batches(make(is_wanted=False), 900, 10, 880) == [[900, 10, 880]]


def test_a_lower_priority_never_overtakes():
    batcher = make("priority_levels: 2 default_priority_level: 2")
    urgent = text(10, priority=1), text(900, priority=1), text(10, priority=1)
    assert batches(batcher, 10, *urgent) == [[10, 10], [900], [10]]


def test_with_preserve_ordering_a_batch_only_ends_early():
    assert batches(make("preserve_ordering: true"), 10, 11, 900, 12) == [[10, 11], [900], [12]]


def test_batches_keep_to_the_preferred_sizes():
    batcher = make("preferred_batch_size: 3 max_queue_delay_microseconds: 500")
    assert batches(batcher, 10, 900, 11, 880, 700, 20, 500) == [[10, 11, 20], [900, 880, 700]]


def test_requests_that_a_full_batch_leaves_behind_do_not_wait_out_the_delay():
    batcher = make("max_queue_delay_microseconds: 500", most=4)
    assert batches(batcher, 10, 11, 900) == []
    assert batches(batcher, 12) == [[10, 11, 12], [900]]
    assert batches(batcher, text(10, now_ns=1)) == []


def test_rows_and_shapes_still_limit_a_batch():
    requests = text(10, rows=5), text(11, rows=4), text(12, width=2), text(13, rows=3)
    assert batches(make(), *requests) == [[10, 13], [11], [12]]


def test_a_request_is_as_long_as_its_longest_string():
    request = Probe(rows=3)
    request.inputs = [("IN", "BYTES", (3, 1), pack_strings([b"a", b"b" * 96, b"cc"]))]
    assert lengths_of(request) == (3, 100, 37)
    request.inputs = [("IN", "BYTES", (3, 1), b"\xff" * 30)]  # as a model may leave it
    assert lengths_of(request) == (3, 30, 10)


def test_a_model_with_inputs_of_one_size_is_not_watched():
    config = (
        'max_batch_size: 8 dynamic_batching {} input { name: "I" data_type: TYPE_FP32 dims: 4 }'
    )
    assert grouping_for(config_of(config), None) is None
