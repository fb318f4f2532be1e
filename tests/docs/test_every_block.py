"""No block of the manual goes untried without a reason, and no link leads nowhere."""

import importlib
import re

import pytest

from tests.support.manual import CLAIMED, PAGES, ROOT, block, blocks_of

# By page and by words of the block: why no test runs it.
NOT_RUN = {
    ("docs/architecture.md", "PROXY"): "a drawing",
    ("docs/deployment.md", "docker run"): "it needs a Docker engine",
    ("docs/performance.md", "make bench"): "a benchmark of many minutes, on a quiet machine",
    ("docs/repository.md", "configs/big.pbtxt"): "a drawing",
}


@pytest.fixture(scope="module")
def claimed():
    for path in ROOT.glob("tests/**/test_*.py"):
        if "tests.support.manual" in path.read_text():
            importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    return CLAIMED


def test_each_block_is_run_by_a_test_or_has_a_reason_not_to_be(claimed):
    excused = {block(page, words) for page, words in NOT_RUN}
    assert not excused & claimed
    blocks = [each for page in PAGES for each in blocks_of(page)]
    untried = [f"{each.page}:{each.line}" for each in blocks if each not in claimed | excused]
    assert not untried, f"Give {untried} a test with @runs, or a line in NOT_RUN."


@pytest.mark.parametrize("page", PAGES)
def test_no_fence_is_overlooked(page):
    fences = re.findall(r"(?m)^[ >]*(?:```|~~~)", (ROOT / page).read_text())
    assert len(fences) == 2 * len(blocks_of(page))


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(page):
    path = ROOT / page
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / name if name else path
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
