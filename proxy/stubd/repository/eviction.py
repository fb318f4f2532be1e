"""Which models an on-demand server should unload. There is no I/O here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key")


class Resident(NamedTuple):
    """A model that is loaded, or is being loaded."""

    used_at: float  # seconds
    memory_bytes: int
    must_stay: bool


def to_unload(
    residents: Mapping[_Key, Resident], now: float, idle_seconds: float, budget_bytes: int
) -> dict[_Key, str]:
    """The models to unload, each with the reason. 0 turns a limit off.

    The model that was used last stays even if it alone is over the budget. Otherwise each of its
    requests would load it again.
    """
    total = sum(each.memory_bytes for each in residents.values())
    latest = max((each.used_at for each in residents.values()), default=now)
    chosen = {}
    for key, each in sorted(residents.items(), key=lambda item: item[1].used_at):
        if each.must_stay:
            continue
        if 0 < idle_seconds <= now - each.used_at:
            chosen[key] = f"it has been idle for {idle_seconds:g} s (--idle-unload-seconds)"
        elif 0 < budget_bytes < total and each.memory_bytes and each.used_at < latest:
            chosen[key] = f"the models need {total >> 20} MB (--memory-budget-mb)"
        else:
            continue
        total -= each.memory_bytes
    return chosen
