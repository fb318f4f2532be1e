"""Reads tests/slow.txt, the list of the tests that `pytest --fast` leaves out."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
_LINES = (TESTS / "slow.txt").read_text().splitlines()
SLOW = {line for line in _LINES if line and line[0] not in "#!"}
KEPT = {line[1:] for line in _LINES if line.startswith("!")}


def _is_listed(file):
    return any(file.is_relative_to(TESTS / entry) for entry in SLOW)


def is_wholly_slow(file):
    return _is_listed(file) and all(TESTS / entry.partition("::")[0] != file for entry in KEPT)


def is_slow(file, function):
    entry = f"{file.relative_to(TESTS)}::{function}"
    return entry not in KEPT and (entry in SLOW or _is_listed(file))
