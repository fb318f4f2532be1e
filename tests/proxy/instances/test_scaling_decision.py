"""The decision of how many instances to have. Time is only a number here."""

from stubd.instances.scaling import Bounds, Load, Trend, decide

STEP = 0.2


def counts(bounds, seconds, work, count=1, start_seconds=0.0):
    """Follows each decision, and returns when the count changed and to what.

    `work(now)` is how many batches would run at once if there were instances enough.
    """
    trend, changes, settled_at = Trend(), [], 0.0
    for tick in range(round(seconds / STEP)):
        now, batches = tick * STEP, work(tick * STEP)
        busy, waiting = min(batches, count), max(batches - count, 0)
        load = Load(now, count, now >= settled_at, busy, waiting, is_used=batches > 0)
        wanted, trend = decide(bounds, trend, load)
        if wanted != count:
            settled_at = now + start_seconds * (wanted > count)
            changes.append((round(now, 1), count := wanted))
    return changes


def test_a_long_queue_doubles_the_count_about_once_a_second_up_to_the_most():
    assert counts(Bounds(1, 6, 30), 60, lambda _: 50) == [(1.0, 2), (2.2, 4), (3.4, 6)]


def test_the_count_grows_no_further_than_the_queue_calls_for():
    assert [count for _, count in counts(Bounds(1, 8, 30), 300, lambda _: 3)] == [2, 3]


def test_a_short_burst_adds_nothing():
    assert counts(Bounds(1, 8, 30), 60, lambda now: 20 * (now % 10 < 0.5)) == []


def test_no_instance_is_added_while_another_is_still_starting():
    changes = counts(Bounds(1, 8, 30), 25, lambda _: 50, start_seconds=20)
    assert [count for _, count in changes] == [2, 4]
    assert changes[1][0] > changes[0][0] + 20


def test_idle_instances_go_one_at_a_time_down_to_the_least():
    changes = counts(Bounds(2, 8, 30), 600, lambda _: 0, count=4)
    assert [(round(now), count) for now, count in changes] == [(30, 3), (60, 2)]


def test_the_count_falls_only_to_what_a_steady_load_needs():
    assert counts(Bounds(0, 8, 30), 600, lambda _: 2, count=8)[-1][1] == 3


def test_the_last_instance_goes_only_after_a_whole_idle_period():
    def rare(now):
        return now < 100 and now % 20 < 0.1

    [(now, count)] = counts(Bounds(0, 1, 30), 600, rare)
    assert (round(now), count) == (110, 0)


def test_one_look_after_a_long_pause_decides_nothing():
    bounds = Bounds(1, 8, 30)
    _, trend = decide(bounds, Trend(), Load(0, 1, True, 0, 0, False))
    assert decide(bounds, trend, Load(10, 1, True, 1, 9, True))[0] == 1
