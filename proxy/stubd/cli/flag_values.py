"""How the text of a flag becomes a setting's value."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from stubd.base.settings import BOOLEANS, ApiKey, ResourceLimit

_RESTRICTABLE_APIS = (
    "health",
    "metadata",
    "inference",
    "shared-memory",
    "model-config",
    "model-repository",
    "statistics",
    "trace",
    "logging",
)


def _match(pattern: str, text: str, form: str) -> tuple[str, ...]:
    found = re.fullmatch(pattern, text, re.DOTALL)
    if found is None:
        raise ValueError(f"expected {form}")
    return found.groups("")


def _boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError("expected true or false")
    return BOOLEANS[text.lower()]


def _count(text: str) -> int:
    return int(_match(r"(\d+)", text, "a whole number, 0 or more")[0])


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError("expected a number, 0 or more")
    return number


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError("expected a port from 1 to 65535, or 0 for any free one")
    return int(text)


def _level(text: str) -> int:
    return int(BOOLEANS[text.lower()]) if text.lower() in BOOLEANS else _count(text)


def _path(text: str) -> Path:
    if not text:
        raise ValueError("expected a path")
    # A shell leaves the tilde in --flag=~/models alone.
    return Path(os.path.expanduser(text))


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"expected a regular expression: {error}") from None
    return text


def _choice(text: str, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if choice.lower() == text.lower():
            return choice
    raise ValueError(f"expected one of {', '.join(choices)}")


def _resource(text: str) -> ResourceLimit:
    name, amount, device = _match(r"([^:]+):(\d+)(?::(\d+))?", text, "NAME:COUNT[:DEVICE]")
    return ResourceLimit(name, int(amount), int(device) if device else None)


def _trace_setting(text: str) -> str:
    return _match(r"([^=]+=.+)", text, "[MODE,]KEY=VALUE")[0]


def _add_setting(settings: dict[str, str], text: str) -> None:
    key, value = _match(r"([^=]+)=(.+)", text, "KEY=VALUE")
    settings[key] = value


def _add_gpu_size(sizes: dict[int, int], text: str) -> None:
    gpu, size = _match(r"(\d+):(\d+)", text, "GPU:BYTES")
    sizes[int(gpu)] = int(size)


def _add_named_setting(settings: dict[str, dict[str, str]], text: str) -> None:
    # With no name, Triton means every backend.
    name, key, value = _match(r"(?:([^,=]+),)?([^,=]+)=(.+)", text, "NAME,KEY=VALUE")
    settings.setdefault(name, {})[key] = value


def _add_restriction(keys: dict[str, ApiKey], text: str) -> None:
    apis, header, value = _match(r"([^:]+):([^=]+)=(.+)", text, "API[,API]:HEADER=VALUE")
    for word in apis.split(","):
        api = _choice(word, _RESTRICTABLE_APIS)
        if api in keys:
            raise ValueError(f"restricted api '{api}' can not be specified in multiple groups")
        keys[api] = ApiKey(header, value)


# By a setting's type: the placeholder in --help, and the parser of one value. The parser of a
# dict adds to the dict that it is given.
_BY_TYPE: dict[Any, tuple[str, Callable[..., Any]]] = {
    bool: ("BOOL", _boolean),
    int: ("N", _count),
    int | None: ("N", _count),
    float: ("N", _number),
    str: ("TEXT", str),
    Path | None: ("PATH", lambda text: _path(text) if text else None),
    list[Path]: ("DIR", _path),
    list[str]: ("TEXT", str),
    list[ResourceLimit]: ("NAME:COUNT[:DEVICE]", _resource),
    dict[int, int]: ("GPU:BYTES", _add_gpu_size),
    dict[str, str]: ("KEY=VALUE", _add_setting),
    dict[str, dict[str, str]]: ("NAME,KEY=VALUE", _add_named_setting),
    dict[str, ApiKey]: ("API[,API]:HEADER=VALUE", _add_restriction),
}
# Settings that are narrower than their type, by how their name ends.
_BY_ENDING: dict[str, tuple[str, Callable[..., Any]]] = {
    "_port": ("PORT", _port),
    "_pattern": ("REGEX", _pattern),
    "cloud_repository": ("URL", str),
    "log_verbose": ("N", _level),
    "trace_config": ("SETTING", _trace_setting),
}


def syntax_of(name: str, kind: Any) -> tuple[str, Callable[..., Any]]:
    """A setting's placeholder in --help, and the parser of one value, which raises ValueError."""
    if get_origin(kind) is Literal:
        choices = get_args(kind)
        return "|".join(choices), lambda text: _choice(text, choices)
    for ending, syntax in _BY_ENDING.items():
        if name.endswith(ending) and kind is not bool:
            return syntax
    return _BY_TYPE[kind]
