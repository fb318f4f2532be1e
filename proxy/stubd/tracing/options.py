"""Parses and checks `--trace-config` and the settings of the trace API."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from stubd.base.errors import ServingError
from stubd_shm.codes import Code

OPENTELEMETRY = "opentelemetry"
# By their names in the API. The level is 1 for TIMESTAMPS and 0 for OFF.
DEFAULTS = {"trace_level": 0, "trace_rate": 1000, "trace_count": -1, "log_frequency": 0}
_BATCHING = {
    "bsp_max_queue_size": "max_queue_size",
    "bsp_schedule_delay": "schedule_delay_millis",
    "bsp_max_export_batch_size": "max_export_batch_size",
}


@dataclass
class TraceOptions:
    mode: str = "triton"
    sampling: dict[str, int] = field(default_factory=DEFAULTS.copy)
    url: str | None = None  # None: the OTEL_EXPORTER_OTLP_* variables decide
    resource: dict[str, str] = field(default_factory=dict)
    batching: dict[str, Any] = field(default_factory=dict)  # for BatchSpanProcessor
    ignored: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, flags: Sequence[str]) -> TraceOptions:
        options, levels = cls(), []
        for flag in flags:
            key, _, text = flag.partition("=")
            try:
                if key == "level":
                    levels.append(text)
                    options.sampling["trace_level"] = parse_setting("trace_level", levels)
                else:
                    options._take(key, text)
            except ServingError as error:
                raise ServingError(f"--trace-config {key}: {error.message}") from None
        options.check_level(options.sampling["trace_level"])
        unused = "triton," if options.mode == OPENTELEMETRY else ("triton,", f"{OPENTELEMETRY},")
        options.ignored = [flag.partition("=")[0] for flag in flags if flag.startswith(unused)]
        return options

    def check_level(self, level: int) -> None:
        if level and self.mode != OPENTELEMETRY:
            raise ServingError(
                "stubd does not write Triton's trace files. To trace, start it with "
                "--trace-config mode=opentelemetry --trace-config opentelemetry,url=URL",
                Code.UNSUPPORTED,
            )

    def _take(self, key: str, text: str) -> None:
        mode, _, name = key.partition(",")
        if key == "mode":
            self.mode = text.lower()
            if self.mode not in ("triton", OPENTELEMETRY):
                raise ServingError(f"expected triton or opentelemetry, got: {text}")
        elif key in ("rate", "count"):
            self.sampling[f"trace_{key}"] = parse_setting(f"trace_{key}", [text])
        elif key == "opentelemetry,url":
            self.url = _url(text)
        elif key == "opentelemetry,resource":
            attribute, equals, value = text.partition("=")
            if not (attribute and equals):
                raise ServingError(f"expected KEY=VALUE, got: {text}")
            self.resource[attribute] = value
        elif mode == OPENTELEMETRY and name in _BATCHING:
            self.batching[_BATCHING[name]] = _whole_number(name, [text], least=1)
        elif key not in ("triton,file", "triton,log-frequency"):
            raise ServingError(
                "there is no such setting. There are mode, level, rate and count, and after "
                f"'opentelemetry,' url, resource, {', '.join(_BATCHING)}"
            )


def parse_setting(key: str, texts: Sequence[str]) -> int:
    if key == "trace_file":
        raise ServingError(
            "trace file location can not be updated through network protocol", Code.UNSUPPORTED
        )
    if key not in DEFAULTS:
        raise ServingError(f"'{key}' is no trace setting that can change; use {list(DEFAULTS)}")
    if key != "trace_level":
        return _whole_number(key, texts, least=-1 if key == "trace_count" else 0)
    levels = {text.upper() for text in texts}
    if "TENSORS" in levels:
        raise ServingError("stubd does not trace tensors; use TIMESTAMPS", Code.UNSUPPORTED)
    if levels not in ({"OFF"}, {"TIMESTAMPS"}):
        raise ServingError(f"Expect 'trace_level' to be OFF or TIMESTAMPS, got: {list(texts)}")
    return int("TIMESTAMPS" in levels)


def _whole_number(key: str, texts: Sequence[str], least: int) -> int:
    text = ",".join(texts)
    if not re.fullmatch(r"-?[0-9]{1,10}", text) or int(text) < least:
        raise ServingError(
            f"Unable to parse '{key}', got: {text}. It must be a whole number, {least} or more."
        )
    return int(text)


def _url(text: str) -> str:
    url = text if "://" in text else f"http://{text}"  # Triton's manual leaves the scheme out
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        # Not shown, since it may hold a password.
        raise ServingError("expected an OTLP/HTTP address, such as http://HOST:4318/v1/traces")
    return url
