"""The STUBD_* environment variables, each of which stands for a flag of `stubd serve`."""

from __future__ import annotations

import difflib
import os
import shlex
from collections.abc import Collection, Iterator

from stubd.base.errors import ServingError


def variable_for(setting: str) -> str:
    return f"STUBD_{setting.upper()}"


def values_of(setting: str, *, repeats: bool) -> list[str]:
    """The values in a setting's variable. If the flag `repeats`, it is split as by a shell."""
    variable = variable_for(setting)
    text = os.environ.get(variable, "")
    # For a Service named stubd-http, Kubernetes sets STUBD_HTTP_PORT=tcp://10.0.0.1:8000.
    if not text or (setting.endswith("_port") and text.startswith("tcp://")):
        return []
    try:
        return shlex.split(text) if repeats else [text]
    except ValueError as error:
        raise ServingError(f"invalid value for {variable}: {str(error).lower()}") from None


def misspelt_variables(settings: Collection[str]) -> Iterator[str]:
    """Warns of near misses only, since Kubernetes makes up STUBD_* names of its own."""
    known = {variable_for(setting) for setting in settings}
    for variable in sorted(os.environ.keys() - known):
        if variable.startswith("STUBD_"):
            for nearest in difflib.get_close_matches(variable, known, n=1, cutoff=0.88):
                yield f"{variable} is ignored: there is no such setting. Did you mean {nearest}?"
