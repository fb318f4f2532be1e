"""The instances of a version agree, however its files are read and whenever they change."""

import os
import subprocess
import time
from itertools import groupby

import pytest

from stubd.stubs.reads import file_time_ns
from tests.support.commands import stubd
from tests.support.faults import TWO, kill
from tests.support.fixtures import served
from tests.support.models import model, parameter, signature, write_models
from tests.support.waiting import wait_until

READS = """
FOLDER = Path(__file__).parents[1]

def by_path(path):
    import importlib.util
    spec = importlib.util.spec_from_file_location("plugin", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

class TritonPythonModel:
    def initialize(self, args):
        self.value = %s
        mark("started", os.getpid())
        gate = f"start-{len((SCRATCH / 'started').read_text().split())}"
        if (SCRATCH / f"hold-{gate}").exists():
            hold(gate)

    def execute(self, requests):
        return [answer(OUT=[os.getpid(), self.value])]
"""
WEIGHT = "int((FOLDER / 'weight').read_text())"


def reads(expression, **files):
    return {"m": model(READS % expression, signature("INT64") + TWO) | files}


def values(server, name="m"):
    """What the two instances answer, once both are serving."""

    def both():
        answers = [server.infer(name, IN=[0])["OUT"].tolist() for _ in range(8)]
        turns = len(list(groupby(pid for pid, _ in answers)))
        seen = dict(answers)
        return len(seen) == 2 and turns > 2 and seen  # two turns may be a stub and its successor

    return set(wait_until(both, "both instances to serve").values())


def crash_one(server, name="m"):
    kill(int(server.infer(name, IN=[0])["OUT"][0]))


@pytest.mark.parametrize(
    "expression",
    [
        "by_path(FOLDER / 'plugin.py').N",
        "__import__('runpy').run_path(str(FOLDER / 'plugin.py'))['N']",
    ],
    ids=["spec_from_file_location", "runpy"],
)
def test_code_that_is_loaded_by_its_path_is_never_mixed(serve, expression):
    server = serve(reads(expression, **{"plugin.py": "N = 1"}))
    (server.repository / "m/plugin.py").write_text("N = 22")
    crash_one(server)
    assert len(values(server)) == 1, server.log


def test_a_library_that_ctypes_loads_is_never_mixed(serve, tmp_path):
    def library(number):
        (tmp_path / "n.c").write_text(f"int n(void) {{ return {number}; }}")
        subprocess.run(["cc", "-shared", tmp_path / "n.c", "-o", tmp_path / "n.so"], check=True)
        return (tmp_path / "n.so").read_bytes()

    expression = "__import__('ctypes').CDLL(str(FOLDER / 'libn.so')).n()"
    server = serve(reads(expression, **{"libn.so": library(1)}))
    (server.repository / "m/libn.so").unlink()
    (server.repository / "m/libn.so").write_bytes(library(2))
    crash_one(server)
    assert len(values(server)) == 1, server.log


def test_a_module_that_was_moved_is_never_mixed(serve):
    server = serve(reads("__import__('helper').N", **{"helper.py": "N = 1"}))
    (server.repository / "m/helper.py").unlink()
    write_models(server.repository, {"m": {"1/helper.py": "N = 2"}})
    crash_one(server)
    assert values(server) == {1}, server.log


def test_a_newer_checkpoint_is_never_served_beside_the_older(serve):
    server = serve(reads("int(max(FOLDER.glob('step-*')).read_text())", **{"step-1": "1"}))
    (server.repository / "m/step-2").write_text("2")
    crash_one(server)
    assert len(values(server)) == 1, server.log


def test_weights_that_change_while_a_replacement_initializes_are_never_mixed(serve):
    server = serve(reads(WEIGHT, weight="1"))
    (server.scratch / "hold-start-3").touch()
    crash_one(server)
    server.wait_at_gate("start-3")  # it has read the old weights
    (server.repository / "m/weight").write_text("2")
    server.open_gate("start-3")
    server.wait_for_log("ready again")
    assert len(values(server)) == 1, server.log


