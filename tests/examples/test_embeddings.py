"""Both examples of embeddings: with PyTorch, and as an ensemble with ONNX Runtime."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.examples import EXAMPLES, SECONDS_TO_START, run_client
from tests.support.manual import ROOT, runs
from tests.support.shell import Shell

pytestmark = pytest.mark.timeout(SECONDS_TO_START + 120)
TEXTS = [
    "The cat sleeps.",
    "",
    "Größe – 東京 🙂",
    "long " * 400,
    "Où est la gare ?",
    "Interest rates rose.",
]


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(EXAMPLES / "embeddings", seconds=SECONDS_TO_START)


@pytest.fixture(scope="module")
def onnx_server(serve_for_module, tmp_path_factory):
    folder = shutil.copytree(EXAMPLES / "embeddings_onnx", tmp_path_factory.mktemp("onnx") / "copy")
    subprocess.run([sys.executable, folder / "download.py"], check=True)
    return serve_for_module(folder)


@pytest.fixture(scope="module")
def expected():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode(TEXTS)


def embed(server, texts, protocol="grpc"):
    return server.infer("minilm", protocol, TEXT=np.array(texts, object)[:, None])["EMBEDDING"]


def test_embeddings_are_those_of_the_library(server, expected, protocol):
    np.testing.assert_allclose(embed(server, TEXTS, protocol), expected, atol=1e-5)


def test_requests_that_share_a_batch_each_get_their_own_rows(server, expected):
    parts = [slice(0, 1), slice(1, 3), slice(2, 5), slice(4, 5)] * 3
    with ThreadPoolExecutor(len(parts)) as threads:
        answers = threads.map(lambda part: embed(server, TEXTS[part]), parts)
    for part, vectors in zip(parts, answers, strict=True):
        np.testing.assert_allclose(vectors, expected[part], atol=1e-5)


def test_the_client_ranks_by_meaning(server):
    lines = run_client(server, "a pet", "Interest rates rose.", "The cat sleeps.").splitlines()
    assert [line.split(maxsplit=1)[1] for line in lines] == [TEXTS[0], TEXTS[-1]]


@runs("examples/embeddings/README.md", text="stubd serve")
def test_the_commands_of_the_readme_work(server, tmp_path, text):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = Shell(tmp_path, server).run(text)
    assert printed.splitlines()[-2].endswith("The cat sleeps.")


def test_the_onnx_ensemble_gives_the_embeddings_of_the_library(onnx_server, expected):
    np.testing.assert_allclose(embed(onnx_server, TEXTS), expected, atol=1e-4)


@runs("examples/embeddings_onnx/README.md", text="stubd serve")
def test_the_commands_of_the_onnx_readme_work(onnx_server, tmp_path, text):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    shell = Shell(tmp_path, onnx_server)
    printed = shell.run(text, {"examples/embeddings_onnx": onnx_server.repository})
    assert printed.splitlines()[-2].endswith("The cat sleeps.")
