"""From the rounds' samples to medians, ratios and verdicts. No I/O."""

from dataclasses import dataclass, field
from math import inf
from statistics import median

# Metric name to value, in seconds, bytes, cores or requests a second.
Sample = dict[str, float]
# The last two are stubd itself: through its tensor API, and with no front ends.
OTHER_RIVALS = ("mosec", "litserve", "tensors", "one_process")


@dataclass
class Result:
    rounds: dict[str, list[Sample]] = field(default_factory=dict)  # by server
    failure: str = ""
    skipped: str = ""

    @property
    def rival(self) -> str:
        return next((name for name in OTHER_RIVALS if name in self.rounds), "triton")

    def values(self, server: str, metric: str) -> list[float]:
        return [sample[metric] for sample in self.rounds.get(server, []) if metric in sample]

    def median(self, server: str, metric: str) -> float | None:
        values = self.values(server, metric)
        return median(values) if values else None

    def ratio(self, metric: str) -> float | None:
        """How many times better stubd is. Pairing each round's two turns cancels drift."""
        ours, theirs = self.values("stubd", metric), self.values(self.rival, metric)
        above, below = (ours, theirs) if metric == "throughput" else (theirs, ours)
        # A round that divides by zero still counts: without it, the median would be too low.
        ratios = [a / b if b else inf for a, b in zip(above, below, strict=False)]
        return median(ratios) if ratios and median(ratios) < inf else None

    def overhead(self, server: str) -> float | None:
        """What the server adds to the p50 of a direct call, in seconds."""
        pairs = zip(self.values(server, "p50"), self.values("direct", "p50"), strict=False)
        differences = [served - direct for served, direct in pairs]
        return median(differences) if differences else None

    def relate_to(self, reference: "Result") -> None:
        """Adds each server's times per request as multiples of its own in another case."""
        for server, samples in self.rounds.items():
            for metric, relative in ("p50", "relative"), ("first_cpu", "relative_first_cpu"):
                if base := reference.median(server, metric):
                    for sample in samples:
                        sample[relative] = sample[metric] / base


@dataclass(frozen=True)
class Better:
    """The goal that stubd is this many times better than its rival."""

    metric: str
    times: float

    def met(self, result: Result) -> bool | None:
        ratio = result.ratio(self.metric)
        return None if ratio is None else ratio >= self.times


@dataclass(frozen=True)
class Under:
    """The goal that stubd stays under a limit."""

    metric: str
    limit: float

    def met(self, result: Result) -> bool | None:
        value = result.median("stubd", self.metric)
        return None if value is None else value < self.limit


@dataclass(frozen=True)
class AtLeast:
    """The goal that stubd reaches a figure."""

    metric: str
    floor: float

    def met(self, result: Result) -> bool | None:
        value = result.median("stubd", self.metric)
        return None if value is None else value >= self.floor


Goal = Better | Under | AtLeast


def goals_met(goals: tuple[Goal, ...], result: Result) -> bool | None:
    """Returns None if there is no goal, or if the run cannot tell."""
    verdicts = [goal.met(result) for goal in goals]
    if False in verdicts:
        return False
    return True if verdicts and all(verdicts) else None