def test_weights_that_change_twice_are_still_watched(serve):
    server = serve(reads(WEIGHT, weight="1"))
    (server.scratch / "hold-start-4").touch()
    (server.repository / "m/weight").write_text("2")
    crash_one(server)
    server.wait_at_gate("start-4")  # the sibling
    (server.repository / "m/weight").touch()
    server.open_gate("start-4")
    assert values(server) == {2}
    (server.repository / "m/weight").write_text("3")
    crash_one(server)
    assert len(values(server)) == 1, server.log


def test_weights_that_the_model_fetched_itself_are_watched(serve):
    fetch = "((FOLDER / 'weight').exists() or (FOLDER / 'weight').write_text('1'))"
    files = reads(WEIGHT)
    files["m"]["1/model.py"] += f"\n{fetch}\n"
    server = serve(files)
    (server.repository / "m/weight").write_text("2")
    crash_one(server)
    assert len(values(server)) == 1, server.log


ELSEWHERE = {
    "outside": ("int((SCRATCH / 'data/weight').read_text())", "scratch/data/weight"),
    "os_open": ("int(os.read(os.open(SCRATCH / 'data/raw', 0), 9))", "scratch/data/raw"),
    "later_checkpoint": (
        "int(max(SCRATCH.glob('data/step-*')).read_text())",
        "scratch/data/step-2",
    ),
    "package": ("__import__('library').N", "scratch/data/site-packages/library.py"),
    # Neither of the next two is opened by Python.
    "hidden": (
        "int(os.popen(f'cat {FOLDER}/.cache/weight').read())",
        "models/hidden/.cache/weight",
    ),
    "mapped": ("mapped(SCRATCH / 'data/mapped')", "scratch/data/mapped"),
}
MAPS = """
def mapped(path):
    import ctypes, mmap
    mapped.file = mmap.mmap(ctypes.CDLL(None).open(bytes(path), 0), 0, prot=mmap.PROT_READ)
    return int(mapped.file[:])
"""
LAZY = """
class TritonPythonModel:
    value = None

    def execute(self, requests):
        self.value = self.value or int((%s).read_text())
        return [answer(OUT=[os.getpid(), self.value])]
"""
LAZY_PLACES = {
    "lazy_inside": ("Path(__file__).with_name('weight')", "models/lazy_inside/1/weight"),
    "lazy_outside": ("SCRATCH / 'data/lazy'", "scratch/data/lazy"),
}
# It keeps a count and a state, makes a file anew at each start, and reads requests' files.
BUSY_WITH_FILES = """
class TritonPythonModel:
    def initialize(self, args):
        count = SCRATCH / "data/count"
        count.write_text(count.read_text() + "+")
        os.system(f"date +%N >{SCRATCH}/data/made")
        (SCRATCH / "data/made").read_text()
        mark("busy started", os.getpid())

    def execute(self, requests):
        Path(__file__).with_name(".state").write_text(str(time.time()))
        return [answer(OUT=[os.getpid(), int((SCRATCH / "data/input").read_text())])]
"""
USES_OPEN = """
import pickle, shutil

class TritonPythonModel:
    opener = open

    def execute(self, requests):
        sys.audit("\\ud800")  # an audit hook, which slows `id`, would need this name encoded
        assert all(pickle.loads(pickle.dumps(each)) is each for each in (open, os.open, os.rename))
        assert shutil.rmtree.avoids_symlink_attacks
        with self.opener(file=__file__, mode="rb") as file:
            return [answer(OUT=[len(file.read(3))])]
"""


@pytest.fixture(scope="module")
def readers(serve_for_module, tmp_path_factory):
    """One server, with a model for each case. Its `root` has the folders `models` and `scratch`."""
    root, config = tmp_path_factory.mktemp("readers"), signature("INT64") + TWO
    data = dict.fromkeys(["weight", "step-1", "mapped", "lazy", "count", "raw"], "1")
    write_models(root / "scratch", {"data": data | {"site-packages/library.py": "N = 1"}})
    models = {name: model(MAPS + READS % code, config) for name, (code, _) in ELSEWHERE.items()}
    models |= {name: model(LAZY % code, config) for name, (code, _) in LAZY_PLACES.items()}
    models["uses_open"] = model(USES_OPEN, signature("INT64"))
    models["labels"] = model(READS % "len((FOLDER / 'labels').read_text().split())", config)
    models["labels"]["labels"] = "cat\n"
    models["hidden"][".cache/weight"] = models["lazy_inside"]["1/weight"] = "1"
    write_models(root / "models", models | {"busy": model(BUSY_WITH_FILES, config)})
    env = {"TEST_SCRATCH": root / "scratch", "PYTHONPATH": root / "scratch/data/site-packages"}
    server = serve_for_module(root / "models", env=env)
    server.root, server.scratch = root, root / "scratch"
    return server


