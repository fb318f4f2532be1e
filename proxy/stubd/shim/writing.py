"""Writes shims: models in Triton's repository that forward their requests to stubd."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from google.protobuf import text_format

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig, config_pb

MANIFEST = ".stubd-shim.json"  # the digest of each file that was written
_CODE = sorted(Path(__file__).with_name("model").glob("[!_]*.py"))
_MOST_SEQUENCES = 10_000
_EXTRA_IDLE_US = 60_000_000


def _shim_config(config: ModelConfig, parameters: dict[str, str]) -> ModelConfig:
    """Copies what clients see of a config. Batching, state, warm-up and the cache stay in stubd."""
    shim = config_pb.ModelConfig(
        name=config.name,
        backend="python",
        max_batch_size=config.max_batch_size,
        input=config.input,
        output=config.output,
    )
    if not config.input or not config.output:
        raise ServingError(
            "it declares no inputs or no outputs, and Triton passes only those that are declared"
        )
    for tensor in *shim.input, *shim.output:
        tensor.ClearField("reshape")
    shim.version_policy.all.SetInParent()
    shim.instance_group.add(kind=config_pb.ModelInstanceGroup.KIND_CPU, count=1)
    for key, value in parameters.items():
        shim.parameters[key].string_value = value
    if config.model_transaction_policy.decoupled:
        shim.model_transaction_policy.decoupled = True
    sequences = config.sequence_batching
    if config.HasField("sequence_batching") and not sequences.iterative_sequence:
        # `oldest` sends no fillers. A sequence may wait for a slot in stubd, unknown to Triton.
        shim.sequence_batching.oldest.max_candidate_sequences = _MOST_SEQUENCES
        idle_us = sequences.max_sequence_idle_microseconds + _EXTRA_IDLE_US
        shim.sequence_batching.max_sequence_idle_microseconds = min(idle_us, (1 << 63) - 1)
    elif config.HasField("dynamic_batching"):
        shim.dynamic_batching.preserve_ordering = config.dynamic_batching.preserve_ordering
    return shim


def shim_files(
    config: ModelConfig, versions: Iterable[int], folder: Path, parameters: dict[str, str]
) -> dict[str, bytes]:
    """Returns a shim's files by path. `parameters` tell the shim how to reach stubd."""
    shim = _shim_config(config, parameters)
    files = {f"{version}/{path.name}": path.read_bytes() for version in versions for path in _CODE}
    for index, output in enumerate(shim.output):
        if output.label_filename:
            labels = (folder / output.label_filename).read_bytes()
            output.label_filename = f"labels_{index}.txt"
            files[output.label_filename] = labels
    text = text_format.MessageToString(shim, use_short_repeated_primitives=True)
    return files | {"config.pbtxt": f"# Written by `stubd shim`.\n{text}".encode()}


def check_replaceable(target: Path) -> None:
    """Raises if `target` holds anything that `stubd shim` did not write."""
    if not os.path.lexists(target):
        return
    try:
        written = dict(json.loads((target / MANIFEST).read_text()))
    except (OSError, ValueError, TypeError):
        written = {}
    if not written or target.is_symlink():
        raise ServingError(f"{target} exists, and stubd did not write it. Move it away first")
    for path in sorted(target.rglob("*")):
        name = path.relative_to(target)
        if name == Path(MANIFEST) or (name.parent.name, name.suffix) == ("__pycache__", ".pyc"):
            continue
        if path.is_symlink() or (
            not path.is_dir() and written.get(str(name)) != _digest(path.read_bytes())
        ):
            raise ServingError(f"{path} is not as stubd wrote it. Move it away first")


def write_shim(target: Path, files: dict[str, bytes]) -> None:
    """The folder is swapped in whole, so that a Triton that polls never loads half of it."""
    check_replaceable(target)
    manifest = json.dumps({name: _digest(content) for name, content in files.items()}, indent=2)
    with tempfile.TemporaryDirectory(prefix=".stubd-shim-", dir=target.parent) as scratch:
        draft = Path(scratch, "new")
        for name, content in (files | {MANIFEST: manifest.encode()}).items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        if target.exists():
            shutil.move(target, Path(scratch, "old"))
        draft.rename(target)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
