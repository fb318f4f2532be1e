"""A fatal batch with all that a replay needs: a line of JSON, then its tensors' bytes."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, BinaryIO

from stubd.base.errors import ServingError
from stubd.crashes.files import parse_document
from stubd.crashes.records import Record, checked

FORMAT, VERSION = "stubd batch", 1
# The server's settings that decide how a model is run. Paths are relative to its directory.
PLAIN_SETTINGS = (
    *("backend_config", "cpu_fallback", "install_requirements", "model_config_name"),
    *("execute_timeout_seconds", "initialize_timeout_seconds"),
)
PATH_SETTINGS = "backend_directory", "environment_cache"
_LONGEST_HEADER_BYTES = 256 << 20
_SETUP_KEYS = {"args", "directory", "repositories", "settings", "version_folder"}


@dataclass
class Batch:
    crash: Record
    setup: dict[str, Any]  # how the model was run
    requests: list[dict[str, Any]]  # as in docs/formats.md
    data: list[bytes | memoryview]  # of every input of every request

    def inputs(self) -> list[dict[str, Any]]:
        return [tensor for request in self.requests for tensor in request["inputs"]]


def encode(batch: Batch) -> list[bytes | memoryview]:
    header = {
        "format": FORMAT,
        "format_version": VERSION,
        "crash": batch.crash,
        "setup": batch.setup,
        "requests": batch.requests,
    }
    return [json.dumps(header).encode() + b"\n", *batch.data]


def decode(stream: BinaryIO, origin: object) -> Batch:
    header = parse_document(stream.readline(_LONGEST_HEADER_BYTES), FORMAT, VERSION, origin)
    try:
        setup = {key: header["setup"][key] for key in _SETUP_KEYS}
        batch = Batch(checked(header["crash"], origin), setup, header["requests"], [])
        for tensor in batch.inputs():
            batch.data.append(stream.read(tensor["bytes"]))
            if len(batch.data[-1]) != tensor["bytes"]:
                raise ServingError(f"{origin} is cut short, in input '{tensor['name']}'")
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, MemoryError) as error:
        raise ServingError(f"{origin} is damaged: {error!r}") from None
    return batch
