"""Puts the results of one or more runs into the performance page, and draws them."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import report, tools
from bench.cases import CASES, CHARTED
from bench.figures import Result
from bench.many_cores import MANY_CORES

BEGIN, END = "<!-- results -->", "<!-- end of results -->"
CONTEXT = ("date", "machine", "stubd", "peers", "rounds")
HEADER = ["case", "stubd", "rival", "ratio", "p99", "CPU"]
LEGEND = (
    "The rival is Triton unless the case names another. Figures are medians of the rounds, in "
    "requests a second where they end in /s. The three ratios are of that figure, of p99 latency "
    "and of server CPU a request; above 1, stubd is better. In a sidecar row, stubd's figure "
    "is that of both servers together."
)


@dataclass(frozen=True)
class Row:
    name: str
    metric: str  # the figure that the row shows
    result: Result
    context: dict[str, str]


def merge(runs: Sequence[dict[str, Any]]) -> list[Row]:
    """A later run's case replaces an earlier one's. Cases that no longer exist are dropped."""
    rows = {case["name"]: _row(case, run) for run in runs for case in run["cases"]}
    return [rows[case.name] for case in (*CASES, *MANY_CORES) if case.name in rows]


def _row(case: dict[str, Any], run: dict[str, Any]) -> Row:
    result = Result(case["rounds"], case["failure"], case["skipped"])
    has_rate = result.values("stubd", "throughput") or not case["goals"]
    metric = "throughput" if has_rate else case["goals"][0]["metric"]
    return Row(case["name"], metric, result, {key: run[key] for key in CONTEXT})


def markdown(rows: Sequence[Row]) -> str:
    notes = [f"- {row.name}: {note}." for row in rows if (note := _note(row))]
    context = [f"- {key}: {_context(rows, key)}" for key in CONTEXT]
    table = report.table(HEADER, [_cells(row) for row in rows])
    return "\n\n".join(filter(None, [LEGEND, table, "\n".join(notes), "\n".join(context)]))


def _cells(row: Row) -> list[str]:
    figures = [_figure(row, server) for server in ("stubd", row.result.rival)]
    ratios = [row.result.ratio(metric) for metric in (row.metric, "p99", "cpu")]
    return [row.name, *figures, *("-" if ratio is None else f"{ratio:.2f}×" for ratio in ratios)]


def _figure(row: Row, server: str) -> str:
    text = report.shown(row.result, server, row.metric)
    return f"{text}/s" if row.metric == "throughput" and text != "-" else text


def _note(row: Row) -> str:
    """A failure's text is left out: it quotes commands and logs, with this machine's paths."""
    result = row.result
    if result.failure:
        return "**FAILED**"
    if result.skipped:
        return f"skipped, because {result.skipped}"
    if note := report.describe_first_process(result):
        return note
    if result.values("stubd", "relative"):
        reference = next(case.relative_to for case in CASES if case.name == row.name)
        relative = report.shown(result, "stubd", "relative")
        return f'stubd\'s p50 is {relative} times that of "{reference}"'
    return (
        report.describe_overhead(result)
        or report.describe_floor(result)
        or report.describe_share(result)
    )


def _context(rows: Sequence[Row], key: str) -> str:
    values = [row.context[key][:10] if key == "date" else row.context[key] for row in rows]
    return "; ".join(dict.fromkeys(values))


def charted(rows: Sequence[Row]) -> dict[str, float]:
    """The ratios that the chart shows, by case."""
    ratios = {row.name: row.result.ratio(row.metric) for row in rows}
    return {name: ratio for name in CHARTED if (ratio := ratios.get(name))}


def with_results(page: str, results: str) -> str:
    before, begin, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"the page needs a line {BEGIN} and, after it, {END}")
    return f"{before}{BEGIN}\n{results}\n{END}{after}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="later files win, case by case")
    page = tools.BENCH.parent / "docs" / "performance.md"
    parser.add_argument("--page", type=Path, default=page, help="the chart goes beside it")
    args = parser.parse_args()
    try:
        from bench.chart import draw

        rows = merge([json.loads(path.read_text()) for path in args.results])
        if not rows:
            raise ValueError("the results hold no case that the benchmark knows")
        text = with_results(args.page.read_text(), markdown(rows))
        draw(charted(rows), args.page.with_suffix(".svg"))
        args.page.write_text(text)
    except ModuleNotFoundError as error:
        parser.error(f"{error}: pip install --editable '.[bench]'")
    except KeyError as error:
        parser.error(f"a results file has no {error}: is it from `python -m bench`?")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
