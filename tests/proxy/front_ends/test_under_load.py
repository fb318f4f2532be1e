"""Many different requests at once, through two front ends, each get their own answer."""

import random
from contextlib import ExitStack

from tritonclient.grpc.service_pb2 import ModelInferResponse

from tests.support.models import model
from tests.support.wire import RawGrpc, framed, infer_message

CODE = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        if request.request_id().endswith("!"):
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(request.request_id()))
        return answer(OUT=given(request).reshape(1, -1))
"""
# Clients see the output without the dimension of 1 that the model adds.
CONFIG = """
input { name: "IN" data_type: TYPE_UINT8 dims: [-1] }
output { name: "OUT" data_type: TYPE_UINT8 dims: [-1] reshape { shape: [1, -1] } }
instance_group { count: 2 kind: KIND_CPU }
"""


def test_every_request_gets_its_own_answer_and_is_counted_once(serve):
    server, rng = serve({"m": model(CODE, CONFIG)}, "--front-ends=2"), random.Random(1)
    succeeded = failed = 0
    with ExitStack() as stack:
        clients = [stack.enter_context(RawGrpc(server)) for _ in range(2)]
        for _ in range(40):
            calls = []
            for client in clients * 20:
                size = rng.choices([1, 7, 300, 40_000], [30, 30, 30, 1])[0]
                data, request_id = (
                    rng.randbytes(size),
                    f"{rng.random()}{'!' * (rng.random() < 0.01)}",
                )
                calls.append((client, number := client.open(), request_id, data))
                client.send(number, framed(infer_message(data, model="m", id=request_id)), end=True)
            for client, number, request_id, data in calls:
                outcome = client.outcome(number)
                if request_id.endswith("!"):
                    assert outcome.message == request_id
                    failed += 1
                else:
                    (response,) = map(ModelInferResponse.FromString, outcome.replies)
                    assert (response.id, response.raw_output_contents[0]) == (request_id, data)
                    assert response.outputs[0].shape == [len(data)]
                    succeeded += 1
    counted = server.statistics("m")["inference_stats"]
    assert (counted["success"]["count"], counted["fail"]["count"]) == (succeeded, failed)
