import os

import pytest

from stubd.config.fingerprint import fingerprint, without_configs
from tests.support.models import write_models


@pytest.fixture
def folder(tmp_path):
    write_models(tmp_path, {"m": {"1/model.py": "one", "config.pbtxt": ""}})
    return tmp_path / "m"


@pytest.mark.parametrize(
    "path",
    [
        "1/__pycache__/model.cpython-311.pyc",
        "1/.model.py.swp",
        "1/model.py~",
        "1/#model.py#",
        "1/4913",
        "1/model.py___jb_tmp___",
        ".ipynb_checkpoints/model-checkpoint.py",
        ".DS_Store",
    ],
)
def test_droppings_change_nothing(folder, path):
    before = fingerprint(folder)
    write_models(folder.parent, {"m": {path: "x"}})
    assert fingerprint(folder) == before


def test_an_edit_that_keeps_size_and_modification_time_is_seen(folder):
    code, before = folder / "1/model.py", fingerprint(folder)
    status = code.stat()
    while code.stat().st_ctime_ns == status.st_ctime_ns:  # the kernel's clock moves in ticks
        code.write_text("two")
        os.utime(code, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint(folder) != before


def test_a_loop_of_links_ends(folder):
    (folder / "1/up").symlink_to("..")
    assert set(fingerprint(folder)) == {".", "1", "1/model.py", "config.pbtxt"}


def test_a_models_own_pbtxt_files_are_not_its_config(folder):
    write_models(folder.parent, {"m": {"configs/big.pbtxt": "", "1/labels.pbtxt": ""}})
    assert set(without_configs(fingerprint(folder))) == {".", "1", "1/model.py", "1/labels.pbtxt"}
