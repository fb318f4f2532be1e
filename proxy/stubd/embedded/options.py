"""Checks the keywords of `stubd.Server`, and turns them into settings."""

from __future__ import annotations

import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from stubd.base.settings import Settings
from stubd.base.settings_checks import conflicts
from stubd.repository.cloud.urls import is_url

_TYPES = get_type_hints(Settings)
# There are no listeners, and the log and the terminal are the program's own.
_WITHOUT_EFFECT = (
    "http",
    "grpc",
    "metrics",
    "host",
    "cors",
    "api_keys",
    "log_",
    "access_log",
    "debug",
    "front_ends",
)
_KEYWORDS = [
    name
    for name in _TYPES
    if not name.endswith("_repository")
    and (name == "log_verbose" or not any(word in name for word in _WITHOUT_EFFECT))
]


def settings_for(repositories: Sequence[str | os.PathLike[str]], given: dict[str, Any]) -> Settings:
    if not repositories:
        raise TypeError('a server needs a model repository: stubd.Server("models")')
    values = {name: _checked(name, value) for name, value in given.items()}
    # Explicit, so that `load` and `unload` work.
    mode = values.setdefault("model_control_mode", "none" if values.get("watch") else "explicit")
    if mode == "explicit":
        values.setdefault("load_model", ["*"])
    values["model_repository"] = [_path(each) for each in repositories if not is_url(each)]
    values["cloud_repository"] = list(filter(is_url, repositories))
    settings = Settings(**values, allow_http=False, allow_grpc=False, allow_metrics=False)
    for conflict in conflicts(settings):
        raise ValueError(conflict)
    return settings


def _checked(name: str, value: Any) -> Any:
    if name not in _KEYWORDS:
        nearest = difflib.get_close_matches(name, _KEYWORDS, n=1)
        advice = f" Did you mean '{nearest[0]}'?" if nearest else ""
        if name in _TYPES:
            advice = " It is for `stubd serve` only."
        raise TypeError(f"stubd.Server has no setting '{name}'.{advice}")
    wanted = _TYPES[name]
    if wanted == Path | None:
        return None if value is None else _path(value)
    if get_origin(wanted) is Literal:
        if value not in get_args(wanted):
            raise ValueError(f"{name} must be one of {list(get_args(wanted))}, not {value!r}")
        return value
    _check_type(name, value, wanted)
    return value


def _check_type(name: str, value: Any, wanted: Any) -> None:
    kind = get_origin(wanted) or wanted
    if not isinstance(value, (int, float) if kind is float else kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
    if kind in (int, float) and not value >= 0:
        raise ValueError(f"{name} must be 0 or more, not {value}")
    if isinstance(value, list):
        for item in value:
            _check_type(f"an item in {name}", item, *get_args(wanted))
    elif isinstance(value, dict):
        key_type, value_type = get_args(wanted)
        for key, item in value.items():
            _check_type(f"a key of {name}", key, key_type)
            _check_type(f"{name}[{key!r}]", item, value_type)


def _path(path: str | os.PathLike[str]) -> Path:
    """Makes a path absolute, since the program may change its directory later."""
    return Path(path).expanduser().absolute()
