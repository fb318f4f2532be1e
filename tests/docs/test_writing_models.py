"""The snippets of the page on writing models, each put into the class that it leaves out."""

from textwrap import indent

import numpy as np

import stubd
from tests.support.manual import runs
from tests.support.models import write_models

PAGE = "docs/writing-models.md"
CLASS = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def network(self, tokens, out):
        out[:] = tokens / 2

    def generate(self, request):
        return (np.int32([token]) for token in range(3))
"""
EXECUTE = """
    def execute(self, requests):
        [request] = requests
        x = request.inputs()[0].as_numpy()
"""
DECOUPLED = {"config.pbtxt": "model_transaction_policy { decoupled: true }"}


def serve(folder, **models):
    write_models(folder, models)
    return stubd.Server(folder)


@runs(PAGE, double="class TritonPythonModel", call="call.exec()")
def test_the_first_model_doubles_for_a_client_and_for_a_caller(tmp_path, double, call):
    call = call.replace("...", "return [pb_utils.InferenceResponse(response.output_tensors())]")
    caller = CLASS + EXECUTE + indent(call, " " * 8)
    with serve(tmp_path, double={"model.py": double}, caller={"model.py": caller}) as server:
        for name in "double", "caller":
            assert server.infer(name, {"IN": [1, 2]})["OUT"].tolist() == [2, 4]


@runs(PAGE, text="pb_utils.stack")
def test_the_batching_snippet_answers(tmp_path, text):
    with serve(tmp_path, m={"model.py": CLASS + indent(text, " " * 4)}) as server:
        assert server.infer("m", {"TOKENS": [[1, 2]]})["SCORES"].tolist() == [[0.5, 1]]


@runs(PAGE, sender="sender.send", generator="pb_utils.stream")
def test_both_streaming_snippets_send_every_token(tmp_path, sender, generator):
    models = {
        "sender": {"model.py": CLASS + indent(sender, " " * 4)} | DECOUPLED,
        "generator": {"model.py": CLASS + EXECUTE + indent(generator, " " * 8)} | DECOUPLED,
    }
    with serve(tmp_path, **models) as server:
        for name in models:
            assert [each["TOKEN"].item() for each in server.stream(name, {"IN": 0})] == [0, 1, 2]


@runs(PAGE, double="class TritonPythonModel", test="test_it_doubles")
def test_the_test_with_no_server_passes(double, test):
    names = {"np": np}
    exec(double + test, names)
    names["test_it_doubles"]()
