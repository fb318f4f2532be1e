import re
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np

import c_python_backend_utils
import stubd_shm
import stubd_stub
import triton_python_backend_utils
from tests.support.models import model, signature
from tests.support.sidecar import CPU

WHOSE = """
from importlib.util import find_spec

class TritonPythonModel:
    def execute(self, requests):
        facts = np.array([pb_utils.__file__, find_spec("stubd_stub").origin], object)
        return [answer(OUT=facts) for request in requests]
"""


def test_triton_s_models_run_with_stubd_installed_in_their_python(
    tritonserver, make_triton, tmp_path
):
    # A stand-in for Triton's venv, which stays untouched: its NumPy, and what stubd installs.
    venv, installed = tmp_path / "venv", Path(tritonserver).parents[1] / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    ours = triton_python_backend_utils, c_python_backend_utils, stubd_stub, stubd_shm, msgpack
    packages = [Path(module.__file__).parent for module in ours]
    for package in *packages, *installed.glob("lib/*/site-packages/numpy*"):
        (site / package.name).symlink_to(package)
    program = tmp_path / "tritonserver"
    launcher = Path(tritonserver).read_text()
    program.write_text(re.sub("export PATH=.*", f"export PATH={venv}/bin:$PATH", launcher))
    program.chmod(0o755)

    triton = make_triton({"m": model(WHOSE, CPU + signature("BYTES"))}, program=program).start()
    utils, stub = triton.infer("m", IN=np.array([b"?"], object))["OUT"]
    assert stub.decode().startswith(str(site))
    assert utils.endswith(b"backends/python/triton_python_backend_utils.py")
