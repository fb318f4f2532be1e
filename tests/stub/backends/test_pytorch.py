import io
import os
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from tritonclient.utils import InferenceServerException

from stubd_stub.api.errors import TritonModelException
from stubd_stub.backends.pytorch.naming import arguments_by_input, results_by_output
from tests.support.environments import load
from tests.support.models import parameter, write_models

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

CLASS = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = torch.nn.Linear(3, 2), torch.nn.Dropout()

    def forward(self, x):
        facts = torch.tensor([[len(x), torch.get_num_threads()]]).expand(len(x), 2)
        return {"y": self.dropout(self.layer(x)), "facts": facts, "half": x.bfloat16()}
"""


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)

    def forward(self, a, b):
        return self.layer(a) - b, a / b


class Keywords(Pair):
    def forward(self, a, times, *, b):
        return {"scaled": self.layer(a) * times - b}


class Shout(torch.nn.Module):
    def forward(self, words: list[str]) -> list[str]:
        assert len(words) < 3, "too many words"
        return [word + "!" for word in words]


class FromDict(torch.nn.Module):
    def forward(self, given: dict[str, torch.Tensor]):
        return given["left"] - given["right"]


SEVERAL_CLASSES = """
import torch

class Other(torch.nn.Module): ...

class Subtract(torch.nn.Module):
    def forward(self, *tensors):
        return tensors[0] - tensors[1]
