"""How a model.py is imported, and the hooks of its class."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.models import model, parameter, signature
from tests.support.waiting import wait_until

IMPORTS = """
    import utils, shared_by_versions
    from . import relative
    from triton_python_backend_utils import Tensor
    import c_python_backend_utils

    CONSTANT: pb_utils.Tensor = Tensor("OUT", np.array([utils.VALUE]))

    class TritonPythonModel:
        def initialize(self, args):
            facts = {
                "args": args,
                "module": __name__,
                "path": sys.path[-2:],
                "argv": sys.argv,
                "cwd": os.getcwd(),
                "model_dir": pb_utils.get_model_dir(),
                "on_main_thread": threading.current_thread() is threading.main_thread(),
                "imported": [shared_by_versions.VALUE, relative.VALUE],
                "same_classes": c_python_backend_utils.Tensor is Tensor,
            }
            mark(args["model_name"], json.dumps(facts))

        def execute(self, requests: list[pb_utils.InferenceRequest]):
            return [pb_utils.InferenceResponse([CONSTANT])]
"""

COUNTED = """
    mark("imports", os.getpid())
    calls = 0

    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "IN", "data_type": "TYPE_INT64", "dims": [1]})
            config.add_output({"name": "OUT", "data_type": "TYPE_INT64", "dims": [2]})
            return config

        def initialize(self, args):
            mark("instances", json.dumps([os.getpid(), args]))

        def execute(self, requests):
            global calls
            calls += 1
            hold("together")
            return [answer(OUT=[os.getpid(), calls])]
"""

READY = """
    class TritonPythonModel:
        {} def is_ready(self):
            return eval((SCRATCH / "readiness").read_text())

        def execute(self, requests):
            hold("busy")
            return [answer()]
