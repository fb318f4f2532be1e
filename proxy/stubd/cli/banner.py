"""What the server prints once it has started: its models, its addresses and a request to try."""

from __future__ import annotations

import math
import shlex
from typing import Any
from urllib.parse import quote

import orjson

from stubd.base.log import write_to_stdout
from stubd.base.settings import Settings
from stubd.cli.screen import Screen, text
from stubd.inference.model import Model
from stubd.repository.index import index_rows
from stubd.server.runtime import Runtime
from stubd.status.servers import reachable

_MOST_EXAMPLE_ELEMENTS = 32
_EXAMPLE_VALUES = {"boolean": False, "integer": 1, "number": 1, "string": "hello"}


def print_banner(runtime: Runtime, settings: Settings, *, serving: bool) -> None:
    rows, reasons = [], []
    for entry in runtime.repository.entries:
        for row in index_rows(entry):
            model = entry.models.get(int(row.get("version", -1)))
            state = row.get("state", "not loaded")
            style = "green" if state == "READY" else "red" if "state" in row else "dim"
            rows.append(
                (entry.name, row.get("version", ""), text(state, style), *_instance_cells(model))
            )
            if "reason" in row:
                reasons.append(f"{entry.name}: {row['reason']}")
    screen = Screen()
    screen.line()
    screen.table(("Model", "Version", "State", "Instances", "Interpreter"), rows, leading=4)
    screen.line()
    for reason in dict.fromkeys(reasons):
        for number, line in enumerate(reason.split("\n")):
            screen.line(line, indent=2 * bool(number))
    urls = runtime.listeners.urls if serving else {}
    for name, url in urls.items():
        screen.verbatim(f"{name:<8} {url}")
    if "http" in urls:
        screen.verbatim(f"{'docs':<8} {reachable(urls['http'])}/docs")
        screen.line()
        screen.verbatim(_curl_line(urls["http"], list(runtime.repository.models()), settings))
    screen.line()
    write_to_stdout(screen.render())


def _instance_cells(model: Model | None) -> tuple[str, str]:
    if model is None or not (status := model.status()).instances:
        return "", ""
    instances = [each for each in status.instances if each.is_instance]
    spares = sum(instance.is_spare for instance in instances)
    count = f"{len(instances) - spares}" + (f" + {spares} spare" if spares else "")
    return count, status.interpreter


def _curl_line(url: str, models: list[Model], settings: Settings) -> str:
    url = reachable(url)
    words = ["curl", f"{url}/v2/health/live", "-i"]
    if "inference" not in settings.http_restricted_api and not settings.api_keys_file:
        for model in models:
            if example := _example_request(model):
                path = f"/v2/models/{quote(model.name, errors='surrogateescape')}/{example[0]}"
                words = ["curl", url + path, "-d", orjson.dumps(example[1]).decode()]
                break
    return shlex.join(words)


def _example_request(model: Model) -> tuple[str, dict[str, Any]] | None:
    """The last word of the path, and the body."""
    if (interface := model.signature.interface) is None:
        return ("infer", {"inputs": inputs}) if (inputs := _example_inputs(model)) else None
    arguments = {}
    for name in interface.main.required:
        schema = interface.main.parameters[name]
        item = schema.get("items", schema)
        if item.keys() - {"title", "type"} or str(item.get("type")) not in _EXAMPLE_VALUES:
            return None  # it has bounds, or is a file or an object
        value = _EXAMPLE_VALUES[item["type"]]
        arguments[name] = value if item is schema else [value]
    return "predict", arguments


def _example_inputs(model: Model) -> list[dict[str, Any]] | None:
    """The inputs of a sample request, or None if no short, plain request is likely to work."""
    config = model.config
    if model.decoupled or config.HasField("sequence_batching"):
        return None
    inputs = []
    for spec in model.signature.inputs.values():
        shape = [abs(size) for size in spec.shape]
        if math.prod(shape) > _MOST_EXAMPLE_ELEMENTS:
            return None
        value = {"BYTES": "hello", "BOOL": False}.get(spec.datatype, 1)
        if not spec.optional:
            data = [value] * math.prod(shape)
            inputs.append(
                {"name": spec.name, "datatype": spec.datatype, "shape": shape, "data": data}
            )
    return inputs
