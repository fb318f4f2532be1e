import json

import pytest

from bench import publish, report
from bench.cases import CASES, CHARTED
from bench.figures import Result

SMALL = "small, gRPC, concurrency 16"
MOSEC = "small, JSON, concurrency 16, against mosec"
MINILM = "MiniLM, one sentence, gRPC"


def run_of(results, date="2026-01-02T03:04:05"):
    context = dict.fromkeys(publish.CONTEXT, "x") | {"date": date, "command": "/home/me/python"}
    return json.loads(json.dumps(report.as_json(CASES, results, context)))


def load(**rates):
    return Result(
        {
            name: [{"throughput": rate, "p50": 1 / rate, "p99": 0.01, "cpu": 2 / rate}]
            for name, rate in rates.items()
        }
    )


def test_a_later_run_replaces_only_its_own_cases():
    first = run_of({SMALL: load(stubd=200, triton=100), MOSEC: load(stubd=500, mosec=100)})
    rows = publish.merge([first, run_of({SMALL: load(stubd=400, triton=100)})])
    assert [(row.name, row.result.ratio(row.metric)) for row in rows] == [(SMALL, 4), (MOSEC, 5)]


def test_the_chart_shows_its_own_cases_and_all_of_them_exist():
    rows = publish.merge([run_of({case.name: load(stubd=300, triton=100) for case in CASES})])
    assert publish.charted(rows) == dict.fromkeys(CHARTED, 3)


def test_a_row_shows_both_figures_and_the_ratios():
    text = publish.markdown(publish.merge([run_of({SMALL: load(stubd=200, triton=100)})]))
    assert "| 200/s | 100/s | 2.00× | 1.00× | 2.00× |\n" in text
    assert "- date: 2026-01-02\n" in text


def test_a_real_model_shows_its_overhead_over_a_direct_call():
    rows = publish.merge([run_of({MINILM: load(stubd=125, triton=100, direct=200)})])
    assert "takes 5 ms (p50); stubd adds 3 ms, Triton adds 5 ms" in publish.markdown(rows)


def test_the_floor_is_shown_as_a_multiple_of_triton():
    rows = publish.merge([run_of({SMALL: load(stubd=1500, triton=1000, floor=2500)})])
    assert "does 2,500 a second, 2.50 times Triton" in publish.markdown(rows)


def test_a_share_of_the_best_possible_is_noted():
    result = Result({"stubd": [{"throughput": 15, "share": 0.75}], "triton": [{"throughput": 0}]})
    name = "overload, twice the capacity, timely answers"
    text = publish.markdown(publish.merge([run_of({name: result})]))
    assert "| 15/s | 0/s | - | - | - |\n" in text
    assert "stubd reaches 75% of the best possible" in text


def test_a_failure_is_shown_without_the_paths_of_the_machine():
    text = publish.markdown(publish.merge([run_of({SMALL: Result(failure="/home/me/wrk died")})]))
    assert "**FAILED**" in text
    assert "/home" not in text


def test_only_the_text_between_the_marks_is_replaced():
    page = f"before\n{publish.BEGIN}\n%s\n{publish.END}\nafter\n"
    assert publish.with_results(page % "old", "new") == page % "new"


@pytest.mark.parametrize("page", ["", publish.BEGIN, publish.END + publish.BEGIN])
def test_a_page_without_both_marks_is_refused(page):
    with pytest.raises(ValueError, match="the page needs"):
        publish.with_results(page, "new")
