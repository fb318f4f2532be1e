"""Parses and checks `--metrics-config`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.settings import BOOLEANS


@dataclass(frozen=True)
class MetricsOptions:
    counter_latencies: bool = True
    summary_latencies: bool = False
    histogram_latencies: bool = False
    summary_quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)

    @classmethod
    def parse(cls, written: dict[str, str]) -> MetricsOptions:
        keys = [field.name for field in fields(cls)]
        values: dict[str, Any] = {}
        for key, text in written.items():
            if key not in keys:
                raise ServingError(f"--metrics-config has no '{key}'; it has {', '.join(keys)}")
            if key == "summary_quantiles":
                values[key] = _quantiles(text)
            elif text.lower() in BOOLEANS:
                values[key] = BOOLEANS[text.lower()]
            else:
                raise ServingError(f"--metrics-config {key} must be true or false, not '{text}'")
        return cls(**values)


def _quantiles(text: str) -> tuple[float, ...]:
    """Parses QUANTILE:ERROR pairs. ERROR is ignored, since stubd's ranks are exact."""
    try:
        quantiles = sorted({float(pair.partition(":")[0]) for pair in text.split(",")})
    except ValueError:
        quantiles = []
    if not quantiles or not all(0 <= quantile <= 1 for quantile in quantiles):
        raise ServingError(
            "--metrics-config summary_quantiles must be QUANTILE:ERROR pairs with quantiles from "
            f"0 to 1, such as 0.5:0.05,0.99:0.001, not '{text}'"
        )
    return tuple(quantiles)
