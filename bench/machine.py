"""Describes the machine and the programs that a run measured."""

import os
import platform
import re
import subprocess
from datetime import datetime, timezone
from importlib.metadata import distributions, version
from pathlib import Path

import psutil

from bench import tools

SITE = "lib/*/site-packages"
PEERS = {
    (f"venv/{SITE}", "nvidia-pytriton"): "Triton from nvidia-pytriton",
    (f"venv/{SITE}", "numpy"): "its NumPy",
    ("perf", "perf-analyzer"): "perf_analyzer",
    (f"mosec/{SITE}", "mosec"): "mosec",
    (f"litserve/{SITE}", "litserve"): "LitServe",
    (f"torch/{SITE}", "torch"): "torch",
    (f"torch/{SITE}", "transformers"): "transformers",
}


def describe() -> dict[str, str]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    memory = psutil.virtual_memory().total / 2**30
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "machine": f"{cores} cores of {cpu[1] if cpu else platform.machine()}, {memory:.0f} GiB, "
        f"Linux {platform.release()}",
        "stubd": f"{version('stubd')} ({_commit()}), Python {platform.python_version()}, "
        f"NumPy {version('numpy')}",
    }


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(
            command, cwd=tools.BENCH, stderr=subprocess.DEVNULL, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "no commit"


def peer_versions() -> str:
    """The versions of the peer programs that have been installed so far."""
    found = [
        f"{label} {each.version}"
        for (folder, name), label in PEERS.items()
        for each in distributions(name=name, path=[*map(str, tools.PEERS.glob(folder))])
    ]
    return ", ".join(found) or "none"
