"""--preload: modules that the template imports for all of its stubs."""

import pytest

from tests.support.commands import run_stubd
from tests.support.models import model

LIBRARY = """
import os
IMPORTED_BY, SETTING = os.getpid(), int(os.environ.get("LIBRARY_SETTING", 0))
"""
USES_IT = """
{}
import library

class TritonPythonModel:
    def execute(self, requests):
        return [answer(OUT=[os.getpid(), library.IMPORTED_BY, library.SETTING])]
"""


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "library.py").write_text(LIBRARY)
    plain = model(USES_IT.format(""))
    (folder / "other").mkdir()
    (folder / "other/model.py").write_text(plain["1/model.py"])
    models = {
        "plain": plain,
        "of_backend": {"config.pbtxt": 'backend: "other"', "1/.keep": ""},
        "sets_first": model(USES_IT.format("os.environ['LIBRARY_SETTING'] = '7'")),
    }
    flags = "--preload=library, absent", f"--backend-directory={folder}"
    return serve_for_module(models, *flags, env={"PYTHONPATH": str(folder)})


def test_one_import_serves_every_model_and_backend_and_later_stubs_too(server):
    answers = [server.infer(name, IN=[0])["OUT"] for name in ("plain", "of_backend")]
    (template,) = {imported_by for _, imported_by, _ in answers}
    assert template not in {pid for pid, _, _ in answers}
    next(stub for stub in server.stubs() if stub.pid == answers[0][0]).kill()
    server.wait_for_log("ready again")
    assert server.infer("plain", IN=[0])["OUT"][1] == template


def test_a_variable_that_a_model_sets_before_the_import_still_takes_effect(server):
    assert server.infer("sets_first", IN=[0])["OUT"][2] == 7


def test_a_module_that_an_environment_lacks_is_a_warning(server):
    assert "cannot import absent: ModuleNotFoundError" in server.log


def test_a_module_that_leaves_a_thread_running_is_refused(serve, tmp_path):
    start = "threading.Thread(target=time.sleep, args=[99], name='poller', daemon=True).start()"
    (tmp_path / "eager.py").write_text(f"import threading, time; {start}")
    server = serve({"m": model()}, "--preload=eager", env={"PYTHONPATH": str(tmp_path)}, wait=False)
    assert server.process.wait(60) == 1
    assert "remove eager from --preload" in server.log
    assert "a thread is running ('poller')" in server.log


def test_a_name_that_no_module_can_have_is_refused(tmp_path):
    assert "not 'scikit-learn'" in run_stubd("serve", tmp_path, "--preload=scikit-learn").stderr
