import random
from collections import Counter
from functools import partial

import pytest

from stubd.base.errors import ServingError
from stubd.base.schemas import config_pb
from stubd.base.settings import ResourceLimit
from stubd.config.placement import Placement
from stubd.scheduling.limiter import Claim, RateLimiter


def claim(limiter, priority=1, device=0, is_global=False, wake=lambda: None, **needs):
    group = config_pb.ModelInstanceGroup()
    group.rate_limiter.priority = priority
    for name, count in needs.items():
        group.rate_limiter.resources.add(name=name, count=count, **{"global": is_global})
    made = Claim(Placement("m_0", "GPU", device, group), wake)
    limiter.register(made)
    return made


@pytest.mark.parametrize(("is_global", "both_run"), [(False, True), (True, False)])
def test_only_a_global_resource_is_shared_between_devices(is_global, both_run):
    limiter = RateLimiter([])
    one, other = (claim(limiter, device=n, is_global=is_global, R=2) for n in (0, 1))
    assert limiter.acquire(one, False)
    assert limiter.acquire(other, False) == both_run


def test_a_limit_for_one_device_wins_over_that_for_all():
    limiter = RateLimiter([ResourceLimit("R", 1), ResourceLimit("R", 2, 1)])
    claims = [claim(limiter, device=n, R=1) for n in (0, 0, 1, 1)]
    assert [limiter.acquire(each, False) for each in claims] == [True, False, True, True]


def test_a_resource_cannot_be_both_global_and_not():
    limiter = RateLimiter([])
    claim(limiter, R=1)
    with pytest.raises(ServingError, match="both global and device-specific"):
        claim(limiter, is_global=True, R=1)


def test_turns_go_in_inverse_proportion_to_priority():
    limiter, turns = RateLimiter([]), Counter()
    claims = [claim(limiter, priority, R=1) for priority in (1, 2, 3)]
    for _ in range(110):
        (winner,) = [each for each in claims if limiter.acquire(each, False)]
        turns[winner] += 1
        limiter.release(winner, wants_more=True)
    assert [turns[each] for each in claims] == pytest.approx([60, 30, 20], abs=1)


def test_small_claims_do_not_starve_a_large_one():
    limiter = RateLimiter([])
    small, other, large = claim(limiter, R=1), claim(limiter, R=1), claim(limiter, R=2)
    assert limiter.acquire(small, False)
    assert not limiter.acquire(large, False)
    assert not limiter.acquire(other, False)
    limiter.release(small, wants_more=True)
    assert limiter.acquire(large, False)


def test_an_instance_removed_in_mid_batch_blocks_nobody():
    limiter = RateLimiter([])
    leaving, staying = claim(limiter, R=1), claim(limiter, R=1)
    assert limiter.acquire(leaving, False)
    limiter.unregister(leaving)
    limiter.release(leaving, wants_more=True)
    for _ in range(3):
        assert limiter.acquire(staying, False)
        limiter.release(staying, wants_more=False)


@pytest.mark.parametrize("seed", range(60))
def test_random_chains_of_calls_all_finish_within_the_limits(seed):
    """An instance calls only those after it, and asks again only when it is woken."""
    rng, capacity = random.Random(seed), {"A": 3, "B": 2}
    limiter = RateLimiter([ResourceLimit(*each) for each in capacity.items()])
    awake = set(range(6))
    claims = [
        claim(
            limiter,
            rng.randint(1, 3),
            wake=partial(awake.add, number),
            **{name: rng.randint(1, capacity[name]) for name in rng.choice(["A", "B", "AB"])},
        )
        for number in range(6)
    ]
    queues = [[None] * 8 for _ in claims]  # the caller of each job; None for a client
    jobs, working = {}, set()
    while any(queues) or jobs:
        assert awake or working, "deadlock"
        number = rng.choice([*awake, *working])
        own, queue = claims[number], queues[number]
        awake.discard(number)
        if number in working and number < 5 and rng.random() < 0.4:
            callee = rng.randint(number + 1, 5)
            working.remove(number)
            limiter.call_started(own)
            queues[callee].append(number)
            awake.add(callee)
        elif number in working:
            working.remove(number)
            limiter.release(own, wants_more=bool(queue))
            if (caller := jobs.pop(number)) is not None:
                limiter.call_ended(claims[caller], partial(working.add, caller))
        elif number in jobs or not queue:
            limiter.withdraw(own)
        elif limiter.acquire(own, any(caller is not None for caller in queue)):
            jobs[number] = queue.pop(0)
            working.add(number)
        for name, most in capacity.items():
            assert sum(claims[each].needs.get((name, 0), 0) for each in working) <= most
