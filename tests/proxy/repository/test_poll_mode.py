import itertools

import pytest

from stubd import Server
from stubd.config.fingerprint import fingerprint
from tests.support.models import ECHO, model, signature, write_models
from tests.support.scheduling import adding, ensemble, index
from tests.support.waiting import wait_until

_numbers = itertools.count()


@pytest.fixture(scope="module")
def server(serve_for_module):
    """Each test brings models of its own."""
    flags = "--model-control-mode=poll", "--repository-poll-secs=0.05"
    return serve_for_module({}, *flags, "--model-load-thread-count=1")


def save(server, **models):
    """A poll never sees half a file, nor half a new model."""
    staging = server.scratch / f"staging{next(_numbers)}"
    write_models(staging, models)
    for name, files in models.items():
        for path in files if (server.repository / name).exists() else [""]:
            (server.repository / name / path).parent.mkdir(exist_ok=True)
            (staging / name / path).replace(server.repository / name / path)


def wait_for_answer(server, name, expected):
    body = {"inputs": [{"name": "IN", "datatype": "INT64", "shape": [1], "data": [0]}]}

    def answers():
        reply = server.post(f"/v2/models/{name}/infer", body)
        return reply.ok and reply.json()["outputs"][0]["data"] == [expected]

    wait_until(answers, f"{name} to answer {expected}")


def test_after_a_syntax_error_a_mend_and_a_new_model_are_both_picked_up(server):
    save(server, edited=adding(1))
    wait_for_answer(server, "edited", 1)
    save(server, edited={"1/model.py": "def broken(:"})
    server.wait_for_log("failed to load 'edited'; what was loaded before goes on serving")
    assert "SyntaxError" in server.log
    assert server.infer("edited", IN=[0])["OUT"] == 1
    save(server, edited=adding(2), added=adding(3))
    wait_for_answer(server, "edited", 2)
    wait_for_answer(server, "added", 3)
    assert server.log.count("failed to load 'edited';") == 1


def test_droppings_trigger_nothing(server):
    save(server, quiet=adding(1))
    wait_for_answer(server, "quiet", 1)
    save(server, quiet={"1/.model.py.swp": "", "1/model.py~": "", "1/__pycache__/a.pyc": ""})
    for name in "witness", "second_witness":  # by the second, a whole poll has seen the droppings
        save(server, **{name: adding(1)})
        wait_for_answer(server, name, 1)
    assert len(server.marks("started-quiet")) == 1


def test_versions_and_models_follow_their_folders(server):
    save(server, moving=adding(1))
    wait_for_answer(server, "moving", 1)
    save(server, moving=adding(2, version="2"))
    wait_for_answer(server, "moving", 2)
    (server.repository / "moving/2").rename(server.scratch / "removed version")
    wait_for_answer(server, "moving", 1)
    (server.repository / "moving").rename(server.scratch / "removed model")
    wait_until(lambda: not index(server, "moving"), "the model to leave the index")


def test_an_ensemble_loads_once_its_missing_step_appears(server):
    save(server, early=ensemble("late IN OUT"))
    server.wait_for_log("failed to load 'early'")
    save(server, late=adding(4))
    wait_for_answer(server, "early", 4)


def test_an_ensemble_and_its_step_may_change_together(server):
    save(server, a_whole=ensemble("z_part:1 IN OUT"), z_part=adding(1))
    wait_for_answer(server, "a_whole", 1)
    save(server, a_whole=ensemble("z_part:2 IN OUT"), z_part=adding(2, version="2"))
    wait_for_answer(server, "a_whole", 2)


def test_a_load_that_the_file_system_fails_does_not_end_the_polling(server):
    save(server, odd={"config.pbtxt": f'default_model_filename: "{"x" * 300}"'})
    server.wait_for_log("failed to load 'odd'")
    save(server, afterwards=adding(1))
    wait_for_answer(server, "afterwards", 1)


def test_a_folder_is_loaded_once_its_copy_is_over_whatever_its_log_does(tmp_path, monkeypatch):
    """The copy gains a byte at each look, as no writer could keep pace on a loaded machine."""
    folder, size = tmp_path / "models/copied", 12

    def look_and_copy(path, **options):
        files = fingerprint(path, **options)
        if path == folder:
            for name in ["calls.log", "weights"][: 1 + (files["weights"][1] < size)]:
                with (folder / name).open("a") as file:
                    file.write("1")
        return files

    monkeypatch.setattr("stubd.repository.repository.fingerprint", look_and_copy)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("TEST_SCRATCH", str(tmp_path))
    code = ECHO + "mark('sizes', (Path(__file__).parents[1] / 'weights').stat().st_size)"
    copied = model(code, signature("INT64")) | {"weights": ""}
    write_models(tmp_path / "new", {"copied": copied, "whole": ensemble("copied IN OUT")})
    folder.parent.mkdir()
    with Server(folder.parent, model_control_mode="poll", repository_poll_secs=0.01) as server:
        (tmp_path / "new").replace(folder.parent)
        wait_until(lambda: server.is_ready("whole"), "the ensemble and its step to load")
    assert set((tmp_path / "sizes").read_text().split()) == {str(size)}
