import shutil

import pytest

from tests.support.manual import ROOT
from tests.support.shell import Shell


@pytest.fixture
def shell(tmp_path):
    """In a folder with a copy of models/."""
    shutil.copytree(ROOT / "models", tmp_path / "models")
    with Shell(tmp_path) as shell:
        yield shell
