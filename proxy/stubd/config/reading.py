"""Reading `config.pbtxt` and label files, and saying plainly what is wrong with them."""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from google.protobuf import text_format

from stubd.base.errors import FileError, ServingError
from stubd.base.schemas import ModelConfig, config_pb
from stubd_shm.codes import Code

_UNKNOWN_FIELD = re.compile(r'Message type "([\w.]+)" has no field named "(\w+)"')
_UNKNOWN_VALUE = re.compile(r'Enum type "([\w.]+)" has no value named (.+)\.')
_POSITION = re.compile(r"^\d+:\d+ : (?:'.*?': )?")
STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*)""")
TEMPLATE = re.compile(r"\$\{[^}]*\}?|\{\{.*?\}\}")
_CURLY_STRING = re.compile(r"[\u201c\u2018][^\u201d\u2019\n]*[\u201d\u2019]")
# What other tools call a datatype, where likeness of spelling would mislead.
_SYNONYMS = {
    "BYTES": "STRING",
    "HALF": "FP16",
    "FLOAT": "FP32",
    "DOUBLE": "FP64",
    "FLOAT16": "FP16",
    "FLOAT32": "FP32",
    "FLOAT64": "FP64",
    "BFLOAT16": "BF16",
}


def config_path(folder: Path, config_name: str = "") -> Path:
    """Return where the model's config is, or would be."""
    named = folder / "configs" / f"{config_name}.pbtxt"
    return named if config_name and os.path.exists(named) else folder / "config.pbtxt"


def read_config(folder: Path, config_name: str = "") -> ModelConfig | None:
    """Return the config as it is written, or None if the model has none."""
    path = config_path(folder, config_name)
    if not os.path.lexists(path):
        return None
    text = read_text(path)
    try:
        return text_format.Parse(_respell(text), config_pb.ModelConfig())
    except (text_format.ParseError, ValueError) as error:
        raise _syntax_error(error, path, text) from None


def read_labels(path: Path) -> list[str]:
    """Return one label a line. A blank line is a class without a label, so it keeps its place."""
    text = read_text(path).rstrip(" \t\n")
    # Not splitlines(), which also splits at characters that a label may hold.
    return [line.rstrip(" \t") for line in text.split("\n")] if text else []


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ServingError(f"cannot read {path}: {error.strerror}", Code.INTERNAL) from None
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error.object.count(b"\n", 0, error.start) + 1) from None
    if "\0" in text:  # UTF-16 without a byte-order mark decodes, as letters between NULs
        raise _not_utf8(path, text.count("\n", 0, text.index("\0")) + 1)
    return text


def suggestion(word: str, names: Iterable[str]) -> str:
    """Return a sentence with the name that `word` is nearest to, or failing that with all."""
    by_lower = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    if nearest:
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    return f"Valid here: {', '.join(by_lower.values()) or 'nothing'}."


def _respell(text: str) -> str:
    """Rewrite what only the C++ parser takes: a space after a minus sign, and the escape `\\?`."""
    pieces = STRING_OR_COMMENT.split(text)
    pieces[::2] = [re.sub(r"-[ \t]+", "-", code) for code in pieces[::2]]
    pieces[1::2] = [re.sub(r"(\\\\)|\\(\?)", r"\1\2", quoted) for quoted in pieces[1::2]]
    return "".join(pieces)


def _not_utf8(path: Path, line: int) -> ServingError:
    return FileError("this is not UTF-8. Save the file as UTF-8.", Code.INTERNAL, path, line)


def _syntax_error(error: Exception, path: Path, text: str) -> ServingError:
    cause = _POSITION.sub("", str(error))
    number = error.GetLine() if isinstance(error, text_format.ParseError) else None
    if not number:
        return FileError(cause, Code.INTERNAL, path)
    lines = text.split("\n")
    line = lines[min(number, len(lines)) - 1].strip()
    return FileError(_with_advice(cause, line), Code.INTERNAL, path, number)


def _with_advice(cause: str, line: str) -> str:
    pool = config_pb.DESCRIPTOR.pool
    code = STRING_OR_COMMENT.sub('""', line)
    if template := TEMPLATE.search(code):
        return f"the template {template[0]} was never filled in. Put a value there: {line}"
    if (curly := _CURLY_STRING.search(code)) and curly[0][0] in cause:
        return f'{curly[0]} has curly quotes. Write it as "{curly[0][1:-1]}".'
    if found := _UNKNOWN_FIELD.search(cause):
        fields = pool.FindMessageTypeByName(found[1]).fields_by_name
        if found[2] not in fields and found[2] in config_pb.ModelConfig.DESCRIPTOR.fields_by_name:
            return f"{found[0]}. It belongs at the top level: is a closing brace missing above?"
        return f"{found[0]}. {suggestion(found[2], fields)}"
    if found := _UNKNOWN_VALUE.search(cause):
        values = pool.FindEnumTypeByName(found[1]).values_by_name
        word = found[2].strip("\"'").upper()
        if word != found[2] and word in values:
            return f"{found[0]} Write it as {word}, without quotes."
        if found[1] == config_pb.DataType.DESCRIPTOR.full_name:
            word = word.removeprefix("TYPE_")
            word = "TYPE_" + _SYNONYMS.get(word, word)
        return f"{found[0]} {suggestion(word, values)}"
    if re.search(r"(^|,)\s*\]", code) and cause.endswith(('"{".', "]")):
        return f"{cause.rstrip('.')}. Does this list end with a comma? It must not."
    return f"{cause.rstrip('.')}, in: {line}" if line else cause
