import re

import pytest

from stubd.base.schemas import config_pb
from stubd.config.parameters import misspelt_parameters
from tests.support.commands import ROOT, run_stubd
from tests.support.models import ECHO, model, parameter, write_models

MISSPELT = {"m": model(ECHO, "\n" + parameter("EXECUTE_TIMEOUT_SECOND", 5))}


def suggestions(*keys, backend="python", code=()):
    config = config_pb.ModelConfig(backend=backend, parameters={key: {} for key in keys})
    return [each.message.rpartition(" ")[2][:-1] for each in misspelt_parameters(config, code)]


def test_a_strict_check_asks_what_was_meant(tmp_path):
    write_models(tmp_path, MISSPELT)
    result = run_stubd("check", tmp_path, "--strict")
    assert result.returncode == 1
    assert re.search(r"pbtxt:2: warning: .* Did you mean EXECUTE_TIMEOUT_SECONDS\?", result.stdout)


def test_the_log_of_a_load_asks_too(serve):
    assert "Did you mean EXECUTE_TIMEOUT_SECONDS?" in serve(MISSPELT).log


@pytest.mark.parametrize(
    ("key", "backend", "meant"),
    [
        ("ISOLATE_ERROR", "python", "ISOLATE_ERRORS"),
        ("max-memory-mb", "python", "MAX_MEMORY_MB"),
        ("EXECUTE_TIMEOUT", "python", "EXECUTE_TIMEOUT_SECONDS"),
        ("EXECUTION_ENV_PAHT", "pytorch", "EXECUTION_ENV_PATH"),
        ("INTRA_OP_THREAD_COUNT", "onnxruntime", "intra_op_thread_count"),
    ],
)
def test_each_kind_of_slip_is_recognised(key, backend, meant):
    assert suggestions(key, backend=backend) == [meant]


def test_unrelated_parameters_are_left_alone():
    assert not suggestions("MAX_RETRIES", "MAX_RESULTS", "max_tokens", "MAX", "MODEL_PATH", "")


def test_a_parameter_that_the_code_names_is_the_models_own(tmp_path):
    (file := tmp_path / "helper.py").write_text("config['max_requests']; 'MAX_MEMORY_MB'")
    assert suggestions("max_requests", "MAX_MEMORY_M", code=[file]) == ["MAX_MEMORY_MB"]


def test_every_documented_parameter_is_known():
    documented = re.findall(r"(?m)^\| `([A-Z_]+)` \|", (ROOT / "docs/configuration.md").read_text())
    assert documented
    assert [suggestions(name.lower()) for name in documented] == [[name] for name in documented]
