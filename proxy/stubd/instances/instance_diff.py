"""Which instances a model should have, and how to get there from those that it has."""

from __future__ import annotations

import dataclasses
from itertools import cycle, islice
from typing import TYPE_CHECKING

from stubd.config.placement import Placement

if TYPE_CHECKING:
    from stubd.instances.instance import Instance

Plan = list[tuple[Placement, bool]]  # each instance, and whether it is a spare


def with_count(placements: list[Placement], count: int) -> list[Placement]:
    """Cuts or repeats the instances that serve, until there are `count`. Passive ones stay."""
    serving = [placement for placement in placements if not placement.group.passive]
    passive = [placement for placement in placements if placement.group.passive]
    names = {placement.name for placement in placements}
    more = [_renamed(each, names) for each in islice(cycle(serving), len(serving), count)]
    return [*serving[:count], *more, *passive]


def with_spares(placements: list[Placement], spares: int) -> Plan:
    names = {placement.name for placement in placements}
    plan = [(placement, False) for placement in placements]
    for index in range(spares):
        plan.append((_renamed(placements[index % len(placements)], names), True))
    return plan


def changes(instances: list[Instance], plan: Plan) -> tuple[list[Instance], Plan]:
    """The instances that leave, and those that arrive, under names that are free."""
    if not instances:
        return [], plan  # as on Triton, the instances of a group on several GPUs share a name
    leaving, arriving = list(instances), []
    for placement, spare in plan:
        wanted = traits(placement), spare
        twins = (each for each in leaving if (traits(each.placement), each.is_spare) == wanted)
        if twin := next(twins, None):
            leaving.remove(twin)
        else:
            arriving.append((placement, spare))
    taken = {instance.name for instance in set(instances).difference(leaving)}
    return leaving, [(_renamed(placement, taken), spare) for placement, spare in arriving]


def traits(placement: Placement) -> tuple[object, ...]:
    """All that tells instances apart, but for their names."""
    group = placement.group
    return placement.kind, placement.device_id, group.passive, group.rate_limiter, group.host_policy


def _renamed(placement: Placement, taken: set[str]) -> Placement:
    """The placement under its group's first free name, which is added to `taken`."""
    stem, number = placement.name.rpartition("_")[0], 0
    while f"{stem}_{number}" in taken:
        number += 1
    taken.add(f"{stem}_{number}")
    return dataclasses.replace(placement, name=f"{stem}_{number}")