def replace(path, text):
    """Does so in a tick of the file system's clock in which no stub begins or ends its start."""
    wait_for_tick()
    path.with_name("new.tmp").write_text(text)
    os.replace(path.with_name("new.tmp"), path)
    wait_for_tick()


def wait_for_tick():
    now = time.time_ns()
    wait_until(lambda: file_time_ns() > now, "the clock's next tick")


@pytest.mark.parametrize("name", ELSEWHERE)
def test_files_that_a_poll_does_not_see_are_never_mixed(readers, name):
    replace(readers.root / ELSEWHERE[name][1], "N = 22" if name == "package" else "22")
    crash_one(readers, name)
    assert values(readers, name) == {22}, readers.log


def test_watching_files_leaves_open_as_a_model_expects_it(readers):
    assert readers.infer("uses_open", IN=[0])["OUT"] == 3


def test_a_list_that_grows_like_a_log_is_never_mixed(readers):
    with (readers.repository / "labels/labels").open("a") as labels:
        labels.write("dog\n")
    crash_one(readers, "labels")
    assert values(readers, "labels") == {2}, readers.log


@pytest.mark.parametrize("name", LAZY_PLACES)
def test_weights_that_are_first_read_in_execute_are_never_mixed(readers, name):
    assert readers.infer(name, IN=[0])["OUT"][1] == 1
    replace(readers.root / LAZY_PLACES[name][1], "22")
    answers = [readers.infer(name, IN=[0])["OUT"][1] for _ in range(8)]
    assert answers == sorted(answers) and values(readers, name) == {22}, readers.log


def test_a_models_own_files_and_its_requests_files_restart_nothing(readers):
    for number in range(4):
        replace(readers.scratch / "data/input", str(number))
        assert readers.infer("busy", IN=[0])["OUT"][1] == number
    crash_one(readers, "busy")
    assert values(readers, "busy") == {3}
    assert len(readers.marks("busy started")) == 3, readers.log


GENERATES = """
import importlib, tempfile

class TritonPythonModel:
    def initialize(self, args):
        sys.dont_write_bytecode = True
        self.folder = tempfile.mkdtemp(dir=SCRATCH)
        sys.path.append(self.folder)

    def execute(self, requests):
        Path(self.folder, "generated.py").write_text(f"N = {given(requests[0])[0]}")
        sys.modules.pop("generated", None)
        importlib.invalidate_caches()
        return [answer(OUT=[importlib.import_module("generated").N])]
"""


def test_a_module_that_the_model_writes_is_imported_as_written(serve):
    server = serve({"m": model(GENERATES)})
    assert [server.infer("m", IN=[each])["OUT"][0] for each in (1, 22)] == [1, 22]


THREADS = """
import os
%s
import numpy as np
import triton_python_backend_utils as pb_utils
import threadpoolctl

class TritonPythonModel:
    def execute(self, requests):
        seen = [threadpoolctl.threadpool_info()[0]["num_threads"]]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.array(seen))])]
"""


def threads(count, line="os.environ['OPENBLAS_NUM_THREADS'] = '%d'"):
    return {"m": {"1/model.py": THREADS % (line % count)}}


def test_a_restart_takes_up_an_edited_variable(serve):
    server = serve(threads(1))
    assert server.infer("m", IN=[0])["OUT"] == 1
    write_models(server.repository, threads(2))
    assert stubd(server, "restart", "m").returncode == 0
    assert server.infer("m", IN=[0])["OUT"] == 2


def test_a_variable_before_numpy_works_in_a_large_environment(serve):
    """Kubernetes gives a pod seven variables for each service of its namespace."""
    env = {f"SERVICE_{index}_PORT_8080_TCP": "tcp://10.96.100.100:8080" for index in range(2500)}
    assert serve(threads(1), env=env).infer("m", IN=[0])["OUT"] == 1


