"""Other interpreters on this machine, and environments and packages for them."""

import os
import shutil
import subprocess
import zipfile
from functools import cache
from pathlib import Path

import pytest
from uv import find_uv_bin


def uv(*arguments):
    done = subprocess.run([find_uv_bin(), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@cache
def _find(version):
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    known_to_uv = subprocess.run(
        [find_uv_bin(), "python", "find", "--system", version], capture_output=True, text=True
    )
    for python in [
        *pyenv.glob(f"versions/{version}.*/bin/python"),
        known_to_uv.stdout.strip(),
        shutil.which(f"python{version}"),
    ]:
        if python and subprocess.run([python, "-c", ""], capture_output=True).returncode == 0:
            return Path(python)
    return None


def find_python(*versions):
    """The first of these, each such as "3.10", that is installed. With none, the test skips."""
    return next(filter(None, map(_find, versions)), None) or pytest.skip(
        f"Python {' or '.join(versions)} is not on PATH, known to uv, or in pyenv"
    )


def make_venv(folder, python, *requirements):
    uv("venv", "--no-project", "--python", python, folder)
    # uv compiles nothing, so under PYTHONDONTWRITEBYTECODE each process would compile NumPy anew.
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "keep_bytecode.pth").write_text("import sys; sys.dont_write_bytecode = False\n")
    if requirements:
        uv("pip", "install", "--python", folder, *requirements)
    return folder


def make_wheel(folder, name, version, files, entry_points=""):
    folder.mkdir(parents=True, exist_ok=True)
    about = f"{name}-{version}.dist-info"
    files = files | {
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/entry_points.txt": entry_points,
    }
    files[f"{about}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{about}/RECORD"])
    wheel = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel
