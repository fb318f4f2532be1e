"""Puts a setting into a model's config: the message, the lines to show, and the file."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from google.protobuf import text_format

from stubd.base.errors import ServingError, trying_to
from stubd.base.schemas import ModelConfig, config_pb
from stubd.cli.tuning.search import Setting
from stubd.config.reading import STRING_OR_COMMENT

THREADS = "THREADS_PER_INSTANCE"
_TUNED_FIELDS = "max_batch_size", "dynamic_batching", "instance_group"
_FIELD_START = re.compile(r"(\w+)\s*:?\s*(?:[{<\[]|[\w.+-]+)")


def changes_for(setting: Setting, written: ModelConfig, served: ModelConfig) -> ModelConfig:
    """The fields that make the setting. `served` is what the server made of `written`."""
    changes = config_pb.ModelConfig()
    changes.instance_group.extend(written.instance_group or [config_pb.ModelInstanceGroup()])
    for group in changes.instance_group:
        group.count = group.count if group.passive else setting.instances
    changes.parameters[THREADS].string_value = str(setting.threads)
    if setting.batch_size > 1 or served.HasField("dynamic_batching"):
        # A lower max_batch_size would refuse the clients that send many rows in one request.
        if setting.batch_size > served.max_batch_size:
            changes.max_batch_size = setting.batch_size
        batching = changes.dynamic_batching
        batching.CopyFrom(served.dynamic_batching)
        del batching.preferred_batch_size[:]
        if setting.batch_size < served.max_batch_size:
            batching.preferred_batch_size.append(setting.batch_size)
    return changes


def changed(written: ModelConfig, changes: ModelConfig) -> ModelConfig:
    config = config_pb.ModelConfig()
    config.CopyFrom(written)
    for name in _replaced_fields(changes):
        config.ClearField(name)
    config.MergeFrom(changes)
    return config


def as_lines(changes: ModelConfig) -> list[str]:
    lines = []
    for field, _ in changes.ListFields():
        alone = config_pb.ModelConfig(**{field.name: getattr(changes, field.name)})
        lines.append(text_format.MessageToString(alone, as_one_line=True))
    return lines


def write_changes(path: Path, written: ModelConfig, changes: ModelConfig) -> None:
    """Replaces the tuned fields, and keeps all else in the file as it is."""
    path = path.resolve()
    with trying_to(f"write {path}"):
        old = path.read_bytes().decode() if path.exists() else ""
        newline = "\r\n" if "\r\n" in old else "\n"
        kept = _without(old, _replaced_fields(changes)).rstrip()
        new = newline.join([*filter(None, [kept]), *as_lines(changes), ""])
        if _parsed(new) != changed(written, changes):
            raise ServingError(f"cannot edit {path} safely. Put the lines above into it by hand.")
        draft = path.with_name(f".{path.name}.new")  # a server that polls ignores a hidden file
        draft.write_bytes(new.encode())
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)


def _replaced_fields(changes: ModelConfig) -> list[str]:
    return [field.name for field, _ in changes.ListFields() if field.name in _TUNED_FIELDS]


def _parsed(text: str) -> ModelConfig | None:
    try:
        return text_format.Parse(text.removeprefix("\ufeff"), config_pb.ModelConfig())
    except text_format.ParseError:
        return None


def _without(text: str, names: list[str]) -> str:
    """Removes the top-level fields with these names, and a `parameters` that has only THREADS."""
    code = STRING_OR_COMMENT.sub(lambda found: _blank(found[0]), text)
    kept, position, copied = [], 0, 0
    while found := _FIELD_START.search(code, position):
        position, depth = found.end(), int(found[0][-1] in "{<[")
        while depth and position < len(code):
            depth += (code[position] in "{<[") - (code[position] in "}>]")
            position += 1
        field = _parsed(text[found.start() : position]) if found[1] == "parameters" else None
        if found[1] in names or (field is not None and list(field.parameters) == [THREADS]):
            kept.append(text[copied : found.start()])
            copied = re.compile(r"[ \t]*[,;]?[ \t]*(\r?\n)?").match(text, position).end()  # type: ignore[union-attr]
    return "".join([*kept, text[copied:]])


def _blank(token: str) -> str:
    """A comment as spaces, or a string as a word, of the same length."""
    return (" " if token.startswith("#") else "-") * len(token)
