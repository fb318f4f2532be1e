"""Triton gives no sign that it has reloaded a model's weights, so stubd must not cache them."""

import numpy as np

from tests.support import sidecar
from tests.support.models import model, signature
from tests.support.sidecar import CPU, pipeline

READS_WEIGHTS = """
class TritonPythonModel:
    def initialize(self, args):
        self.weight = float(Path(__file__).with_name("weight").read_text())

    def execute(self, requests):
        return [answer(OUT=given(request) * self.weight) for request in requests]
"""


def cached(files):
    return files | {"config.pbtxt": files["config.pbtxt"] + " response_cache { enable: true }"}


def test_a_cached_ensemble_follows_a_reload_that_was_sent_straight_to_triton(serve, make_triton):
    remote = model(READS_WEIGHTS, CPU + signature()) | {"1/weight": "1"}
    flags = "--model-control-mode=explicit", "--load-model=remote"
    triton = make_triton({"remote": remote}, *flags).start()
    models = {"inner": cached(pipeline("remote")), "outer": cached(pipeline("inner"))}
    stubd = serve(models, sidecar.upstream(triton), "--cache-config=local,size=1000000")

    def answers():
        return [stubd.infer(name, IN=np.float32([1]))["OUT"].item() for name in models]

    assert answers() == [1, 1]
    (triton.repository / "remote/1/weight").write_text("2")
    triton.client("grpc").load_model("remote")
    assert answers() == [2, 2]
