"""Every instance of a version runs the same code on the same data, whatever happens on disk."""

import json
import py_compile
import shutil
import subprocess
import sysconfig

import numpy as np
import pytest

from tests.support.commands import stubd, stubd_json
from tests.support.faults import TWO, in_background, kill
from tests.support.models import model, parameter, signature, write_models
from tests.support.scheduling import ensemble
from tests.support.waiting import wait_until

CACHED = "response_cache { enable: true }\n"
# It answers with its pid, and with a number from each place where code or data can be.
CODE = """
import helper
sys.path.append(str(Path(__file__).parents[2] / ".common"))
import shared

class TritonPythonModel:
    def initialize(self, args):
        self.folder = Path(args["model_repository"])
        self.weight = int((self.folder / "weight").read_text())
        mark("started", os.getpid())
        if (SCRATCH / "slow").exists() and len((SCRATCH / "started").read_text().split()) > 3:
            hold("initialize")

    def execute(self, requests):
        from package import lazy
        return [answer(OUT=[os.getpid(), %d, helper.N, lazy.N, shared.N, self.weight])]
"""


def code(number, config=""):
    files = model(CODE % number, signature("INT64") + TWO + config)
    files |= dict.fromkeys(["helper.py", "1/package/lazy.py"], f"N = {number}")
    return {"m": files, ".common": {"shared.py": f"N = {number}"}}


def models(config=""):
    first = code(1, config)
    first["m"] |= {"weight": "1"}
    return first


def answers(server, count=8, name="m"):
    """The pids that answered, and the distinct rest of the answers."""
    outputs = [server.infer(name, IN=[index])["OUT"].tolist() for index in range(count)]
    return {each[0] for each in outputs}, {tuple(each[1:]) for each in outputs}


def crash_one(server):
    victim = int(server.marks("started")[-1])
    started = len(server.marks("started"))
    kill(victim)
    wait_until(lambda: len(server.marks("started")) > started, "a replacement")
    server.wait_for_log("ready again")
    return int(server.marks("started")[started])


def reason(server):
    return stubd_json(server, "health")["servers"][0]["models"][0]["reason"]


def break_syntax(repository):
    for path in repository.rglob("*.py"):
        path.write_text("def (")


def delete_code(repository):
    (repository / "m/helper.py").unlink()
    shutil.rmtree(repository / "m/1")


@pytest.mark.parametrize(
    "edit", [lambda repository: write_models(repository, code(2)), break_syntax, delete_code]
)
def test_a_replacement_runs_the_code_that_was_loaded(serve, edit):
    server = serve(models())
    survivor = int(server.marks("started")[0])
    answers(server, 1)  # one of the two imports the lazy module
    edit(server.repository)
    replacement = crash_one(server)
    assert answers(server) == ({survivor, replacement}, {(1, 1, 1, 1, 1)})
    assert "changed on disk" in reason(server) and "stubd restart m" in server.log


def test_a_recycled_stub_runs_the_code_that_was_loaded(serve):
    files = models(parameter("MAX_REQUESTS", 2))
    server = serve(files)
    write_models(server.repository, code(2))
    pids, values = answers(server, 12)
    assert len(pids) > 2 and values == {(1, 1, 1, 1, 1)}


def test_a_restart_never_mixes_the_old_code_with_the_new(serve):
    server = serve(models())
    write_models(server.repository, code(2))
    (server.scratch / "slow").touch()
    restart = in_background(stubd, server, "restart", "m")
    server.wait_at_gate("initialize")  # the second new stub, so the first is serving
    assert answers(server)[1] == {(2, 2, 2, 2, 1)}
    server.open_gate("initialize")
    assert restart.result().returncode == 0
    crash_one(server)
    assert answers(server)[1] == {(2, 2, 2, 2, 1)}


def test_new_weights_in_a_replacement_are_never_served_beside_the_old(serve):
    files = models(CACHED) | {"pipeline": ensemble("m IN OUT", more=CACHED)}
    server = serve(files, "--cache-config=local,size=100000")
    for name in "m", "pipeline":
        assert answers(server, name=name)[1] == {(1, 1, 1, 1, 1)}
    (server.repository / "m/weight").write_text("5")
    crash_one(server)
    for name in "m", "pipeline":
        assert answers(server, name=name)[1] == {(1, 1, 1, 1, 5)}
    assert "weight changed on disk" in reason(server) and "weight changed on disk" in server.log


KEEPS_WRITING = """
def write(path):
    while True:
        path.write_text("state")
        time.sleep(0.001)

class TritonPythonModel:
    def initialize(self, args):
        path = Path(args["model_repository"], "state")
        threading.Thread(target=write, args=[path], daemon=True).start()
        time.sleep(0.05)
        mark("started", os.getpid())
"""


