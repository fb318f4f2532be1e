"""Many instances start a few at a time, unless they are only waiting."""

import os

import pytest

from tests.support.models import ECHO, model, parameter

INSTANCES = 12


def with_initialize(body, count=INSTANCES, config=""):
    code = f"{ECHO}\n    def initialize(self, args):\n{body}"
    return model(code, f"instance_group {{ count: {count} kind: KIND_CPU }} {config}")


@pytest.fixture(autouse=True)
def one_core():
    """The server inherits it."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    yield
    os.sched_setaffinity(0, cores)


def test_instances_that_compute_do_not_all_start_at_once(serve):
    computing = with_initialize("""
        mark("events", 1)
        while time.process_time() < 0.1:
            pass
        mark("events", -1)
""")
    events = list(map(int, serve({"crowd": computing}).marks("events")))
    assert len(events) == 2 * INSTANCES
    # Four to a core, and any that a look happened to find off the CPU.
    assert max(sum(events[:end]) for end in range(len(events))) <= INSTANCES - 4


def test_instances_that_wait_for_each_other_all_start(serve):
    meeting = with_initialize(f"""
        mark("arrived")
        while len((SCRATCH / "arrived").read_text()) < {INSTANCES}:
            time.sleep(0.01)
""")
    assert serve({"crowd": meeting}).infer("crowd", IN=[1])["OUT"] == 1


def test_waiting_for_a_turn_to_start_does_not_count_against_the_time_limit(serve):
    a_second = """
        end = time.monotonic() + 1
        while time.monotonic() < end:
            pass
"""
    crowd = with_initialize(a_second, 24, parameter("INITIALIZE_TIMEOUT_SECONDS", 5))
    assert serve({"crowd": crowd}).infer("crowd", IN=[1])["OUT"] == 1
