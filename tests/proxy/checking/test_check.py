import json
import os

import numpy as np
import pytest

from tests.support.commands import ROOT, run_stubd
from tests.support.models import ECHO, model, parameter, signature, write_models
from tests.support.pythons import find_python, make_venv

ONE_FAULT_A_LINE = """\
input { name: "A" dims: [1] }
input { name: "B" data_type: TYPE_FP32 dims: [0] }
dynamic_batching { preferred_batch_size: [4] }
batch_input { kind: BATCH_ELEMENT_COUNT target_name: "N" data_type: TYPE_FP32 }
model_warmup { batch_size: 1 inputs { key: "A" value { dims: [1] input_data_file: "x" } } }
"""
LIMITS = "MAX_REQUESTS", "SPARE_INSTANCES"
COMPLETING = f"""{ECHO}
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(4)
        return config
"""


def ensemble(step, input_name="IN"):
    config = f"""platform: "ensemble"
{signature()}ensemble_scheduling {{
  step {{ model_name: "{step}" model_version: -1
    input_map {{ key: "{input_name}" value: "IN" }} output_map {{ key: "OUT" value: "OUT" }} }}
}}"""
    return {"config.pbtxt": config}


MISFITS = (
    f"""platform: "ensemble"
{signature()}output {{ name: "NEVER" data_type: TYPE_FP32 dims: [1] }}
ensemble_scheduling {{
"""
    + "".join(
        f"""  step {{ model_name: "{name}" input_map {{ key: "{key}" value: "{source}" }}"""
        f""" output_map {{ key: "OUT" value: "{target}" }} }}\n"""
        for name, key, source, target in [
            ("good", "IN", "IN", "a"),
            ("good", "WRONG", "a", "b"),
            ("integers", "IN", "a", "c"),
            ("good", "IN", "nowhere", "d"),
            ("goood", "IN", "a", "e"),
            ("absent", "IN", "a", "f"),
            ("syntax_only", "IN", "a", "g"),
            ("good", "IN", "a", "OUT"),
        ]
    )
    + "}"
)
TYPOS = """\
max_batch_sise: 1  # a comment with a } and a "
input [
  { name: "A" data_type: TYPE_FLOAT32 dims: [- 1] },
  { name: "B" "C", datatype: TYPE_FP32, dims: [${size}] }
]
backend: "python"
instance_groups { count: 1 kind: KIND_CUP }
backend: "python"
output { name: "}" dims: [1,] }
"""
EITHER_NUMPY = """\
import numpy as np
try:
    FLOAT = np.float_
except AttributeError:
    FLOAT = np.float64
TEXT = np.unicode_ if np.__version__ < "2" else np.str_
if hasattr(np, "bool8"):
    BOOL = np.bool8
np.Inf = np.inf
LARGEST = np.Inf
"""
MODELS = {
    "integers": model(config=signature("INT32")),
    "misfits": {"config.pbtxt": MISFITS},
    "typos": model(config=TYPOS),
    "unclosed": model(config='input {\n  name: "A"\noutput { name: "B" }\nmax_batch_size: 1'),
    "files": {"1/model.py": "def f(:", "1/a.py": "\nreturn", "lib/b.py": "\n\n)", "0/old.py": ")"},
    "unimported": model() | {"later.py": ")"},
    "imports": {
        "model.py": "import absent_a\nimport os, own\nfrom absent_b.c import d\n"
        "try:\n    import optional\nexcept ImportError:\n    pass\n",
        "own.py": "",
    },
    "own_path": {"model.py": "import sys\n1 / 0\nsys.path.append('lib')\nimport from_lib"},
    "nested": {
        "1/src/model.py": "1 / 0\nimport beside",
        "1/src/beside.py": "",
        "config.pbtxt": 'backend: "python" default_model_filename: "src/model.py"',
    },
    "got_past": {"model.py": "__import__('sys').path.append(__file__[:-3])\nimport own\n1 / 0"}
    | {"model/own.py": ""},
    "vendored": model() | {f"lib/{number:0200}.py": "" for number in range(700)},
    "no_execute": {"model.py": "\nclass TritonPythonModel:\n    def exec(self, requests): ..."},
    "inherited": {
        "model.py": "import base\nclass TritonPythonModel(base.TritonPythonModel): ...",
        "base.py": ECHO,
    },
    "either_numpy": model() | {"compat.py": EITHER_NUMPY},
    "curly": model(config="input { name: \u201cA\u201d }\nmax_batch_sise: 1"),
    "equals": model(config='max_batch_size = 8\nbackend = "python"'),
    "unfinished": {
        "model.py": "1 / 0  # auto_complete_config",
        "config.pbtxt": 'output { name: "A"\n  label_filename: "labels.txt" }',
    },
    "good": model(config=signature()),
    "many": {"1/model.py": "x = 1\nimport not_installed\n", "config.pbtxt": ONE_FAULT_A_LINE},
    "completed": model(COMPLETING, ONE_FAULT_A_LINE),
    "syntax": {"1/model.py": "x = 1\ndef f(:\n", "config.pbtxt": "\nmax_batch_sise: 1"},
    "syntax_only": {"1/model.py": "x = 1\ndef f(:\n"},
    "segfault": {"model.py": "import ctypes\n\nctypes.string_at(0)\n"},
    "gpu": {"model.py": "1 / 0", "config.pbtxt": "instance_group {\n  kind: KIND_GPU\n}"},
    "native": {"config.pbtxt": '\nbackend: "tensorrt"\ninstance_group { kind: KIND_GPU }'}
    | {"1/model.plan": ""},
    "limit": model(config="".join(parameter(key, "many") for key in ["OTHER", *LIMITS])),
    "on_broken": ensemble("syntax_only"),
    "misfit": ensemble("good", "WRONG"),
    "in_itself": ensemble("in_itself"),
    "no_environment": model(config="\n" + parameter("EXECUTION_ENV_PATH", "/absent")),
    "platform": {"config.pbtxt": '\nplatform: "tensorrt_plan"', "1/model.plan": ""},
}
OLD_NUMPY = {
    "model.py": """import numpy as xp
class TritonPythonModel:
    def execute(self, requests):
        xp.zeros(1, xp.float_)
        xp.array([1], copy=False)
"""
}


