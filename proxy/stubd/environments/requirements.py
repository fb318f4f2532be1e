"""Reads the packages that a model asks for, in requirements.txt or inline metadata (PEP 723)."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stubd.base.errors import ServingError, trying_to
from stubd.config.fingerprint import fingerprint
from stubd.environments.archives import file_digest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_METADATA = re.compile(r"(?m)^# /// script$\s((?:^#(?:| .*)$\s)+)^# ///$")
_COMMENT = re.compile(r"(?m)(?:^|\s)#.*")
_INCLUDE = re.compile(r"(?m)^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(\S+)")
_FIND_LINKS = re.compile(r"(?m)^\s*(?:-f|--find-links)[\s=]*(\S+)")
_WORD = re.compile(r"""[^\s=@"',;\[\]]+""")
_LEFT_BY_A_BUILD = re.compile(r"(^|/)(build|[^/]*\.egg-info)(/|$)")


@dataclass(frozen=True)
class Requirements:
    python: str | None  # requires-python
    digest: str  # of all that decides what is installed
    has_local_folders: bool


def declaring_files(code: Path, version_folder: Path, model_folder: Path) -> list[Path]:
    """The nearest requirements.txt, and the code itself if it has inline metadata."""
    lists = (folder / "requirements.txt" for folder in (version_folder, model_folder, code.parent))
    nearest = [path for path in lists if os.path.isfile(path)][:1]
    return [*nearest, code] if _METADATA.search(_text(code)) else nearest


def read_requirements(files: list[Path]) -> Requirements:
    python = None
    parts: list[str] = []
    folders: list[Path] = []
    for file in files:
        if file.name == "requirements.txt":
            parts += _listed_parts(file, files[0].parent, folders, set())
        else:
            text, python = _metadata(file)
            parts += [text, *_local_parts(text, file.parent, folders)]
    digest = hashlib.sha256(ascii(parts).encode()).hexdigest()
    return Requirements(python, digest, bool(folders))


def _text(file: Path) -> str:
    with trying_to(f"read {file}"):
        return file.read_text("utf-8-sig", errors="surrogateescape")


def _metadata(code: Path) -> tuple[str, str | None]:
    """The parts of the inline metadata that uv reads, without comments, and requires-python."""
    block = _METADATA.findall(_text(code))[0]
    try:
        table = tomllib.loads(re.sub(r"(?m)^# ?", "", block))
    except tomllib.TOMLDecodeError as error:
        raise ServingError(f"the script metadata in {code} is not valid TOML: {error}") from None
    python = table.get("requires-python")
    if python is not None and not re.fullmatch(r"\s*[<>=!~][\w\s<>=!~.,*]+", str(python)):
        raise ServingError(f'requires-python in {code} must be like ">=3.12", not {python!r}')
    return repr([table.get("dependencies"), table.get("tool")]), python


def _listed_parts(file: Path, base: Path, folders: list[Path], seen: set[Path]) -> Iterator[str]:
    """The text of a requirements file and of those that it includes, to be hashed."""
    seen.add(file.resolve())
    text = os.path.expandvars(_COMMENT.sub("", _text(file)))
    yield text.strip()
    for name in _INCLUDE.findall(text):
        included = file.parent / name
        if os.path.isfile(included) and included.resolve() not in seen:
            yield from _listed_parts(included, base, folders, seen)
    for name in _FIND_LINKS.findall(text):
        yield from _path_parts(file.parent / name.removeprefix("file://"), folders)
    yield from _local_parts(_FIND_LINKS.sub("", _INCLUDE.sub("", text)), base, folders)


def _local_parts(text: str, base: Path, folders: list[Path]) -> Iterator[str]:
    """The state of each local wheel or folder that `text` names, so a change forces a rebuild."""
    for word in _WORD.findall(text):
        if "/" in word or word.startswith(".") or word.endswith((".whl", ".tar.gz", ".zip")):
            yield from _path_parts(base / word.removeprefix("file://"), folders)


def _path_parts(path: Path, folders: list[Path]) -> Iterator[str]:
    if os.path.isfile(path):
        yield file_digest(path)
    elif os.path.isdir(path):
        folders.append(path)
        yield str(path.resolve())
        for name, mark in sorted(fingerprint(path).items()):
            if not _LEFT_BY_A_BUILD.search(name):
                yield f"{name} {mark}"
