"""A native backend for Triton, whose wheel has only the Python one."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import signature

SOURCE = Path(__file__).with_name("native_backend.c")


def build_backends(folder, *names):
    """The same backend under each name. Triton itself supplies the functions that it calls."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    for name in names:
        (folder / name).mkdir(parents=True)
        library = folder / name / f"libtriton_{name}.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-o", library, SOURCE], check=True)
    return folder


def native_model(backend="repeat", config="", dims="-1"):
    """OUT is IN, which is FP32, as many times over as its first element says."""
    head = f'backend: "{backend}" instance_group {{ kind: KIND_CPU }}\n'
    return {"config.pbtxt": head + signature(dims=dims) + config, "1/.keep": ""}


def repeated(times, count):
    """An input for a native model, and its answer."""
    values = np.arange(count, dtype=np.float32) + times
    return values, np.tile(values, times)


def runs(triton):
    """How many requests its native models have run."""
    return triton.log.count("the native backend ran")
