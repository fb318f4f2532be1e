import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stubd.base.errors import ServingError
from stubd.cli.serve_flags import add_serve_flags, settings_from
from tests.support.commands import run_stubd
from tests.support.models import model


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "stubd", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert "argparse" in imported
    heavy = {"argcomplete", "asyncio", "grpc", "numpy", "psutil", "rich", "watchfiles"}
    assert not imported & heavy


def test_every_command_has_an_example():
    commands = re.findall(r"(?m)^    (\w+)", run_stubd("--help").stdout)
    assert {"serve", "infer", "completion"} <= set(commands)
    for command in commands:
        assert re.search(rf"examples?:\n.*stubd {command}\b", run_stubd(command, "--help").stdout)


@pytest.mark.parametrize("name", ["../up", ".hidden", "a b", ""])
def test_new_refuses_what_cannot_name_a_model(tmp_path, name):
    result = run_stubd("new", name, "--into", tmp_path / "models")
    assert result.returncode == 2 and not list(tmp_path.iterdir())


def test_new_overwrites_nothing(tmp_path):
    (tmp_path / "m").mkdir()
    assert "exists already" in run_stubd("new", "m", "--into", tmp_path).stderr
    assert not list((tmp_path / "m").iterdir())


@pytest.fixture
def parse(monkeypatch):
    def parse(*words, **variables):
        monkeypatch.setattr(os, "environ", variables)
        parser = argparse.ArgumentParser()
        add_serve_flags(parser)
        return settings_from(parser.parse_args(words))

    return parse


def test_variables_stand_for_flags(parse):
    settings, _ = parse(
        STUBD_MODEL_REPOSITORY="a 'b c'",
        STUBD_WATCH="1",
        STUBD_BACKEND_CONFIG="x,a=1 x,b=2",
        STUBD_HTTP_PORT="",
    )
    assert settings.model_repository == [Path("a"), Path("b c")]
    assert settings.backend_config == {"x": {"a": "1", "b": "2"}}
    assert (settings.watch, settings.http_port) == (True, 8000)


@pytest.mark.parametrize("words", [["mine"], ["--model-store=mine"]])
def test_a_flag_replaces_its_variable(parse, words):
    variables = {"STUBD_MODEL_REPOSITORY": "other", "STUBD_HTTP_PORT": "2"}
    settings, _ = parse(*words, "--http-port=1", **variables)
    assert (settings.model_repository, settings.http_port) == ([Path("mine")], 1)


def test_a_bad_variable_is_named_and_a_secret_is_not_shown(parse):
    with pytest.raises(ServingError, match="'x' for STUBD_HTTP_PORT"):
        parse("m", STUBD_HTTP_PORT="x")
    with pytest.raises(ServingError, match="invalid value for STUBD_HTTP_RESTRICTED_API"):
        parse("m", STUBD_HTTP_RESTRICTED_API="secret")


def test_what_kubernetes_sets_is_passed_over_but_a_misspelling_is_noted(parse):
    link = "tcp://10.0.0.1:80"
    settings, notes = parse(
        "m", STUBD_HTTP_PORT=link, STUBD_PORT=link, STUBD_SERVICE_HOST="h", STUBD_GRPC_PROT="1"
    )
    assert settings.http_port == 8000
    assert len(notes) == 1 and "Did you mean STUBD_GRPC_PORT?" in notes[0]


def test_a_variable_reaches_a_running_server(serve):
    assert serve({"m": model()}, env={"STUBD_ID": "mine"}).get("/v2").json()["name"] == "mine"
