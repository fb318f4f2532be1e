"""Activating an environment, and checking that a stub can run in it."""

from __future__ import annotations

import asyncio
import json
import os
from pathlib import Path

from stubd.base.errors import ServingError
from stubd.environments.programs import run

OLDEST_PYTHON = "3.10"
OLDEST_NUMPY = "1.23"

_SECONDS_TO_ACTIVATE = 120
# Variables that would bring the server's own packages or active environment along.
_SERVERS_OWN = ("PYTHONHOME", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_SHLVL")

# A conda environment has no activate script of its own unless conda-pack has put one there.
_ACTIVATE = """
stubd_root=$1 stubd_report=$2
set --
if [ -f "$stubd_root/bin/activate" ]; then
    source "$stubd_root/bin/activate"
elif [ -d "$stubd_root/conda-meta" ]; then
    export CONDA_PREFIX=$stubd_root
    for stubd_script in "$stubd_root"/etc/conda/activate.d/*.sh; do
        if [ -f "$stubd_script" ]; then source "$stubd_script"; fi
    done
fi
exec "$stubd_root/bin/python" -c "$stubd_report"
"""
# This program must run on any Python, so that it can report one that is too old.
_REPORT = """
import sys
sys.path = [entry for entry in sys.path if entry]
import json, os, platform
report = {"variables": dict(os.environ), "python": platform.python_version()}
try:
    import numpy
    report["numpy"] = numpy.__version__
except Exception as error:
    report["numpy_error"] = str(error)
sys.stdout.write("\\nstubd-report " + json.dumps(report) + "\\n")
"""


def isolated(variables: dict[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in variables.items() if name not in _SERVERS_OWN}
    return kept | {"PYTHONNOUSERSITE": "1"}


def prepend(variables: dict[str, str], name: str, folder: Path) -> None:
    others = [each for each in variables.get(name, "").split(os.pathsep) if each]
    variables[name] = os.pathsep.join(dict.fromkeys([str(folder), *others]))


async def activate(root: Path, variables: dict[str, str], subject: str) -> dict[str, str]:
    """Returns the variables for a stub in the environment `root`. Errors call it `subject`."""
    variables = {"PATH": os.defpath} | variables
    if (root / "conda-meta").is_dir():
        variables |= _configured_in_conda(root, subject)
    command = ["bash", "--norc", "-c", _ACTIVATE, "activate", str(root), _REPORT]
    try:
        lines = await asyncio.wait_for(
            run(command, f"cannot start Python in {subject}", variables=variables),
            _SECONDS_TO_ACTIVATE,
        )
    except asyncio.TimeoutError:
        raise ServingError(f"{subject} took over {_SECONDS_TO_ACTIVATE} s to activate") from None
    reports = [line.partition(" ")[2] for line in lines if line.startswith("stubd-report ")]
    if not reports:
        raise ServingError(f"activating {subject} ended before its Python had started")
    report = json.loads(reports[-1])
    if _release(report["python"]) < _release(OLDEST_PYTHON):
        raise ServingError(
            f"{subject} has Python {report['python']}, but stubd needs {OLDEST_PYTHON} or later"
        )
    if "numpy" not in report:
        raise ServingError(
            f"{subject} cannot import NumPy ({report['numpy_error']}). Install numpy in it: "
            "that is the only package that stubd needs there."
        )
    if _release(report["numpy"]) < _release(OLDEST_NUMPY):
        raise ServingError(
            f"{subject} has NumPy {report['numpy']}, but stubd needs {OLDEST_NUMPY} or later"
        )
    activated: dict[str, str] = report["variables"]
    prepend(activated, "PATH", root / "bin")  # a moved venv's script names its old place
    if (root / "conda-meta").is_dir():
        prepend(activated, "LD_LIBRARY_PATH", root / "lib")  # as Triton does
    return activated


def _configured_in_conda(root: Path, subject: str) -> dict[str, str]:
    """The variables that `conda env config vars set` has stored."""
    state = root / "conda-meta" / "state"
    try:
        return dict(json.loads(state.read_bytes()).get("env_vars", {})) if state.exists() else {}
    except (OSError, ValueError) as error:
        raise ServingError(f"cannot read conda-meta/state in {subject}: {error}") from None


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]
