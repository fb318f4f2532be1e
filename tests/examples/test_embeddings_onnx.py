import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.manual import ROOT, runs
from tests.support.shell import Shell

pytestmark = pytest.mark.timeout(300)
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    folder = shutil.copytree(EXAMPLES / "embeddings_onnx", tmp_path_factory.mktemp("onnx") / "copy")
    subprocess.run([sys.executable, folder / "download.py"], check=True)
    return serve_for_module(folder)


def test_the_ensemble_gives_the_vectors_of_sentence_transformers(server):
    from sentence_transformers import SentenceTransformer

    texts = ["The cat sleeps.", "", "Où est la gare ?", "far too long " * 200]
    expected = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(texts)
    outputs = server.infer("minilm", TEXT=np.array(texts, object)[:, None])
    np.testing.assert_allclose(outputs["EMBEDDING"], expected, atol=1e-4)


@runs("examples/embeddings_onnx/README.md", text="stubd serve")
def test_the_commands_of_the_readme_work(server, tmp_path, text):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = Shell(tmp_path, server).run(text, {"examples/embeddings_onnx": server.repository})
    assert printed.splitlines()[-2].endswith("The cat sleeps.")
