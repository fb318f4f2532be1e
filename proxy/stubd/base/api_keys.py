"""The keys in --api-keys-file."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from time import monotonic

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd_shm.codes import Code

# Without quotes and separators, so that a line such as `alice,KEY` is not taken for a key.
_KEY = re.compile(r"""(?:(?!["',;])[!-~])+""")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_REREAD_SECONDS = 1.0


def read_keys(path: Path) -> tuple[list[bytes], list[str]]:
    """Returns the keys and the file's faults. A fault never quotes the file."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except OSError as error:
        return [], [f"cannot read --api-keys-file {path}: {error.strerror}"]
    except UnicodeDecodeError:
        return [], [f"--api-keys-file {path} is not UTF-8 text. Save it as UTF-8."]
    keys, faults = [], []
    for number, line in enumerate(lines, 1):
        if _KEY.fullmatch(key := _COMMENT.sub("", line).strip()):
            keys.append(key.encode())
        elif key:
            faults.append(
                f"{path}:{number}: expected one key, in ASCII with no space, quote, comma or "
                "semicolon. A comment starts with #."
            )
    if not keys and not faults:
        faults.append(f"--api-keys-file {path} has no keys, so every client would be refused")
    return keys, faults


def no_valid_key() -> ServingError:
    message = "this server needs a valid API key, in the header 'Authorization: Bearer KEY'"
    return ServingError(message, Code.UNAUTHENTICATED)


class ApiKeys:
    """Follows the file. While it is missing or unreadable, no key is valid."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._secret = os.urandom(32)
        self._digests: set[bytes] = set()
        self._faults: list[str] = []
        self._fresh_until = 0.0

    def accepts(self, authorization: bytes) -> bool:
        """Whether the value of an Authorization header is `Bearer` and one of the keys."""
        # With no keys it is read each time, since we may have met an editor half-way through.
        if monotonic() >= self._fresh_until or not self._digests:
            self._read()
        scheme, _, key = authorization.partition(b" ")
        return scheme.lower() == b"bearer" and self._digest(key.strip()) in self._digests

    def _digest(self, key: bytes) -> bytes:
        """Only secret digests are compared, so the time taken does not depend on any valid key."""
        return hashlib.blake2s(key, key=self._secret).digest()

    def _read(self) -> None:
        keys, faults = read_keys(self._path)
        if faults != self._faults:
            for fault in faults:
                log.error(fault)
        self._digests, self._faults = set(map(self._digest, keys)), faults
        self._fresh_until = monotonic() + _REREAD_SECONDS
