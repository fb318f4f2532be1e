"""With no GPU, this runs the example on the CPU."""

import numpy as np
import pytest

from tests.support.examples import EXAMPLES, SECONDS_TO_START
from tests.support.manual import ROOT, runs
from tests.support.shell import Shell

pytestmark = pytest.mark.timeout(SECONDS_TO_START + 120)


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(EXAMPLES / "gpu_graphs", seconds=SECONDS_TO_START)


def test_a_text_gets_the_same_vector_alone_and_in_a_batch(server):
    tokens = np.zeros((3, 128), np.int64)
    tokens[:, :3] = [[101, 4937, 102], [101, 3899, 102], [101, 1 << 40, 102]]
    together = server.infer("minilm", TOKENS=tokens)["EMBEDDING"]
    alone = server.infer("minilm", TOKENS=tokens[1:2])["EMBEDDING"]
    np.testing.assert_allclose(together[1:2], alone, atol=5e-3)
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, atol=1e-3)
    assert "without CUDA graphs" not in server.log


@runs("examples/gpu_graphs/README.md", text="stubd serve")
def test_the_commands_of_the_readme_work(server, tmp_path, text):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = Shell(tmp_path, server).run(text)
    assert printed.splitlines()[-2].endswith("The cat sleeps.")
