"""The API as a library: a model can be unit-tested and type-checked with no server."""

import asyncio
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import c_python_backend_utils
import triton_python_backend_utils as pb_utils

ANNOTATED = """
    from collections.abc import Iterator

    import numpy as np
    import triton_python_backend_utils as pb_utils

    def pieces() -> Iterator[pb_utils.Tensor]:
        yield pb_utils.Tensor("OUT", pb_utils.empty((2, 3), np.float32))

    class TritonPythonModel:
        def execute(
            self, requests: list[pb_utils.InferenceRequest]
        ) -> list[pb_utils.InferenceResponse]:
            call = pb_utils.InferenceRequest(model_name="m", inputs=[], requested_output_names=[])
            if error := call.exec().error():
                return [pb_utils.InferenceResponse(error=error)]
            for response in call.exec(decoupled=True):
                pb_utils.Logger.log(response.parameters(), pb_utils.Logger.INFO)
            pb_utils.stream(requests[0], pieces())
            pb_utils.InferenceResponse(error="a mistake")
            return pb_utils.split(requests, {"OUT": pb_utils.stack(requests, "IN")})
"""


def request(**arrays):
    inputs = [pb_utils.Tensor(name, np.asarray(value)) for name, value in arrays.items()]
    return pb_utils.InferenceRequest(model_name="m", inputs=inputs, requested_output_names=[])


def outputs(responses):
    return [[each.as_numpy().tolist() for each in one.output_tensors()] for one in responses]


def test_stack_pads_and_split_unpads():
    requests = [request(IN=[[1, 2, 3]]), request(IN=[[4], [5]])]
    batch = pb_utils.stack(requests, "IN", pad=-1)
    assert batch.tolist() == [[1, 2, 3], [4, -1, -1], [5, -1, -1]]
    responses = pb_utils.split(requests, {"A": batch, "B": batch.sum(1)}, unpad={"A": "IN"})
    assert outputs(responses) == [[[[1, 2, 3]], [6]], [[[4], [5]], [2, 3]]]


def test_strings_are_padded_with_empty_ones():
    requests = [request(IN=np.array([row], object)) for row in ([b"a"], [b"b", b"c"])]
    assert pb_utils.stack(requests, "IN").tolist() == [[b"a", b""], [b"b", b"c"]]


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: pb_utils.stack([request(IN=[1])], "X"), "no input 'X'"),
        (lambda: pb_utils.stack([request(IN=[1]), request(IN=[1.0])], "IN"), "cannot stack"),
        (lambda: pb_utils.split([request(IN=[1])], {"A": np.zeros(2)}), "have 1 rows"),
        (lambda: pb_utils.split([request(A=[1], B=[1, 2])], {}), "share no first axis"),
        (lambda: pb_utils.Tensor("", np.zeros(1)), "empty string"),
        (lambda: pb_utils.Tensor("A", np.zeros(1, ">f4")), "not supported"),
        (lambda: pb_utils.InferenceResponse(parameters={"a": None}), "bool/int/str"),
        (lambda: request().exec(), "needs a server"),
        (lambda: pb_utils.is_model_ready("m"), "needs a server"),
        (pb_utils.get_model_dir, "needs a model that a server has loaded"),
    ],
)
def test_a_wrong_use_raises_and_says_why(attempt, words):
    with pytest.raises(pb_utils.TritonModelException, match=words):
        attempt()


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: pb_utils.Tensor("A", [1]),
        lambda: pb_utils.Tensor("A", np.float32(1)),
        lambda: pb_utils.InferenceResponse(error="text"),
        lambda: pb_utils.InferenceRequest(model_name="m"),
        lambda: pb_utils.InferenceRequest("", 0, [], [], "m", model_version="1"),
        lambda: pb_utils.TritonError("text", 8),
        lambda: pb_utils.Logger.log_info(1),
    ],
)
def test_an_argument_of_the_wrong_type_is_a_type_error(attempt):
    with pytest.raises(TypeError):
        attempt()


def test_a_sender_keeps_its_responses_for_the_test():
    asked = request()
    pb_utils.stream(asked, ({"OUT": np.array([each])} for each in range(2)))
    assert outputs(asked.get_response_sender().responses) == [[[0]], [[1]]]


def test_an_async_generators_exception_becomes_the_last_response():
    async def items():
        yield {"OUT": np.array([1])}
        raise ValueError("broken")

    asked = request()
    asyncio.run(pb_utils.stream(asked, items()))
    first, last = asked.get_response_sender().responses
    assert (first.has_error(), last.error().message()) == (False, "ValueError: broken")


def test_empty_metrics_and_the_logger_work_locally(capsys):
    family = pb_utils.MetricFamily("n", "text", pb_utils.MetricFamily.COUNTER)
    metric = family.Metric()
    metric.increment(2)
    pb_utils.Logger.log_warn("said")
    assert (metric.value(), capsys.readouterr().err) == (2, "said\n")
    assert pb_utils.empty((2, 50_000), np.int8).shape == (2, 50_000)


def test_the_native_module_has_tritons_names():
    names = """
        Tensor InferenceRequest InferenceResponse TritonError TritonModelException Logger
        MetricFamily Metric MetricKind COUNTER GAUGE HISTOGRAM PreferredMemory MemoryType
        TRITONSERVER_MEMORY_CPU TRITONSERVER_MEMORY_GPU InferenceResponseSender ResponseIterator
        InferenceTrace load_model unload_model is_model_ready shared_memory
        async_event_future_done_callback
    """
    assert set(names.split()) <= set(dir(c_python_backend_utils))


def test_mypy_finds_the_one_mistake_in_an_annotated_model(tmp_path):
    pytest.importorskip("mypy")
    text = textwrap.dedent(ANNOTATED)
    (tmp_path / "model.py").write_text(text)
    command = [sys.executable, "-m", "mypy", "--strict", "--no-error-summary", "model.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    line = text[: text.index("a mistake")].count("\n") + 1
    assert [each.split(": ")[0] for each in report.splitlines()] == [f"model.py:{line}"], report
