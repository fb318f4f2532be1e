"""Turns results into Markdown and JSON."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from bench.cases import Case
from bench.figures import AtLeast, Better, Goal, Result, Sample, goals_met
from bench.footprint import ColdRequest, ManyModels, ScaleUp, SharedWeights
from bench.probes import AtRest, Recovery, Start


def digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 0:
        return f"-{duration(-seconds)}"
    if seconds < 1e-3:
        return f"{digits(seconds * 1e6)} µs"
    return f"{digits(seconds * 1e3)} ms" if seconds < 1 else f"{digits(seconds)} s"


METRICS: dict[str, tuple[str, Callable[[float], str]]] = {
    "throughput": ("requests/s", digits),
    "p50": ("p50", duration),
    "p99": ("p99", duration),
    "cpu": ("server CPU a request", duration),
    "client_cpu": ("client CPU a request", duration),
    "first_cpu": ("first process's CPU", duration),
    "relative_first_cpu": ("first process's relative CPU", digits),
    "relative": ("relative p50", digits),
    "share": ("share of the best possible", lambda share: f"{share:.0%}"),
    "time": ("time", duration),
    "memory": ("memory", lambda size: f"{digits(size / 2**20)} MiB"),
    "growth": ("memory", lambda times: f"{times:.2f}× that of one"),
    "idle_cpu": ("CPU", lambda cores: f"{cores:.2%} of a core"),
}
ONE_FIGURE = Start, AtRest, Recovery, SharedWeights, ManyModels, ColdRequest, ScaleUp
LOAD_COLUMNS = ("throughput", "p50", "p99", "cpu")


def describe_sample(sample: Sample) -> str:
    known = [metric for metric in sample if metric in METRICS]
    return ", ".join(f"{METRICS[m][0]} {METRICS[m][1](sample[m])}" for m in known)


def describe_goal(goal: Goal) -> str:
    label, show = METRICS[goal.metric]
    if isinstance(goal, AtLeast):
        return f"{label} at least {show(goal.floor)}"
    if not isinstance(goal, Better):
        return f"{label} under {show(goal.limit)}"
    if goal.metric == "throughput":
        return "no slower" if goal.times == 1 else f"{goal.times:g}×"
    if goal.times == 1:
        return f"{label} no worse"
    if goal.times < 1:
        return f"under {1 / goal.times:g}× the {label}"
    return f"1/{goal.times:g} the {label}"


def describe_goals(goals: Sequence[Goal]) -> str:
    return ", ".join(map(describe_goal, goals)) or "-"


def describe_overhead(result: Result) -> str:
    """What each server adds to a direct call. Empty if the model was not called directly."""
    added = [
        f"{label} adds {duration(overhead)}"
        for server, label in (("stubd", "stubd"), ("triton", "Triton"))
        if (overhead := result.overhead(server)) is not None
    ]
    direct = shown(result, "direct", "p50")
    return f"a direct call takes {direct} (p50); {', '.join(added)}" if added else ""


def describe_floor(result: Result) -> str:
    """A note on the floor (workers/floor.py). Empty unless that ran beside Triton."""
    floor, triton = (result.median(server, "throughput") for server in ("floor", "triton"))
    if not floor or not triton:
        return ""
    return (
        f"a Python server that only echoes the JSON does {floor:,.0f} a second, "
        f"{floor / triton:.2f} times Triton"
    )


def describe_share(result: Result) -> str:
    """How near stubd came to the best possible. Empty unless the case measures that."""
    share = shown(result, "stubd", "share")
    return "" if share == "-" else f"stubd reaches {share} of the best possible"


def describe_first_process(result: Result) -> str:
    """What front ends take off the first process. Empty unless the rival is stubd with none."""
    if result.rival != "one_process" or not (ratio := result.ratio("first_cpu")):
        return ""
    ours, theirs = (shown(result, server, "first_cpu") for server in ("stubd", "one_process"))
    note = f"the first process takes {ours} a request against {theirs}, or 1/{ratio:.1f}"
    if result.values("stubd", "relative_first_cpu"):
        note += (
            f", and {shown(result, 'stubd', 'relative_first_cpu')} times its time for a small one"
        )
    return note


def shown(result: Result, server: str, metric: str) -> str:
    value = result.median(server, metric)
    return "-" if value is None else METRICS[metric][1](value)


def markdown(cases: Sequence[Case], results: dict[str, Result], context: dict[str, str]) -> str:
    loads, others, notes = [], [], []
    for case in cases:
        result = results[case.name]
        if not isinstance(case.probe, ONE_FIGURE):
            loads.append(_row(case, result, LOAD_COLUMNS))
        else:
            others.append(_row(case, result, [case.goals[0].metric]))
        if result.failure or result.skipped:
            notes.append(f"- {case.name}: {(result.failure or result.skipped).splitlines()[0]}")
        elif (
            overhead := describe_overhead(result)
            or describe_floor(result)
            or describe_share(result)
            or describe_first_process(result)
        ):
            notes.append(f"- {case.name}: {overhead}")
        elif case.relative_to:
            relative = _medians(result, "relative")
            notes.append(f'- Relative p50 of "{case.name}" to "{case.relative_to}": {relative}')
    sections = [
        "Each cell is stubd / its rival, as medians of the rounds. The ratio is the median of "
        "the rounds' own ratios; above 1, stubd is better.",
        table(["case", *(METRICS[m][0] for m in LOAD_COLUMNS), "goal", "met"], loads),
        table(["case", "result", "goal", "met"], others),
        "\n".join(notes),
        "\n".join(f"- {key}: {value}" for key, value in context.items()),
    ]
    return "\n\n".join(filter(None, sections))


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _row(case: Case, result: Result, metrics: Sequence[str]) -> list[str]:
    cells = [_cell(result, metric) for metric in metrics]
    return [case.name, *cells, describe_goals(case.goals), verdict(case.goals, result)]


def _cell(result: Result, metric: str) -> str:
    ratio = result.ratio(metric)
    return _medians(result, metric) + ("" if ratio is None else f" (**{ratio:.2f}×**)")


def _medians(result: Result, metric: str) -> str:
    return " / ".join(shown(result, server, metric) for server in ("stubd", result.rival))


def verdict(goals: tuple[Goal, ...], result: Result) -> str:
    if result.failure:
        return "**FAILED**"
    if result.skipped:
        return "skipped"
    return {True: "yes", False: "**no**", None: "-"}[goals_met(goals, result)]


def as_json(
    cases: Sequence[Case], results: dict[str, Result], context: dict[str, str]
) -> dict[str, Any]:
    done = [case for case in cases if case.name in results]
    return {**context, "cases": [_case_as_json(case, results[case.name]) for case in done]}


def _case_as_json(case: Case, result: Result) -> dict[str, Any]:
    metrics = [m for m in METRICS if any(result.values(server, m) for server in result.rounds)]
    return {
        "name": case.name,
        "goals": [asdict(goal) for goal in case.goals],
        "met": goals_met(case.goals, result),
        "medians": {s: {m: result.median(s, m) for m in metrics} for s in result.rounds},
        "ratios": {metric: result.ratio(metric) for metric in metrics},
        **asdict(result),
    }