def test_putenv_before_numpy_takes_effect(serve):
    files = threads(1, "os.putenv('OPENBLAS_NUM_THREADS', '%d')")
    assert serve(files, env={"OPENBLAS_NUM_THREADS": "2"}).infer("m", IN=[0])["OUT"] == 1


LOGS = """
class TritonPythonModel:
    def initialize(self, args):
        self.folder = Path(args["model_repository"])
        mark("started", os.getpid())

    def execute(self, requests):
        with open(self.folder / "calls.log", "a") as log:
            log.write("called\\n")
        return [answer(OUT=[os.getpid()])]
"""


def test_a_models_own_log_does_not_make_a_crash_restart_its_siblings(serve):
    server = serve({"m": model(LOGS, "instance_group { count: 3 }") | {"calls.log": ""}})
    for count in 1, 2, 3:
        kill(int(server.infer("m", IN=[0])["OUT"][0]))
        wait_until(lambda count=count: server.log.count("ready again") >= count, "a replacement")
    assert len(server.marks("started")) == 3 + 3


RESOLVES = """
sys.path.insert(0, os.path.dirname(os.path.realpath(__file__)))
import helper

class TritonPythonModel:
    def execute(self, requests):
        return [answer(OUT=[os.getpid(), helper.N])]
"""


def test_a_swapped_link_does_not_mix_code(serve, tmp_path):
    for number in 1, 2:
        files = model(RESOLVES, TWO) | {"1/helper.py": f"N = {number}"}
        write_models(tmp_path / f"release-{number}", {"m": files})
    link = tmp_path / "models/m"
    link.parent.mkdir()
    link.symlink_to(tmp_path / "release-1/m")
    server = serve(link.parent)
    link.unlink()
    link.symlink_to(tmp_path / "release-2/m")
    kill(int(server.infer("m", IN=[0])["OUT"][0]))
    server.wait_for_log("ready again")
    assert len(values(server)) == 1, server.log


def test_a_worn_out_stub_is_kept_while_its_successor_cannot_read_the_weights(serve):
    server = serve({"m": model(READS % WEIGHT, parameter("MAX_REQUESTS", 2)) | {"weight": "1"}})
    (server.repository / "m/weight").write_text("half copied")
    assert [server.infer("m", IN=[0])["OUT"][1] for _ in range(6)] == [1] * 6


def test_a_restart_that_fails_leaves_no_variable_behind(serve):
    server = serve(threads(0, "# %d"), env={"OPENBLAS_NUM_THREADS": "2"})
    write_models(server.repository, threads(1, "os.environ['OPENBLAS_NUM_THREADS'] = '%d'; 1 / 0"))
    assert stubd(server, "restart", "m").returncode == 1
    kill(server.stubs()[0].pid)
    assert server.infer("m", IN=[0])["OUT"] == 2


SPAWNS = """
import multiprocessing, helper

class TritonPythonModel:
    def initialize(self, args):
        self.pool = multiprocessing.get_context("spawn").Pool(1)
        self.pool.apply(helper.number)

    def execute(self, requests):
        return [answer(OUT=[os.getpid(), self.pool.apply(helper.number)])]
"""


def test_the_code_of_spawned_workers_is_never_mixed(serve):
    server = serve({"m": model(SPAWNS, TWO) | {"1/helper.py": "def number(): return 1"}})
    (server.repository / "m/1/helper.py").write_text("def number(): return 22")
    crash_one(server)
    assert len(values(server)) == 1, server.log


FOLLOWS = """
class TritonPythonModel:
    def initialize(self, args):
        import fcntl
        with open(SCRATCH.parent / "starts", "r+") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            count = int(file.read())
            file.seek(0)
            file.write(str(count + 1))

    def execute(self, requests):
        return [answer(OUT=[os.getpid(), int((SCRATCH.parent / "level").read_text())])]
"""


def test_a_file_that_a_model_updates_or_reads_again_restarts_nothing(tmp_path):
    (tmp_path / "starts").write_text("0")
    (tmp_path / "level").write_text("1")
    with served(tmp_path, {"m": model(FOLLOWS, signature("INT64") + TWO)}) as server:
        assert values(server) == {1}
        for level in "22", "333":
            (tmp_path / "level").write_text(level)
            assert values(server) == {int(level)}
        crash_one(server)
        assert values(server) == {333}
        assert (tmp_path / "starts").read_text() == "3"
