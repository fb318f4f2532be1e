"""The blocks that install packages, for the server or for a model."""

import os

import numpy as np
import onnx.parser
import pytest

from tests.support.environments import ask, reporter
from tests.support.manual import runs
from tests.support.models import write_models
from tests.support.pythons import find_python

pytestmark = pytest.mark.timeout(600)
VERSION = "importlib.metadata.version('scikit-learn')"


@runs("docs/environments.md", listed="requirements.txt", inline="/// script")
def test_each_model_gets_the_packages_and_the_python_that_it_declares(shell, listed, inline):
    models = {"classifier": "", "older": inline}
    imports = "import importlib.metadata\n"
    write_models(
        shell.folder / "models",
        {name: reporter(imports=head + imports) for name, head in models.items()},
    )
    shell.env["PATH"] += f"{os.pathsep}{find_python('3.10').parent}"
    shell.run(listed)
    assert ask(shell.server, "classifier", VERSION) == "1.5.2"
    assert ask(shell.server, "older", VERSION)
    assert ask(shell.server, "older", "[sys.version_info.minor, np.__version__[0]]") == [10, "1"]


@runs("docs/backends.md", text="resnet.onnx")
def test_an_onnx_file_is_served_with_no_config(shell, text):
    graph = '<ir_version: 9, opset_import: ["" : 20]> g (float[N] X) => (float[N] Y) { Y = Neg(X) }'
    onnx.save(onnx.parser.parse_model(graph), shell.folder / "resnet.onnx")
    shell.run(text)
    assert shell.server.infer("resnet", X=np.float32([1, 2]))["Y"].tolist() == [-1, -2]


@runs("docs/deployment.md", base="pip install .")
@runs("docs/gpu.md", gpu=".[gpu]")
def test_the_other_installs_resolve(shell, base, gpu):
    shell.run(base + base.partition("with extras: ")[2] + gpu)


def test_an_extra_that_does_not_exist_would_be_noticed(shell):
    with pytest.raises(AssertionError, match="nothing"):
        shell.run("pip install '.[nothing]'")
