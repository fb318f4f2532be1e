"""What stubd's stored formats share: a versioned JSON document, written whole or not at all."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stubd.base.errors import ServingError


def write_privately(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".stubd-partial-")  # mode 0600
    try:
        with open(descriptor, "wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    except BaseException:
        os.unlink(partial)
        raise


def parse_document(text: bytes, kind: str, newest: int, origin: object) -> dict[str, Any]:
    """Parses a document whose "format" must be `kind`. `origin` names it in errors."""
    try:
        document: dict[str, Any] = json.loads(text)
        is_newer = document["format_version"] > newest
        is_right_kind = document["format"] == kind
    except (ValueError, TypeError, KeyError, RecursionError):
        is_newer = is_right_kind = False
    if not is_right_kind:
        raise ServingError(f"{origin} is not a {kind}, or is damaged")
    if is_newer:
        raise ServingError(
            f"{origin} is a {kind} of version {document['format_version']}, and this stubd reads "
            f"up to version {newest}. Upgrade stubd."
        )
    return document
