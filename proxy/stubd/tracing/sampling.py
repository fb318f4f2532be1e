"""Which requests are traced: the server's settings, and what each model overrides."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

_SERVER = ""  # in place of a model's name


class Sampler:
    def __init__(self, initial: Mapping[str, int]) -> None:
        self._initial = initial
        self._settings = {_SERVER: dict(initial)}  # by model; only what it overrides
        self._seen: Counter[str] = Counter()

    @property
    def is_on(self) -> bool:
        return any(settings.get("trace_level") for settings in self._settings.values())

    def settings(self, model: str) -> dict[str, int]:
        return self._settings[_SERVER] | self._settings.get(model, {})

    def update(self, model: str, changes: Mapping[str, int | None]) -> None:
        """Applies changes. None resets a model's setting to the server's, and that to its flag."""
        merged = {**self._settings.get(model, {}), **changes}
        kept = {key: value for key, value in merged.items() if value is not None}
        self._settings[model] = {**self._initial, **kept} if model == _SERVER else kept

    def takes_next(self, model: str) -> bool:
        """Counts one request, and returns whether to trace it."""
        rate_owner, count_owner = (
            model if key in self._settings.get(model, ()) else _SERVER
            for key in ("trace_rate", "trace_count")
        )
        rate, budget = self._settings[rate_owner]["trace_rate"], self._settings[count_owner]
        self._seen[rate_owner] += 1
        if not rate or not budget["trace_count"] or self._seen[rate_owner] % rate:
            return False
        if budget["trace_count"] > 0:
            budget["trace_count"] -= 1
        return True
