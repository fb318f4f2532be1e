import numpy as np
import pytest

from stubd.inference.traffic import HISTOGRAM_SECONDS, NO_TRAFFIC, LastMinute, Latencies, Totals

SECOND = 10**9


def test_the_histogram_counts_each_latency_under_the_first_bound_that_holds_it():
    latencies = Latencies()
    latencies.recent.extend([0, 100_000, 100_001])
    latencies.fold()
    latencies.recent.extend([60 * SECOND, 10**6 * SECOND])
    assert latencies.histogram() == [2, 1, *[0] * (len(HISTOGRAM_SECONDS) - 3), 1, 1]
    assert latencies.total_ns == 200_001 + 1_000_060 * SECOND


@pytest.mark.parametrize("scale", [1e5, 1e7, 1e10])
def test_quantiles_are_within_one_percent(scale):
    samples = (np.random.default_rng(0).lognormal(size=1000) * scale).astype(int)
    latencies, minute = Latencies(), LastMinute(0)
    minute.begin_slice(0, Totals(latencies.fold(), 0, 0, 0))
    latencies.recent.extend(samples.tolist())
    summary = minute.summary(10 * SECOND, Totals(latencies.fold(), 0, 0, 0))
    exact = np.sort(samples)[[499, 989]] / 1e6
    assert [summary["p50_ms"], summary["p99_ms"]] == pytest.approx(exact, rel=0.011)
    assert summary["requests_per_second"] == 100


def test_the_summary_forgets_what_is_over_a_minute_old():
    latencies, minute = Latencies(), LastMinute(0)
    minute.begin_slice(100 * SECOND, Totals(latencies.fold(), 0, 0, 0))
    latencies.recent.extend([SECOND] * 50)
    minute.begin_slice(150 * SECOND, Totals(latencies.fold(), 3, 53, 53))
    latencies.recent.extend([10**6] * 10)
    totals = Totals(latencies.fold(), 4, 55, 64)
    assert minute.summary(155 * SECOND, totals)["errors"] == 4
    assert minute.summary(165 * SECOND, totals) == {
        "requests_per_second": 0.2,
        "errors": 1,
        "p50_ms": pytest.approx(1, rel=0.01),
        "p99_ms": pytest.approx(1, rel=0.01),
        "mean_batch_size": 5.5,
    }
    assert minute.summary(210 * SECOND, totals) == NO_TRAFFIC