def check(folder, models, *flags):
    write_models(folder, models)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TEST_SCRATCH": str(folder)}
    return run_stubd("check", folder, *flags, env=env)


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    result = check(folder, MODELS, "--json")
    assert (result.returncode, result.stderr) == (1, "")
    report = json.loads(result.stdout)
    assert report["models"] == sorted(MODELS)
    found = {name: [] for name in MODELS}
    for each in report["findings"]:
        file = os.path.relpath(each["file"], folder / each["model"])
        found[each["model"]].append((f"{file}:{each['line']}", each["message"]))
    return found


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("good", []),
        (
            "many",
            [
                ("1/model.py:2", "No module named 'not_installed'"),
                ("config.pbtxt:1", "must specify 'data_type'"),
                ("config.pbtxt:2", "dimension must be"),
                ("config.pbtxt:3", "must be <= max batch size"),
                ("config.pbtxt:4", "expects 1 source input"),
                ("config.pbtxt:5", "'x' does not exist"),
                ("config.pbtxt:5", "warmup input 'A'"),
            ],
        ),
        ("syntax", [("1/model.py:2", "SyntaxError"), ("config.pbtxt:2", "'max_batch_size'?")]),
        ("syntax_only", [("1/model.py:2", "SyntaxError")]),
        ("segfault", [("model.py:3", "SIGSEGV")]),
        ("gpu", [("config.pbtxt:2", "--cpu-fallback"), ("model.py:1", "ZeroDivisionError")]),
        ("native", [("config.pbtxt:2", "--upstream")]),
        ("limit", [("config.pbtxt:2", "MAX_REQUESTS"), ("config.pbtxt:3", "SPARE_INSTANCES")]),
        (
            "misfits",
            [
                ("config.pbtxt:4", "'NEVER' is not written"),
                ("config.pbtxt:7", "'WRONG'"),
                ("config.pbtxt:8", "inconsistent data type"),
                ("config.pbtxt:9", "'nowhere'"),
                ("config.pbtxt:10", "Did you mean 'good'?"),
                ("config.pbtxt:11", "'absent'"),
                ("config.pbtxt:12", "needs 'syntax_only'"),
            ],
        ),
        ("typos", [("config.pbtxt:1", "'max_batch_size'?")]),
        ("unclosed", [("config.pbtxt:3", "closing brace")]),
        ("files", [("1/a.py:2", "'return'"), ("1/model.py:1", "Syntax"), ("lib/b.py:3", "')'")]),
        ("unimported", [("later.py:1", "')'")]),
        ("imports", [("model.py:1", "'absent_a'"), ("model.py:3", "'absent_b'")]),
        ("own_path", [("model.py:2", "ZeroDivisionError")]),
        ("nested", [("1/src/model.py:1", "ZeroDivisionError")]),
        ("got_past", [("model.py:3", "ZeroDivisionError")]),
        ("vendored", []),
        ("no_execute", [("model.py:2", "no `execute`")]),
        ("inherited", []),
        ("either_numpy", []),
        ("curly", [("config.pbtxt:1", 'Write it as "A"')]),
        ("equals", [("config.pbtxt:1", "max_batch_size = 8")]),
        ("unfinished", [("config.pbtxt:2", "labels.txt"), ("model.py:1", "ZeroDivisionError")]),
        ("on_broken", [("config.pbtxt:5", "needs 'syntax_only'")]),
        ("misfit", [("config.pbtxt:5", "'WRONG'")]),
        ("in_itself", [("config.pbtxt:4", "cycle"), ("config.pbtxt:5", "needs 'in_itself'")]),
        ("no_environment", [("config.pbtxt:2", "does not exist")]),
        ("platform", [("config.pbtxt:2", "--upstream")]),
    ],
)
def test_every_problem_is_reported_once_with_its_file_and_line(findings, name, expected):
    assert [place for place, _ in findings[name]] == [place for place, _ in expected], findings[
        name
    ]
    for (_, message), (_, words) in zip(findings[name], expected, strict=True):
        assert words in message