"""


def importer(value):
    return model(IMPORTS, parameter("key", "é") + signature("INT64"), version="7") | {
        "7/utils.py": f"VALUE = {value}",
        "7/relative.py": "VALUE = 'relative'",
        "7/triton_python_backend_utils.py": "raise ImportError('stale')",
        "shared_by_versions.py": "VALUE = 'shared'",
    }


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {
            "first": importer(1),
            "second": importer(2),
            "counted": model(COUNTED, "instance_group { count: 2 }"),
            "ready": model(READY.replace("{} ", "")),
            "async_ready": model(READY.format("async")),
        }
    )


@pytest.fixture(scope="module")
def facts(server):
    return json.loads(*server.marks("first"))


def test_initialize_gets_tritons_arguments(server, facts):
    args = dict(facts["args"])
    config = json.loads(args.pop("model_config"))
    assert config == server.get("/v2/models/first/config").json()
    assert config["parameters"] == {"key": {"string_value": "é"}}
    assert args == {
        "model_name": "first",
        "model_version": "7",
        "model_repository": str(server.repository / "first"),
        "model_instance_kind": "CPU",
        "model_instance_name": "first_0",
        "model_instance_device_id": "0",
    }


def test_a_model_is_imported_by_tritons_rules(server, facts):
    folder = server.repository / "first"
    assert {key: value for key, value in facts.items() if key != "args"} == {
        "module": "7.model",
        "path": [str(folder / "7"), str(folder)],
        "argv": [""],
        "cwd": str(Path.cwd()),
        "model_dir": str(folder / "7"),
        "on_main_thread": True,
        "imported": ["shared", "relative"],
        "same_classes": True,
    }


def test_two_models_each_get_their_own_utils(server):
    assert [server.infer(name, IN=[0])["OUT"] for name in ("first", "second")] == [1, 2]


def test_the_file_is_imported_once_in_each_instance_and_nowhere_else(server):
    instances = [str(json.loads(line)[0]) for line in server.marks("instances")]
    assert len(set(instances)) == 2
    assert sorted(server.marks("imports")) == sorted(instances)


def test_every_instance_and_client_sees_the_completed_config(server):
    configs = [
        json.loads(json.loads(each)[1]["model_config"]) for each in server.marks("instances")
    ]
    assert configs == [server.get("/v2/models/counted/config").json()] * 2
    assert configs[0]["output"][0]["dims"] == [2]


def test_instances_run_side_by_side_and_share_no_state(server):
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(server.infer, "counted", IN=[0]) for _ in range(2)]
        pids = server.wait_at_gate("together", count=2)
        server.open_gate("together")
    assert sorted(each.result()["OUT"].tolist() for each in answers) == [
        [pid, 1] for pid in sorted(pids)
    ]


@pytest.mark.parametrize("name", ["ready", "async_ready"])
@pytest.mark.parametrize("said", ["True", "False", "1", "None", "1 / 0"])
def test_a_model_is_ready_only_while_its_hook_says_true(server, name, said):
    (server.scratch / "readiness").write_text(said)
    assert server.is_ready(name) is (said == "True")


def test_the_readiness_hook_answers_during_execute(server):
    (server.scratch / "readiness").write_text("True")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.infer, "ready")
        server.wait_at_gate("busy")
        was_ready = server.is_ready("ready")
        server.open_gate("busy")
    assert was_ready


def test_finalize_and_then_atexit_handlers_run_at_the_end(serve):
    code = """
        import atexit
        atexit.register(mark, "end", "atexit")

        class TritonPythonModel:
            def finalize(self):
                mark("end", "finalize")
                raise ValueError("only logged")
    """
    server = serve({"m": model(code)})
    server.stop()
    assert server.marks("end") == ["finalize", "atexit"]
    assert "ValueError: only logged" in server.log
    assert server.process.returncode == 0


def test_a_child_left_running_does_not_hold_up_the_exit_or_cut_atexit_handlers_short(serve):
    code = """
        import atexit
        atexit.register(mark, "end", "atexit")
        import multiprocessing

        class TritonPythonModel:
            def initialize(self, args):
                multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()
    """
    server = serve({"m": model(code)}, "--exit-timeout-secs=600")
    server.stop()
    assert server.marks("end") == ["atexit"]


def test_a_model_hears_of_a_sequence_that_has_expired(serve):
    code = """
        class TritonPythonModel:
            def execute(self, requests):
                return [answer()]

            def sequence_expired(self, correlation_id):
                mark("expired", repr(correlation_id))
    """
    server = serve({"m": model(code, "sequence_batching { max_sequence_idle_microseconds: 1000 }")})
    server.infer("m", options={"sequence_id": 5, "sequence_start": True})
    assert wait_until(lambda: server.marks("expired"), "the hook") == ["5"]


def test_a_model_that_cannot_load_is_reported_with_file_line_and_cause(serve):
    files = {
        "syntax": "x = 1\ndef (",
        "raises": "class TritonPythonModel:\n  def initialize(self, args):\n    raise OSError(1)",
        "classless": "",
        "forgets": "class TritonPythonModel:\n  def auto_complete_config(config): pass",
    }
    server = serve(
        {name: {"1/model.py": text} for name, text in files.items()}, "--exit-on-error=0"
    )
    reasons = {each["name"]: each["reason"] for each in server.post("/v2/repository/index").json()}
    assert "syntax/1/model.py:2: SyntaxError" in reasons["syntax"]
    assert "raises/1/model.py:3: OSError: 1" in reasons["raises"]
    assert "no class named TritonPythonModel" in reasons["classless"]
    assert "must return a valid pb.ModelConfig" in reasons["forgets"]


def test_a_config_may_be_completed_with_numpy_numbers(serve):
    computed = model("""
    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.set_max_batch_size(np.prod([2, 4]))
            config.add_input({"name": "IN", "data_type": "TYPE_INT64", "dims": [1]})
            config.add_output({"name": "OUT", "data_type": "TYPE_INT64", "dims": [1]})
            return config
    """)
    config = serve({"computed": computed}).get("/v2/models/computed/config").json()
    assert config["max_batch_size"] == 8
