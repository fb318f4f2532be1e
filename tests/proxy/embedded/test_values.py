import numpy as np
import pytest

import stubd
from stubd_shm.datatypes import BY_NUMPY
from tests.support.embedded import MIRROR
from tests.support.models import model

TYPED = ["BOOL", "INT8", "UINT64", "FP16", "FP32", "BF16", "STRING"]
TYPED_CONFIG = "max_batch_size: 4\n" + "".join(
    f'input {{ name: "{name}" data_type: TYPE_{name} dims: [-1] optional: true }}\n'
    f'output {{ name: "{name}" data_type: TYPE_{name} dims: [-1] }}\n'
    for name in TYPED
)
SCRIBBLER = """
    class TritonPythonModel:
        def execute(self, requests):
            array = given(requests[0])
            array += 1
            return [answer(A=array, B=array)]
"""
SIZES = [4, 1 << 20]  # inside a message, and in shared memory


@pytest.fixture(scope="module")
def server(embed_for_module):
    typed = MIRROR | {"config.pbtxt": TYPED_CONFIG}
    return embed_for_module({"mirror": MIRROR, "typed": typed, "scribbler": model(SCRIBBLER)})


@pytest.mark.parametrize("dtype", [each for each in BY_NUMPY if each.kind != "O"], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (300, 200)], ids=str)
def test_an_array_comes_back_as_it_went(server, dtype, shape):
    array = np.asarray(np.random.default_rng(1).integers(0, 100, shape)).astype(dtype)
    np.testing.assert_array_equal(server.infer("mirror", {"X": array})["X"], array, strict=True)


@pytest.mark.parametrize("side", [4, 300])
@pytest.mark.parametrize(
    "view",
    [np.transpose, lambda a: a[::-2, ::2], lambda a: a.astype(">i4"), np.matrix.view],
    ids=["transposed", "strided", "big-endian", "subclass"],
)
def test_an_array_in_any_layout_keeps_its_values(server, side, view):
    array = view(np.arange(side * side).reshape(side, side).view(np.matrix))
    np.testing.assert_array_equal(server.infer("mirror", {"X": array})["X"], array)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("BOOL", [True, False], np.array([[True, False]])),
        ("INT8", -128, np.array([[-128]], np.int8)),
        ("INT8", np.int64(7), np.array([[7]], np.int8)),
        ("INT8", [], np.zeros((1, 0), np.int8)),
        ("UINT64", [2**64 - 1, 1], np.array([[2**64 - 1, 1]], np.uint64)),
        ("FP16", [[0.5], [3]], np.array([[0.5], [3]], np.float16)),
        ("FP32", [np.ones(2), np.zeros(2)], np.array([[1, 1], [0, 0]], np.float32)),
        ("FP32", (np.inf, np.nan), np.array([[np.inf, np.nan]], np.float32)),
        ("BF16", [1.5, 257, 259, np.nan], np.array([[1.5, 256, 260, np.nan]], np.float32)),
        ("STRING", "naïve", np.array([["naïve".encode()]], object)),
        ("STRING", [b"a\0", ""], np.array([[b"a\0", b""]], object)),
        ("STRING", np.array([["é", "bc"]]), np.array([["é".encode(), b"bc"]], object)),
    ],
)
def test_plain_values_take_the_datatype_and_rank_of_the_signature(server, name, value, expected):
    np.testing.assert_array_equal(server.infer("typed", {name: value})[name], expected, strict=True)


def test_plain_values_for_a_model_with_no_signature_keep_their_kind(server):
    result = server.infer("mirror", {"a": [1], "b": [1, 2.5], "c": True, "d": "text"})
    assert [each.dtype.name for each in result.values()] == ["int64", "float64", "bool", "object"]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("INT8", [300], "a value that INT8 cannot hold"),
        ("UINT64", [-1], "a value that UINT64 cannot hold"),
        ("FP16", [1e6], "a value that FP16 cannot hold"),
        ("FP32", [10**400], "a value that FP32 cannot hold"),
        ("STRING", "\ud800", "a value that BYTES cannot hold"),
        ("INT8", [1.5], "takes integers, not float"),
        ("FP32", ["1"], "takes numbers, not str"),
        ("FP32", None, "takes numbers, not NoneType"),
        ("BOOL", [2], "takes bools, not int"),
        ("STRING", [1], "takes str or bytes, not int"),
        ("FP32", [[1], [2, 3]], "ragged"),
        ("FP32", [np.ones((2, 2)), np.ones((2, 3))], "ragged"),
        ("FP32", np.ones((1, 2)), "data-type is 'FP64', but model 'typed' expects 'FP32'"),
        ("FP32", np.ones(2, np.float32), "unexpected shape"),
        ("FP32", np.ones((1, 2), complex), "dtype complex128"),
        ("OTHER", [1], "unexpected inference input 'OTHER'"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_rather_than_changed(server, name, value, words):
    with pytest.raises(stubd.ServingError, match=words) as caught:
        server.infer("typed", {name: value})
    assert caught.value.code is stubd.Code.INVALID_ARG
    assert f"'{name}'" in caught.value.message


@pytest.mark.parametrize("size", SIZES)
def test_a_model_that_writes_to_its_input_leaves_the_callers_array_alone(server, size):
    array = np.zeros(size, np.int32)
    assert server.infer("scribbler", {"IN": array})["A"].all()
    assert not array.any()


@pytest.mark.parametrize("size", SIZES)
def test_an_input_is_taken_as_it_was_at_the_call(server, size):
    array, values = np.zeros(size, np.int32), [0]
    stream = server.stream("mirror", {"X": array, "Y": values})
    array[:] = values[0] = 1
    result = next(stream)
    assert not result["X"].any() and not result["Y"].any()


@pytest.mark.parametrize("size", SIZES)
def test_outputs_are_writable_and_share_nothing(server, size):
    result = server.infer("scribbler", {"IN": np.zeros(size, np.int32)})
    result["A"][:] = 7
    assert (result["B"] == 1).all()


def test_results_outlive_the_server(embed):
    server = embed({"mirror": MIRROR})
    results = [server.infer("mirror", {"X": np.full(size, size)}) for size in SIZES]
    unread = server.stream("mirror", {"X": np.full(SIZES[-1], SIZES[-1])})
    server.infer("mirror", {"X": 1})  # so the stream has had its answer
    server.close()
    assert [set(each["X"]) for each in [*results, *unread]] == [{4}, {1 << 20}, {1 << 20}]
