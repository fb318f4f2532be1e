"""The manual's fenced blocks, and the marks that say which test runs each."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.commands import ROOT

PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/*.md", "examples/*/*.md")
    for path in sorted(ROOT.glob(pattern))
]
_FENCED = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str


CLAIMED: set[Block] = set()  # by the test modules that have been imported


def blocks_of(page):
    text = (ROOT / page).read_text()
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, *found.groups())
        for found in _FENCED.finditer(text)
    ]


def block(page, words):
    found = [each for each in blocks_of(page) if words in each.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} have {words!r}"
    return found[0]


def transcript(text):
    """Each command of a console block, with the output that is shown under it."""
    return re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text)


def runs(page, **words):
    """Each keyword is an argument of the test: the text of the one block that has those words."""
    blocks = [block(page, each) for each in words.values()]
    CLAIMED.update(blocks)
    texts = pytest.param(*(each.text for each in blocks), id=Path(page).stem)
    return pytest.mark.parametrize(",".join(words), [texts])


def runs_all(page, language):
    """The test's argument `text` is all the page's blocks of that language, joined."""
    blocks = [each for each in blocks_of(page) if each.language == language]
    assert blocks, f"{page} has no {language} block"
    CLAIMED.update(blocks)
    text = "".join(each.text for each in blocks)
    return pytest.mark.parametrize("text", [text], ids=[Path(page).stem])
