"""Finding every syntax error of a config, on sample configs that are spoilt at random."""

import random
import re
from pathlib import Path

import pytest

from stubd.base.errors import ServingError
from stubd.checking.config_syntax import syntax_errors
from stubd.config.reading import parse_config
from tests.support.commands import ROOT

PATH = Path("config.pbtxt")
CONFIGS = [each.read_text() for each in sorted(ROOT.glob("models/*/config.pbtxt"))]


@pytest.mark.parametrize("text", CONFIGS, ids=range(len(CONFIGS)))
def test_each_misspelt_field_is_found_on_its_line_and_nothing_else(text):
    assert list(syntax_errors(PATH, text)) == []
    scalars = list(re.finditer(r'(?m)(?:^|(?<=[{ ]))\w+(?=: (?:\d|"|TYPE_))', text))
    chosen = scalars[::2]
    for found in reversed(chosen):
        text = f"{text[: found.start()]}{found[0][:-1]}Q{text[found.end() :]}"
    lines = [int(error.split(":")[1]) for error in syntax_errors(PATH, text)]
    assert lines and lines == [text.count("\n", 0, found.start()) + 1 for found in chosen]


def test_no_damage_breaks_the_search_or_makes_it_fault_a_config_that_parses():
    rng = random.Random(0)
    for _ in range(500):
        text = rng.choice(CONFIGS)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(["", *"{}[]<>:,;\"'#-$ \n1x"]) + text[at + 1 :]
        errors = list(syntax_errors(PATH, text))
        try:
            parse_config(PATH, text)
        except ServingError:
            continue
        assert errors == [], text
