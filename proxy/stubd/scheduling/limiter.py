"""The rate limiter: an instance runs a batch only while it holds the resources that it declares.

Among instances that want the same resources, one of priority 2 gets half the turns of one of
priority 1. An instance that is waiting for a BLS call lends its resources to whatever serves such
calls, and to nothing else; it gets its answer once it has them back. So no call can deadlock on a
resource, and those at work never hold more than there is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from stubd.base.errors import ServingError
from stubd.base.settings import ResourceLimit
from stubd.config.placement import Placement

Resource = tuple[str, int | None]  # name, and device unless it is global


class Claim:
    """What one instance needs. `wake` is called when asking again may succeed."""

    def __init__(self, placement: Placement, wake: Callable[[], None]) -> None:
        settings = placement.group.rate_limiter
        self.needs: dict[Resource, int] = {
            (each.name, None if getattr(each, "global") else placement.device_id): each.count
            for each in settings.resources
        }
        self.stride: int = max(settings.priority, 1)
        self.wake = wake
        self.turn = 0  # lowest goes first
        self.batches = 0  # running under it
        self.calls = 0  # BLS calls that those are waiting for


class RateLimiter:
    def __init__(self, limits: Sequence[ResourceLimit]) -> None:
        self._limits = limits
        self._claims: set[Claim] = set()
        self._capacity: dict[Resource, int] = {}
        self._holders: set[Claim] = set()
        self._waiting: dict[Claim, None] = {}  # in order of arrival
        self._resuming: list[tuple[Claim, Callable[[], None]]] = []
        self._turn = 0

    def register(self, claim: Claim) -> None:
        kinds = {(name, device is None) for each in self._claims for name, device in each.needs}
        for (name, device), count in claim.needs.items():
            if (name, device is not None) in kinds:
                raise ServingError(
                    f'Resource "{name}" is present as both global and device-specific resource in '
                    "the model configuration."
                )
            if (limit := self._stated_limit(name, device)) is not None and count > limit:
                raise ServingError(
                    f'Resource count for "{name}" is limited to {limit} which will prevent '
                    f"scheduling of one or more model instances, the minimum required count is "
                    f"{count}"
                )
        self._claims.add(claim)
        self._recount()

    def unregister(self, claim: Claim) -> None:
        self._claims.discard(claim)
        self._recount()
        self.withdraw(claim)

    def acquire(self, claim: Claim, serves_a_call: bool) -> bool:
        """Takes the claim's resources. A refused claim waits until it succeeds or is withdrawn."""
        if claim not in self._waiting:
            claim.turn = max(claim.turn, self._turn)  # time spent idle earns no credit
            self._waiting[claim] = None
        others = self._holders - {claim}
        if serves_a_call:
            allowed = self._fits(claim, (each for each in others if not each.calls))
        else:
            # Those whose turn comes first count as holders, or a big claim would starve.
            order = sorted(self._waiting, key=lambda each: each.turn)
            allowed = self._fits(claim, others.union(order[: order.index(claim)]))
        if allowed:
            del self._waiting[claim]
            self._holders.add(claim)
            self._turn = max(self._turn, claim.turn)
            claim.turn += claim.stride
            claim.batches += 1
            self._wake_waiting()
        return allowed

    def release(self, claim: Claim, wants_more: bool) -> None:
        claim.batches -= 1
        if not claim.batches:
            self._holders.discard(claim)
        if wants_more and claim in self._claims:  # nobody would withdraw a removed instance's claim
            self._waiting[claim] = None
        self._hand_on()

    def withdraw(self, claim: Claim) -> None:
        if claim in self._waiting:
            del self._waiting[claim]
            self._wake_waiting()

    def call_started(self, claim: Claim) -> None:
        claim.calls += 1
        self._hand_on()

    def call_ended(self, claim: Claim, resume: Callable[[], None]) -> None:
        """Calls `resume` as soon as the claim has its resources back."""
        self._resuming.append((claim, resume))
        self._hand_on()

    def _hand_on(self) -> None:
        for entry in list(self._resuming):
            claim, resume = entry
            working = (each for each in self._holders if not each.calls)
            if entry in self._resuming and (
                claim.calls > 1 or not claim.batches or self._fits(claim, working)
            ):
                self._resuming.remove(entry)
                claim.calls -= 1
                resume()
        self._wake_waiting()

    def _wake_waiting(self) -> None:
        for claim in list(self._waiting):
            claim.wake()

    def _fits(self, claim: Claim, holders: Iterable[Claim]) -> bool:
        used: Counter[Resource] = Counter()
        for holder in holders:
            used.update(holder.needs)
        return all(
            used[resource] + count <= self._capacity.get(resource, count)
            for resource, count in claim.needs.items()
        )

    def _recount(self) -> None:
        """Unless stated, there is as much of a resource as its greediest instance needs."""
        self._capacity = {}
        for claim in self._claims:
            for resource, count in claim.needs.items():
                largest = max(count, self._capacity.get(resource, 0))
                self._capacity[resource] = self._stated_limit(*resource) or largest

    def _stated_limit(self, name: str, device: int | None) -> int | None:
        amounts = {limit.device: limit.amount for limit in self._limits if limit.name == name}
        return amounts.get(device, amounts.get(None))
