"""An exception in a batch tells no client of another's data."""

import re

import numpy as np
import pytest

from tests.support.models import model, parameter, signature
from tests.support.scheduling import Stream

BATCHES = """
max_batch_size: 3
dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 200000 }
""" + signature("INT64")
ISOLATED = parameter("ISOLATE_ERRORS", "true")
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
PICKY = """
def doubled(requests):
    for request in requests:
        given(request)[...] *= 2
    for request in requests:
        if (value := given(request)[0, -1]) < 0:
            raise ValueError(f"secret {value}")
    return [answer(OUT=given(request)[:, -1:]) for request in requests]

class TritonPythonModel:
"""
RETURNS = "    def execute(self, requests): return doubled(requests)"
SENDS = """
    async def execute(self, requests):
        senders = [request.get_response_sender() for request in requests]
        for sender, response in zip(senders, doubled(requests)):
            sender.send(response, flags=1)
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {
            "plain": model(PICKY + RETURNS, BATCHES),
            "streams": model(PICKY + SENDS, BATCHES + DECOUPLED),
            "isolated": model(PICKY + RETURNS, BATCHES + ISOLATED),
            "isolated_streams": model(PICKY + SENDS, BATCHES + DECOUPLED + ISOLATED),
            "sequences": model(config="sequence_batching {}\n" + ISOLATED),
        },
        "--exit-on-error=false",
    )


def outcomes(server, name, values, size=1):
    stream = Stream(server)
    for value in values:
        stream.send(name, IN=np.full((1, size), value))
    results = [stream.next() for _ in values]
    return [
        str(each) if isinstance(each, Exception) else each.as_numpy("OUT").item()
        for each in results
    ]


@pytest.mark.parametrize("name", ["plain", "streams"])
def test_the_clients_of_a_batch_get_the_type_and_an_id_that_finds_the_text(server, name):
    for error in outcomes(server, name, [1, -21, 3]):
        assert "ValueError" in error and "secret" not in error
        [error_id] = re.findall(r"under error (\w+)", error)
        server.wait_for_log(error_id)
        assert "secret -42" in server.log.partition(error_id)[2]


def test_a_request_that_ran_alone_gets_the_text(server):
    assert "ValueError: secret -42" in outcomes(server, "plain", [-21])[0]


@pytest.mark.parametrize("size", [1, 5000])
@pytest.mark.parametrize("name", ["isolated", "isolated_streams"])
def test_isolated_requests_run_again_on_their_inputs_as_they_came(server, name, size):
    first, error, third = outcomes(server, name, [1, -21, 3], size)
    assert (first, third) == (2, 6) and "secret -42" in error


def test_sequences_cannot_be_isolated(server):
    assert "ISOLATE_ERRORS of model 'sequences' cannot go with sequence_batching" in server.log
