"""A loop over a BLS stream goes on where the last read stopped, and starts over after the end."""

import pytest

from tests.support.inside import cases, run
from tests.support.models import model

COUNTS = """
class TritonPythonModel:
    def execute(self, requests):
        sender, count = requests[0].get_response_sender(), given(requests[0])[0]
        for number in range(count):
            sender.send(answer(OUT=[number]), flags=int(number == count - 1))
"""
CODE = """
    import asyncio

    def stream(count):
        inputs = [pb_utils.Tensor("IN", np.array([count]))]
        call = pb_utils.InferenceRequest(
            model_name="counts", inputs=inputs, requested_output_names=[]
        )
        return call.exec(decoupled=True)

    def number(response):
        return response.output_tensors()[0].as_numpy().item()

    def next_then_for(request):
        responses = stream(4)
        return [number(next(responses)), *([number(each) for each in responses] for _ in "12")]

    def next_then_async_for(request):
        async def read(responses):
            first = number(await anext(responses))
            return [first, [number(each) async for each in responses]]

        return asyncio.run(read(stream(4)))

    def break_in_a_second_loop(request):
        responses = stream(4)
        list(responses)
        for each in responses:
            break
        return [number(each) for each in responses]

    def only_one_response(request):
        responses = stream(1)
        return [number(next(responses)), [number(each) for each in responses]]
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    counts = model(COUNTS, "model_transaction_policy { decoupled: true }")
    return serve_for_module({"m": cases(CODE), "counts": counts})


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("next_then_for", [0, [1, 2, 3], [0, 1, 2, 3]]),
        ("next_then_async_for", [0, [1, 2, 3]]),
        ("break_in_a_second_loop", [1, 2, 3]),
        ("only_one_response", [0, []]),
    ],
)
def test_a_loop_goes_on_from_the_last_response_read(server, case, expected):
    assert run(server, "m", case) == expected
