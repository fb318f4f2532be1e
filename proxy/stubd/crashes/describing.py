"""Turns a crash into a record, which may go to disk, and a batch, which has the clients' data."""

from __future__ import annotations

import hashlib
import os
from typing import Any

from stubd.base.version import __version__
from stubd.crashes import records
from stubd.crashes.saved_batches import PATH_SETTINGS, PLAIN_SETTINGS, Batch
from stubd.crashes.stacks import by_interest, culprit, parse_faulthandler
from stubd.inference.request import Request, Tensor
from stubd.memory.device_data import DeviceData
from stubd.stubs.crashes import Crash
from stubd_shm.messages import INLINE_BYTES

_MOST_LISTED = 256  # requests of a batch, and inputs of a request
_LONGEST_TEXT = 256  # of an id or a name, which a client chooses


def record_of(crash: Crash) -> records.Record:
    """Makes a crash's record, without source lines, since reading those may block."""
    model, folder = crash.model, str(crash.model.folder)
    self_inflicted = crash.cause.kind in ("signal", "exit")
    threads = by_interest(parse_faulthandler(crash.stacks, self_inflicted=self_inflicted), folder)
    frame = culprit(threads[0], folder) if threads else None
    place = frame and (frame["file"].removeprefix(folder), frame["line"])
    ending = crash.status if self_inflicted else None
    likeness = model.name, model.version, crash.cause.kind, ending, place or crash.phase
    return {
        "format": records.FORMAT,
        "format_version": records.VERSION,
        "id": crash.id,
        "group": hashlib.sha256(ascii(likeness).encode()).hexdigest()[:8],
        "time": crash.time,
        "stubd": __version__,
        "server_pid": os.getpid(),
        "model": model.name,
        "version": model.version_text,
        "folder": folder,
        "instance": crash.instance,
        "pid": crash.pid,
        "phase": crash.phase,
        "kind": crash.cause.kind,
        "cause": crash.cause.text,
        "status": crash.status,
        "memory_bytes": crash.memory_bytes,
        "threads": threads,
        "output": crash.output,
        "requests": [
            {
                "id": request.id[:_LONGEST_TEXT],
                "inputs": [
                    {"name": name[:_LONGEST_TEXT], "datatype": datatype, "shape": shape}
                    for name, datatype, shape, _ in _inputs(request)[:_MOST_LISTED]
                ],
            }
            for request in crash.requests[:_MOST_LISTED]
        ],
    }


def batch_of(crash: Crash, record: records.Record) -> Batch:
    model = crash.model
    settings = model.supervisor.settings
    setup = {
        "args": crash.args,
        "version_folder": str(model.version_folder),
        "directory": os.readlink("/proc/self/cwd"),  # unlike getcwd, fine if it has been removed
        "repositories": [str(each) for each in settings.model_repository],
        "settings": {name: getattr(settings, name) for name in PLAIN_SETTINGS}
        | {name: (path := getattr(settings, name)) and str(path) for name in PATH_SETTINGS},
    }
    data = [tensor[3] for request in crash.requests for tensor in _inputs(request)]
    # A small view would keep the whole of a large body alive.
    kept = [each if _was_shared(each) else bytes(each) for each in data]
    return Batch(record, setup, list(map(_whole_request, crash.requests)), kept)


def _inputs(request: Request) -> list[Tensor]:
    return [*request.inputs, *(request.extra_inputs or ())]


def _was_shared(data: bytes | memoryview) -> bool:
    """Whether the stub may have had this very memory, rather than a copy."""
    return isinstance(data, memoryview) and len(data) > INLINE_BYTES


def _whole_request(request: Request) -> dict[str, Any]:
    return {
        "id": request.id,
        "correlation_id": request.envelope.correlation_id,
        "flags": request.envelope.flags,
        "timeout_us": request.envelope.timeout_us,
        "parameters": request.envelope.parameters,
        "outputs": None if request.envelope.outputs is None else list(request.envelope.outputs),
        "inputs": [
            {
                "name": name,
                "datatype": datatype,
                "shape": shape,
                "bytes": len(data),
                "as_left": not request.keeps_inputs
                and (_was_shared(data) or isinstance(data, DeviceData)),
            }
            for name, datatype, shape, data in _inputs(request)
        ],
    }
