import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from chaos import checks, scale
from chaos.checks import ALLOWED_GROWTH, Tally, growth_rows
from chaos.load import Outcome
from chaos.repository import MODEL_SOURCE
from chaos.server import Usage

LOST = "sequence 1 ended because its state was lost: the stub of x was killed by SIGKILL"


def killed(model, crash="a"):
    return f"model '{model}' failed: the stub of x was killed by SIGKILL (crash {crash})"


def chaos(tmp_path, *arguments, module="chaos"):
    command = ["env", f"TMPDIR={tmp_path}", sys.executable, "-m", module, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def breaches(outcomes, executions, **options):
    tally = Tally()
    tally.add([Outcome("plain", "0"), *outcomes], Counter([("plain", "0"), *executions]), **options)
    return [row.name for row in tally.rows(kills=10) if row.is_breach]


@pytest.mark.timeout(300)
def test_a_short_run_keeps_every_promise(tmp_path):
    run = chaos(tmp_path, "--kills=16", "--seed=1")
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"stubs killed +16 ", run.stdout)
    for trouble in (
        "files edited",
        "limits lowered",
        "readers stalled",
        "front ends killed",
        "models unloaded",
    ):
        assert re.search(rf"{trouble} +[1-9]", run.stdout)


@pytest.mark.timeout(300)
def test_a_short_soak_keeps_every_promise_through_every_disturbance(tmp_path):
    run = chaos(tmp_path, "--minutes=0.05", module="chaos.soak")
    assert run.returncode == 0, run.stdout + run.stderr
    for disturbance in "stubs killed", "models reloaded", "requests abandoned":
        assert re.search(rf"{disturbance} +[1-9]", run.stdout)


def test_a_run_fails_on_wrong_answers_and_second_executions(tmp_path):
    source = MODEL_SOURCE.read_text().replace("np.uint32(amount)", "np.uint32(amount + 1)")
    (tmp_path / "model.py").write_text(
        source.replace("requests).encode()", "requests).encode() * 2")
    )
    run = chaos(tmp_path, "--kills=0", f"--model={tmp_path / 'model.py'}")
    assert run.returncode == 1
    assert re.findall(r"(?m)^(.*?)  .*BREACH", run.stdout) == [checks.WRONG, checks.TWICE]


@pytest.mark.parametrize(
    ("outcomes", "executions", "breach"),
    [
        ([Outcome("plain", "1", error="timed out", endings=0)], [], checks.UNENDED),
        ([Outcome("stream", "1", endings=2)], [("stream", "1")], checks.UNENDED),
        ([Outcome("ensemble", "1")], [("plain", "1")], checks.UNRECORDED),
        ([Outcome("plain", "1", error="an input arrived corrupt")], [], checks.UNEXPLAINED),
        ([Outcome("sequence", "1", error=LOST)], [], checks.UNEXPLAINED),
        ([Outcome("plain", id, error=killed("plain")) for id in "12"], [], checks.UNSTARTED),
        (
            [Outcome("batched", id, error=killed("batched")) for id in "12"],
            [("batched", "1")],
            checks.UNSTARTED,
        ),
        (
            [Outcome("plain", id, error=killed("plain", id)) for id in "12345"],
            [],
            "kills just before a model's first line",
        ),
    ],
)
def test_each_broken_promise_is_a_breach(outcomes, executions, breach):
    assert breaches(outcomes, executions) == [breach]


def test_what_a_kill_must_cost_is_no_breach():
    outcomes = [
        Outcome("caller", "1", error=killed("plain")),
        Outcome("plain", "2", error=killed("plain", "b")),
        Outcome("sequence", "3", error=LOST, has_history=True),
    ]
    assert breaches(outcomes, [("caller", "1"), ("plain", "1")]) == []


@pytest.mark.parametrize(
    ("outcome", "has_run", "found"),
    [
        (Outcome("plain", "1", error="the server is out of memory"), True, []),
        (Outcome("plain", "1", error="reset", endings=0, is_cut=True), False, []),
        (Outcome("plain", "1", error="reset", endings=0, is_cut=True), True, [checks.UNENDED]),
        (Outcome("plain", "1", error="timed out", endings=0), False, [checks.UNENDED]),
        (Outcome("stream", "1", error="out of memory", endings=2), False, [checks.UNENDED]),
        (Outcome("plain", "1", error="internal error"), False, [checks.UNEXPLAINED]),
    ],
)
def test_a_shortage_excuses_only_a_clear_error_or_a_request_that_never_ran(outcome, has_run, found):
    executions = [("plain", "1")] * has_run
    assert breaches([outcome], executions, is_short=True) == found
    assert breaches([outcome], executions)


def test_a_killed_load_excuses_its_requests_only_where_loads_may_be_killed():
    outcome = Outcome("plain", "1", error="'plain' failed to load: the stub was killed by SIGKILL")
    assert breaches([outcome], []) == [checks.UNEXPLAINED]
    tally = Tally()
    tally.loads_may_be_killed = True
    tally.add([outcome, Outcome("plain", "2", error="model 'plain' was unloaded")], Counter())
    assert tally.breaches == {checks.UNEXPLAINED: 1}


def test_a_death_that_the_run_did_not_cause_is_a_breach():
    tally = Tally()
    lines = [f"the stub (pid {pid}) was killed; see `stubd crashes a`" for pid in (7, 8)]
    tally.add_log(lines, killed_pids={7})
    assert tally.breaches == {checks.UNKILLED: 1}


@pytest.mark.parametrize("field", Usage._fields)
def test_growth_past_its_allowance_is_a_breach(field):
    before = Usage(*[0] * len(Usage._fields))
    after = ALLOWED_GROWTH._replace(**{field: getattr(ALLOWED_GROWTH, field) + 1})
    found = [row.is_breach for row in growth_rows(before, after)]
    assert found == [each == field for each in Usage._fields]


def test_the_measurement_of_a_full_queue_ends_with_its_refusal():
    assert scale.queued(50)["refusal"].startswith("503 in ")
