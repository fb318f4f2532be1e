"""The promises, as checks of what clients saw against what models ran. There is no I/O here."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from typing import NamedTuple

from chaos.ledger import Executions
from chaos.load import LARGEST_BYTES, Outcome
from chaos.repository import largest_batch, stages_of
from chaos.server import Usage
from stubd.crashes.recorder import MOST_BATCHES

WRONG = "wrong answers"
UNENDED = "requests without exactly one ending"
TWICE = "requests run twice"
UNRECORDED = "answers with no execution"
UNSTARTED = "failed before they started"
UNEXPLAINED = "failures that no kill explains"
FAULTS = "faults in the server's log"
UNKILLED = "stubs that died without a kill"

_KILLED = re.compile(r"model '(\w+)' failed: the stub .* killed by SIGKILL.*\(crash (\w+)\)")
_STATE_LOST = re.compile(r"its state was lost: the stub .* killed by SIGKILL")
_LOAD_KILLED = re.compile(r"failed to load.*(killed by SIGKILL|the parent stub .* has died)")
_SHORTAGE = re.compile(
    r"out of memory|is short of|Too many open files|Cannot allocate memory|near its limit of"
    r"|maximum number of files"
)
_DEATH = re.compile(r"the stub \(pid (\d+)\) .*; see `stubd crashes")
_FAULT = re.compile(
    r"internal error|background task failed|Exception in callback|cannot be handled"
)
_MB = 1 << 20
ALLOWED_GROWTH = Usage(
    memory_bytes=16 * _MB,  # allocators keep some of what is freed
    heap_bytes=MOST_BATCHES * LARGEST_BYTES + _MB,  # the last crashes' inputs, for `stubd replay`
    heap_mappings=16,  # a zone stays mapped for the next stub that gets it
    descriptors=0,
    segments=0,
    processes=0,
)


class Row(NamedTuple):
    name: str
    found: str
    allowed: str = ""
    is_breach: bool = False


class Tally:
    """Takes a run round by round, and keeps only counts and the first example of each breach."""

    def __init__(self) -> None:
        self.answered = self.failed = self.refused = self.cut = 0
        self.loads_may_be_killed = False  # and then fail the requests that wait for them
        self.instants = 0  # kills between a stub's taking a batch and the model's first line
        self.breaches: Counter[str] = Counter()
        self.examples: dict[str, str] = {}

    def add(
        self,
        outcomes: Iterable[Outcome],
        executions: Executions,
        *,
        is_short: bool = False,
        may_be_cut: bool = False,
    ) -> None:
        """In this round, limits were lowered (`is_short`) or front ends killed (`may_be_cut`)."""
        for execution, count in executions.items():
            if count > 1:
                self._note(TWICE, execution)
        victims: dict[tuple[str, str], list[Outcome]] = defaultdict(list)  # by model and crash
        for outcome in outcomes:
            self.failed += bool(outcome.error)
            if not outcome.is_right:
                self._note(WRONG, outcome)
            if is_short and _is_fair_refusal(outcome, executions):
                self.refused += 1
            elif may_be_cut and outcome.is_cut:
                self.cut += 1
            elif outcome.endings != 1:
                self._note(UNENDED, outcome)
            elif not outcome.error:
                self.answered += 1
                if not all(executions[stage, outcome.id] for stage in stages_of(outcome.model)):
                    self._note(UNRECORDED, outcome)
            elif killed := _KILLED.search(outcome.error):
                victims[killed[1], killed[2]].append(outcome)
            elif self.loads_may_be_killed and _LOAD_KILLED.search(outcome.error):
                continue
            elif not (outcome.has_history and _STATE_LOST.search(outcome.error)):
                self._note(UNEXPLAINED, outcome)
        for (model, _), lost in victims.items():
            self._judge_crash(model, lost, executions)

    def add_log(self, lines: Iterable[str], killed_pids: Container[int]) -> None:
        for line in lines:
            if _FAULT.search(line):
                self._note(FAULTS, line.strip())
            if (death := _DEATH.search(line)) and int(death[1]) not in killed_pids:
                self._note(UNKILLED, line.strip())

    def rows(self, kills: int) -> list[Row]:
        # A server that failed each stub's next request would show as an instant in most kills.
        most_instants = 3 + kills // 10
        return [
            Row("requests answered", str(self.answered), "1 or more", not self.answered),
            Row("requests failed", str(self.failed)),
            Row("  of them, for want of resources", str(self.refused)),
            *(
                Row(name, str(self.breaches[name]), "0", name in self.breaches)
                for name in (
                    WRONG,
                    UNENDED,
                    TWICE,
                    UNRECORDED,
                    UNSTARTED,
                    UNEXPLAINED,
                    UNKILLED,
                    FAULTS,
                )
            ),
            Row(
                "kills just before a model's first line",
                str(self.instants),
                str(most_instants),
                self.instants > most_instants,
            ),
        ]

    def _judge_crash(self, model: str, lost: list[Outcome], executions: Executions) -> None:
        """A stub runs one batch at a time, so at most one was taken and not yet noted."""
        unstarted = [each for each in lost if not executions[model, each.id]]
        was_in_another_batch = len(unstarted) < len(lost) and model != "stream"
        if was_in_another_batch or len(unstarted) > largest_batch(model):
            for outcome in unstarted:
                self._note(UNSTARTED, outcome)
        elif unstarted:
            self.instants += 1

    def _note(self, breach: str, example: object) -> None:
        self.breaches[breach] += 1
        self.examples.setdefault(breach, str(example))


def _is_fair_refusal(outcome: Outcome, executions: Executions) -> bool:
    """An error that names the shortage, or an idle connection closed as the request set out."""
    if outcome.is_cut:
        return not any(executions[stage, outcome.id] for stage in stages_of(outcome.model))
    return outcome.endings == 1 and bool(_SHORTAGE.search(outcome.error))


def growth_rows(before: Usage, after: Usage) -> list[Row]:
    names = "proxy memory", "tensor heap", "heap mappings", "descriptors", "segments", "processes"
    rows = []
    for name, field, old, new, most in zip(
        names, Usage._fields, before, after, ALLOWED_GROWTH, strict=True
    ):
        if field.endswith("_bytes"):
            found, allowed = f"{old / _MB:.1f} -> {new / _MB:.1f} MB", f"+{most // _MB} MB"
        else:
            found, allowed = f"{old} -> {new}", f"+{most}"
        rows.append(Row(name, found, allowed, new - old > most))
    return rows
