from bench.cases import select
from bench.figures import Better, Result, Under, goals_met
from bench.report import markdown
from bench.servers import SERVERS


def result_of(metric, **servers):
    return Result({name: [{metric: v} for v in values] for name, values in servers.items()})


def test_a_ratio_pairs_the_two_turns_of_each_round():
    result = result_of("throughput", stubd=[200, 400, 500], triton=[100, 200, 100])
    assert result.median("stubd", "throughput") == 400
    assert result.median("triton", "throughput") == 100
    assert result.ratio("throughput") == 2


def test_a_lower_cost_gives_a_ratio_above_one():
    assert result_of("cpu", stubd=[1], triton=[4]).ratio("cpu") == 4


def test_a_cost_of_zero_gives_no_ratio():
    assert result_of("idle_cpu", stubd=[0], triton=[0.02]).ratio("idle_cpu") is None


def test_rounds_in_which_the_rival_gives_no_answer_count_towards_the_ratio():
    assert result_of("throughput", stubd=[20] * 3, triton=[2, 0, 0]).ratio("throughput") is None
    assert result_of("throughput", stubd=[20] * 3, triton=[2, 4, 0]).ratio("throughput") == 10


def test_one_missed_goal_fails_the_verdict():
    result = result_of("time", stubd=[1], triton=[2])
    assert goals_met((Better("time", 2),), result) is True
    assert goals_met((Better("time", 2), Under("time", 0.5)), result) is False


def test_one_server_alone_settles_only_limits():
    result = result_of("time", stubd=[1])
    assert goals_met((Better("time", 2),), result) is None
    assert goals_met((Under("time", 2),), result) is True


def test_a_relative_time_compares_each_server_with_itself():
    result = result_of("p50", stubd=[8], triton=[150])
    result.relate_to(result_of("p50", stubd=[1], triton=[2]))
    assert [result.median(server, "relative") for server in SERVERS] == [8, 75]


def test_selecting_a_case_brings_its_reference_first():
    reference, case = select(["256,000"], SERVERS)
    assert case.relative_to == reference.name


def test_the_table_shows_medians_ratios_and_failures():
    cases = select(["start to ready"], SERVERS)
    results = {
        cases[0].name: result_of("time", stubd=[0.01], triton=[2]),
        cases[1].name: Result(failure="stubd: exited\nIts log ends:"),
    }
    text = markdown(cases, results, {})
    assert "| 10 ms / 2 s (**200.00×**) |" in text
    assert "| yes |" in text
    assert "| **FAILED** |" in text
    assert "stubd: exited" in text
