"""Requests as they come from a gateway: each has its own id, trace header, deadline and length."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import NamedTuple

from bench.workload import Workload


class Varied(NamedTuple):
    workload: Workload  # with this request's inputs
    id: str
    traceparent: str
    deadline_ms: int  # far off, so that none is missed


def varied(workload: Workload, count: int) -> Iterator[Varied]:
    """The last size of each input is drawn anew, from a quarter to 7/4 of the workload's."""
    random = Random(0)
    *leading, usual = workload.shape
    longest = replace(workload, shape=(*leading, 2 * usual)).inputs()
    for _ in range(count):
        size = random.randint(usual // 4, usual * 7 // 4)
        start = random.randrange(2 * usual - size)
        given = {name: values[..., start : start + size] for name, values in longest.items()}
        yield Varied(
            replace(workload, given=given),
            str(uuid.UUID(int=random.getrandbits(128), version=4)),
            f"00-{random.getrandbits(128):032x}-{random.getrandbits(64):016x}-00",
            random.randint(20_000, 30_000),
        )
