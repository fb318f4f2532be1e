import math
import random

import numpy as np
import pytest

from stubd.base.errors import ServingError
from stubd.metrics.distributions import Summary
from stubd.metrics.options import MetricsOptions

SECOND = 10**9


@pytest.mark.parametrize("seed", range(5))
def test_quantiles_are_within_one_percent(seed):
    chance, summary = random.Random(seed), Summary()
    microseconds = [int(chance.lognormvariate(8, 3)) for _ in range(2000)]
    for index, each in enumerate(microseconds):
        summary.observe(each * 1000, now_ns=index * SECOND // 50)
    for quantile, found in summary.quantiles_us([0, 0.5, 0.99, 1], now_ns=40 * SECOND):
        exact = np.quantile(microseconds, quantile, method="inverted_cdf")
        assert found == pytest.approx(exact, rel=0.01)


def test_quantiles_forget_after_a_minute_but_the_count_does_not():
    summary = Summary()
    summary.observe(9000, now_ns=0)
    summary.observe(1000, now_ns=30 * SECOND)
    assert summary.quantiles_us([1], now_ns=59 * SECOND) == [(1, 9)]
    assert summary.quantiles_us([1], now_ns=60 * SECOND) == [(1, 1)]
    assert math.isnan(summary.quantiles_us([1], now_ns=90 * SECOND)[0][1])
    assert (summary.count, summary.total_ns) == (2, 10_000)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ({"summary_latency": "true"}, "has no 'summary_latency'; it has .*summary_latencies"),
        ({"counter_latencies": "maybe"}, "true or false, not 'maybe'"),
        ({"summary_quantiles": "95:0.1"}, "from 0 to 1"),
        ({"summary_quantiles": "nan:0.1"}, "from 0 to 1"),
        ({"summary_quantiles": "0.5:0.1,"}, "QUANTILE:ERROR"),
    ],
)
def test_a_bad_metrics_config_is_refused_with_its_cause(written, cause):
    with pytest.raises(ServingError, match=cause):
        MetricsOptions.parse(written)
