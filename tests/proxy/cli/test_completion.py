"""Tab in real shells, set up as `stubd completion --help` says."""

import os
import sys
from pathlib import Path

import pytest

from stubd.cli import completion
from tests.support.terminal import Terminal
from tests.support.tools import tool

# By shell: how to start it with none of the user's settings, and what a user's would hold.
SHELLS = {
    "bash": (["--norc"], "true"),
    "zsh": (["--no-rcs"], "fpath+=~/.zfunc; autoload compinit; compinit -u"),
    "fish": ([], "true"),
}
START_OF_LINE, END_OF_LINE = "\x01", "\x05"


@pytest.fixture(scope="module", params=SHELLS)
def shell(request, tmp_path_factory):
    name, home = request.param, tmp_path_factory.mktemp("home")
    for folder in "models", "more", ".zfunc", ".config/fish/completions":
        (home / folder).mkdir(parents=True)
    (home / "cert.pem").touch()
    [install] = [line for line in completion.__doc__.splitlines() if f"completion {name}" in line]
    flags, setup = SHELLS[name]
    env = {"HOME": str(home), "TERM": "dumb", "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    with Terminal(name if name == "bash" else tool(name), *flags, cwd=home, env=env) as terminal:
        terminal.type(f"{install.partition('#')[0]}; {setup}; echo SET''UP\n")
        terminal.wait_for("SETUP")
        yield terminal


@pytest.mark.parametrize(
    ("typed", "whole"),
    [
        ("inf", "infer"),
        ("completion z", "completion zsh"),
        ("serve --wat", "serve --watch"),
        ("serve mod", "serve models"),
        ("serve models mor", "serve models more"),
        ("serve models --cpu-f", "serve models --cpu-fallback"),
        ("serve --watch mod", "serve --watch models"),
        ("serve --watch --cpu-f", "serve --watch --cpu-fallback"),
        ("serve --model-control-mode p", "serve --model-control-mode poll"),
        ("serve --model-control-mode=p", "serve --model-control-mode=poll"),
        ("serve --exit-on-error=f", "serve --exit-on-error=false"),
        ("serve --model-repository=mod", "serve --model-repository=models"),
        ("serve --http-server-cert ce", "serve --http-server-cert cert.pem"),
        ("serve --load-model a --load-m", "serve --load-model a --load-model"),
        ("replay ce", "replay cert.pem"),
        ("check mod", "check models"),
        ("check models --install-r", "check models --install-requirements"),
        ("infer m A=1 --tim", "infer m A=1 --timings"),
    ],
)
def test_tab_completes(shell, typed, whole):
    shell.type(f"stubd {typed}\t{START_OF_LINE}echo LINE''IS {END_OF_LINE} THE''END\n")
    shell.wait_for("THEEND")
    line = shell.shown.rpartition("LINEIS stubd ")[2].partition(" THEEND")[0]
    assert line.rstrip("/=") == whole
