import pytest
from google.protobuf import text_format

from stubd.base.errors import ServingError
from stubd.base.schemas import config_pb
from stubd.config.layout import list_models, select_versions


def config(text=""):
    return text_format.Parse(text, config_pb.ModelConfig())


def make_folders(parent, *names):
    for name in names:
        (parent / name).mkdir()


def test_only_visible_folders_are_models(tmp_path):
    make_folders(tmp_path, "b", "a", ".git", "__pycache__", "lost+found")
    (tmp_path / "README.md").touch()
    (tmp_path / "link").symlink_to("a")
    assert list(list_models(tmp_path).items()) == [(n, tmp_path / n) for n in ("a", "b", "link")]


def test_a_missing_repository_is_named(tmp_path):
    with pytest.raises(ServingError, match=r"model repository .*/gone: No such file"):
        list_models(tmp_path / "gone")


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [9, 10]),
        ("version_policy { latest { num_versions: 7 } }", [0, 9, 10]),
        ("version_policy { all {} }", [0, 9, 10]),
        ("version_policy { specific { versions: [9, 0, 5] } }", [0, 9]),
    ],
)
def test_the_policy_chooses_among_folders_named_by_a_number(tmp_path, policy, versions):
    make_folders(tmp_path, "0", "9", "10", "011", "x", "12-old", "²", "warmup")
    (tmp_path / "13").touch()
    chosen = select_versions(tmp_path, config(policy))
    assert list(chosen.items()) == [(version, tmp_path / str(version)) for version in versions]


def test_code_in_the_models_own_folder_is_version_one(tmp_path):
    (tmp_path / "main.py").touch()
    assert select_versions(tmp_path, config('default_model_filename: "main.py"')) == {1: tmp_path}


def test_a_version_folder_wins_over_code_beside_it(tmp_path):
    (tmp_path / "model.py").touch()
    make_folders(tmp_path, "3")
    assert select_versions(tmp_path, config()) == {3: tmp_path / "3"}


def test_an_ensemble_needs_no_version_folder(tmp_path):
    assert select_versions(tmp_path, config("ensemble_scheduling {}")) == {1: tmp_path}


def test_a_model_without_code_is_told_what_to_create(tmp_path):
    with pytest.raises(ServingError, match=r"Create .*/model\.py or .*/1/model\.py"):
        select_versions(tmp_path, config())


def test_a_policy_that_selects_nothing_is_told_what_there_is(tmp_path):
    make_folders(tmp_path, "1", "2")
    with pytest.raises(ServingError, match=r"selects none of the versions in .*: \[1, 2\]"):
        select_versions(tmp_path, config("version_policy { specific { versions: 3 } }"))