"""


def saved(save, thing):
    file = io.BytesIO()
    save(thing, file)
    return file.getvalue()


def tensors(role, *names):
    return "".join(f'{role} {{ name: "{n}" data_type: TYPE_FP32 dims: [3] }}\n' for n in names)


torch.manual_seed(0)
A, B = torch.rand(4, 3), torch.rand(4, 3)
PAIR, KEYWORDS = Pair(), Keywords()
exec(CLASS, _namespace := {})
NET = _namespace["Net"]().eval()


@pytest.fixture(scope="module")
def server(serve_for_module):
    rows = {0: torch.export.Dim("rows")}
    shapes = {"a": rows, "times": None, "b": rows}
    exported = torch.export.export(KEYWORDS, (A, 3), {"b": B}, dynamic_shapes=shapes)
    models = {
        "script": {
            "1/model.pt": saved(torch.jit.save, torch.jit.script(PAIR)),
            "config.pbtxt": 'platform: "pytorch_libtorch" max_batch_size: 4\n'
            + tensors("input", "B__1", "A__0")
            + tensors("output", "RATIO__1", "DIFFERENCE__0"),
        },
        "text": {"1/model.pt": saved(torch.jit.save, torch.jit.script(Shout()))},
        "from_dict": {"1/model.pt": saved(torch.jit.save, torch.jit.script(FromDict()))},
        "chosen": {
            "1/model.py": SEVERAL_CLASSES,
            "config.pbtxt": 'backend: "pytorch"\n'
            + parameter("MODEL_CLASS", "Subtract")
            + parameter("TORCH_COMPILE_OPTIONAL_PARAMETERS", r"{\"backend\": \"eager\"}"),
        },
        "renamed": {
            "1/model.pt2": saved(torch.export.save, torch.export.export(PAIR, (A[0], B[0]))),
            "config.pbtxt": tensors("input", "B__1", "A__0") + 'output { name: "RATIO__1" }',
        },
        "exported": {"1/model.pt2": saved(torch.export.save, exported)},
        "class": {
            "1/model.py": CLASS,
            "1/model.pt": saved(torch.save, NET.state_dict()),
            "config.pbtxt": 'backend: "pytorch" runtime: "model.py" max_batch_size: 4\n'
            "dynamic_batching { max_queue_delay_microseconds: 50000000 }\n"
            + tensors("input", "x")
            + 'output { name: "y" data_type: TYPE_FP32 dims: [2] }\n'
            'output { name: "facts" data_type: TYPE_INT64 dims: [2] }\n'
            'output { name: "half" data_type: TYPE_BF16 dims: [3] }\n'
            + parameter("INTRA_OP_THREAD_COUNT", os.cpu_count() + 1),
        },
    }
    flags = "--model-control-mode=explicit", "--load-model=*"
    return serve_for_module(models, *flags, seconds=110)


def assert_same(array, tensor):
    np.testing.assert_allclose(array, tensor.detach().numpy(), rtol=0, atol=1e-6)


def test_torchscript_takes_and_gives_by_index(server, protocol):
    outputs = server.infer("script", protocol, A__0=A.numpy(), B__1=B.numpy())
    assert_same(outputs["DIFFERENCE__0"], PAIR(A, B)[0])
    assert_same(outputs["RATIO__1"], PAIR(A, B)[1])


def test_torchscript_needs_no_config_and_takes_strings(server):
    outputs = server.infer("text", words=np.array(["é", "b"], object))
    assert outputs["OUTPUT__0"].tolist() == ["é!".encode(), b"b!"]


def test_a_client_gets_the_cause_of_an_error_without_the_source(server):
    with pytest.raises(InferenceServerException, match="too many words") as caught:
        server.infer("text", words=np.array(list("abc"), object))
    assert "def forward" not in str(caught.value)


def test_an_exported_programs_signature_comes_from_its_file(server):
    metadata = server.get("/v2/models/exported").json()
    assert metadata["inputs"] == [{"name": n, "datatype": "FP32", "shape": [-1, 3]} for n in "ab"]
    assert metadata["outputs"] == [{"name": "scaled", "datatype": "FP32", "shape": [-1, 3]}]


def test_an_exported_program_answers_as_torch_does(server):
    outputs = server.infer("exported", b=B[:3].numpy(), a=A[:3].numpy())
    assert_same(outputs["scaled"], KEYWORDS(A[:3], 3, b=B[:3])["scaled"])


def test_a_class_gets_its_weights_its_threads_and_a_batch_in_one_call(server):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda row: server.infer("class", x=row[None]), A.numpy()))
    joined = {name: np.concatenate([each[name] for each in answers]) for name in answers[0]}
    assert_same(joined["y"], NET(A)["y"])
    assert_same(joined["half"].astype(np.float32), A.bfloat16().float())
    assert joined["facts"].tolist() == [[4, os.cpu_count() + 1]] * 4


def test_an_exported_program_takes_and_gives_by_index(server):
    outputs = server.infer("renamed", A__0=A[1].numpy(), B__1=B[1].numpy())
    assert_same(outputs["RATIO__1"], A[1] / B[1])


def test_torchscript_that_takes_a_dict_gets_every_input_in_it(server):
    assert_same(server.infer("from_dict", right=B.numpy(), left=A.numpy())["OUTPUT__0"], A - B)


def test_a_chosen_and_compiled_class_takes_bfloat16(server):
    a, b = (each.numpy().astype(ml_dtypes.bfloat16) for each in (A, B))
    outputs = server.infer("chosen", B__1=b, A__0=a)
    assert_same(outputs["OUTPUT__0"].astype(np.float32), (A.bfloat16() - B.bfloat16()).float())


def test_weights_without_a_class_do_not_load(server):
    write_models(server.repository, {"bare": {"1/model.pt": saved(torch.save, NET.state_dict())}})
    assert "is not TorchScript" in load(server, "bare")


@pytest.mark.parametrize(
    ("names", "arguments"), [(["b", "a"], "ba"), (["X__1", "Y__0"], "ba"), (["x", "y"], "ab")]
)
def test_inputs_go_by_name_then_index_then_order(names, arguments):
    found = arguments_by_input(names, ["a", "b"], is_ordered=True)
    assert found == dict(zip(names, arguments, strict=True))


@pytest.mark.parametrize(
    "names", [["X__0", "Y__0"], ["X__2"], ["X__0", "y"], ["x", "y", "z"], ["b", "typo"]]
)
def test_inputs_that_could_be_mixed_up_are_refused(names):
    with pytest.raises(TritonModelException):
        arguments_by_input(names, ["a", "b"], is_ordered=True)


def test_the_order_of_a_requests_inputs_means_nothing():
    with pytest.raises(TritonModelException, match="Name each input"):
        arguments_by_input(["x", "y"], ["a", "b"], is_ordered=False)


def test_an_output_named_after_one_field_never_gets_another():
    result = namedtuple("Result", ["logits", "hidden"])(1, 2)
    assert results_by_output(result, ["scores", "hidden"]) == {"scores": 1, "hidden": 2}
    with pytest.raises(TritonModelException, match="do not fit"):
        results_by_output(result, ["hidden", "scores"])


@pytest.mark.parametrize(("result", "names"), [({"a": 1}, ["b"]), ((1, 2), ["X__2"]), (1, "xy")])
def test_outputs_that_the_model_lacks_are_refused(result, names):
    with pytest.raises(TritonModelException, match="do not fit"):
        results_by_output(result, list(names))