def test_what_auto_complete_config_mends_is_no_problem(findings):
    places = {place for place, _ in findings["completed"]}
    assert places == {f"config.pbtxt:{line}" for line in (1, 2, 4, 5)}


def test_the_sample_models_pass():
    result = run_stubd("check", ROOT / "models", "--strict")
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert result.stdout.endswith(": 0 errors, 0 warnings.\n")


@pytest.mark.skipif(np.__version__.startswith("1."), reason="needs NumPy 2")
def test_what_numpy_2_changed_is_a_warning_that_fails_only_a_strict_check(tmp_path):
    result = check(tmp_path, {"m": OLD_NUMPY})
    first, second, _, total = result.stdout.splitlines()
    assert "m/model.py:4: warning: " in first and "np.float64" in first
    assert "m/model.py:5: warning: " in second and "np.asarray" in second
    assert (result.returncode, total) == (0, "Checked 1 model: 0 errors, 2 warnings.")
    assert check(tmp_path, {}, "--strict").returncode == 1


@pytest.mark.timeout(300)
def test_files_are_read_by_the_models_own_python_and_numpy(tmp_path):
    venv = make_venv(tmp_path / "venv", find_python("3.10"), "numpy<2")
    files = OLD_NUMPY | {"config.pbtxt": parameter("EXECUTION_ENV_PATH", venv)}
    files["newer.py"] = "try:\n    pass\nexcept* OSError:\n    pass\n"
    result = check(tmp_path / "models", {"m": files}, f"--environment-cache={tmp_path / 'cache'}")
    first, _, total = result.stdout.splitlines()
    assert "m/newer.py:3: warning: SyntaxError" in first
    assert total == "Checked 1 model: 0 errors, 1 warning."


def test_in_explicit_mode_it_checks_every_model_unless_some_are_named(tmp_path):
    mode = "--model-control-mode=explicit"
    assert "Checked 2 models" in check(tmp_path, {"a": model(), "b": model()}, mode).stdout
    assert "Checked 1 model" in check(tmp_path, {}, mode, "--load-model=a").stdout


def test_it_listens_on_no_port(tmp_path):
    code = f"""{ECHO}
    def initialize(self, args):
        import psutil
        mark("sockets", psutil.Process(os.getppid()).net_connections("inet"))
    """
    assert check(tmp_path, {"m": model(code)}, "--http-port=0").returncode == 0
    assert (tmp_path / "sockets").read_text() == "[]\n"


def test_a_folder_with_no_models_does_not_pass(tmp_path):
    assert "no model to check" in check(tmp_path, {}).stderr
    assert "cannot read" in run_stubd("check", tmp_path / "absent").stderr
    result = run_stubd("check", ROOT / "models/add_sub")
    assert result.returncode == 2 and "is a model" in result.stderr