def test_a_file_that_the_model_keeps_writing_restarts_no_sibling(serve):
    server = serve({"m": model(KEEPS_WRITING, TWO) | {"state": ""}})
    survivor = int(server.marks("started")[0])
    replacement = crash_one(server)
    assert {stub.pid for stub in server.stubs()} == {survivor, replacement}


UNPACKS = """
folder = Path(__file__).parents[1] / "unpacked"
if not folder.exists():
    time.sleep(0.2)
    folder.mkdir()
    (folder / "generated.py").write_text("N = 7")
sys.path.append(str(folder))
import generated

class TritonPythonModel:
    def execute(self, requests):
        return [answer(OUT=[generated.N])]
"""


def test_the_first_import_runs_alone(serve):
    config = "instance_group { count: 3 } version_policy { all {} }"
    server = serve({"m": model(UNPACKS, config) | model(UNPACKS, version="2")})
    assert server.infer("m", IN=[0])["OUT"] == 7


BEFORE_NUMPY = """
import os
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["APPENDED"] = os.environ.get("APPENDED", "") + "x"
import numpy as np
import triton_python_backend_utils as pb_utils
import threadpoolctl

class TritonPythonModel:
    def execute(self, requests):
        seen = threadpoolctl.threadpool_info()[0]["num_threads"], len(os.environ["APPENDED"])
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.array(seen))])]
"""


def test_a_variable_that_is_set_before_numpy_is_imported_takes_effect(serve):
    files = {"1/model.py": BEFORE_NUMPY, "config.pbtxt": TWO}
    server = serve({"m": files}, env={"OPENBLAS_NUM_THREADS": "2"})
    assert [server.infer("m", IN=[0])["OUT"].tolist() for _ in range(2)] == [[1, 1]] * 2


def test_a_numpy_that_the_model_puts_on_its_path_is_the_one_that_it_gets(serve, tmp_path):
    for name in "numpy", "numpy.libs":
        (tmp_path / name).symlink_to(f"{np.__path__[0]}/../{name}")
    files = model(f"""
        assert np.__file__.startswith({str(tmp_path)!r})
        class TritonPythonModel:
            def execute(self, requests):
                return [answer(OUT=[1])]
    """)
    files["1/model.py"] = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{files['1/model.py']}"
    )
    assert serve({"m": files}).infer("m", IN=[0])["OUT"] == 1


EXTENSION = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "model", NULL, -1};
PyMODINIT_FUNC PyInit_model(void) {
    PyObject *module = PyModule_Create(&definition), *names = PyModule_GetDict(module);
    PyDict_SetItemString(names, "__builtins__", PyEval_GetBuiltins());
    return PyRun_String(%s, Py_file_input, names, names) ? module : NULL;
}
"""


def compiled(folder, kind):
    source = model()["1/model.py"]
    if kind == "pyc":
        (folder / "model.py").write_text(source)
        py_compile.compile(folder / "model.py", folder / "out")
    else:
        (folder / "model.c").write_text(EXTENSION % json.dumps(source))
        flags = "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"
        subprocess.run(["cc", *flags, folder / "model.c", "-o", folder / "out"], check=True)
    return (folder / "out").read_bytes()


SO = f"model{sysconfig.get_config_var('EXT_SUFFIX')}"


def test_whatever_python_can_import_loads_and_stays_as_it_was_loaded(serve, tmp_path):
    bytecode, extension = compiled(tmp_path, "pyc"), compiled(tmp_path, "so")
    files = {
        "bytecode": {"1/model.pyc": bytecode},
        "named": {"1/my.pyc": bytecode, "config.pbtxt": 'default_model_filename: "my.pyc"'},
        "extension": {f"1/{SO}": extension, "1/model.cpython-27-x86_64-linux-gnu.so": ""},
        "named_extension": {
            f"1/{SO}": extension,
            "config.pbtxt": f'default_model_filename: "{SO}"',
        },
        "beside_an_empty_file": {"1/model.py": "", f"1/{SO}": extension},
        "package": {"1/model/__init__.py": model()["1/model.py"]},
        "no_version": {"model.pyc": bytecode},
    }
    server = serve(files)
    assert [server.infer(name, IN=[3])["OUT"] for name in files] == [3] * len(files)
    for path in list(server.repository.rglob("*")):
        if path.is_file() and path.name != "config.pbtxt":
            path.unlink()
    for stub in server.stubs():
        kill(stub.pid)
    assert [server.infer(name, IN=[3])["OUT"] for name in files] == [3] * len(files)
