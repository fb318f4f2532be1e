import json

import numpy as np

import triton_python_backend_utils as pb_utils
from stubd_stub.backends.base import FrameworkModel


class Recorder(FrameworkModel):
    def __init__(self, function, **config):
        self.function, self.calls = function, []
        config = {"max_batch_size": 8, "input": [], "batch_input": []} | config
        config |= {"parameters": {}, "optimization": {}}
        place = {"model_instance_kind": "CPU", "model_instance_device_id": "0"}
        self.initialize({"model_config": json.dumps(config), **place})

    def load(self, options, kind, device_id):
        return None

    def run(self, inputs, outputs):
        self.calls.append(inputs["IN"].shape)
        return {"OUT": self.function(inputs["IN"])}

    def answers(self, *values):
        requests = [
            pb_utils.InferenceRequest(
                model_name="m",
                inputs=[pb_utils.Tensor("IN", np.array(each))],
                requested_output_names=["OUT"],
            )
            for each in values
        ]
        return [
            each.error().message()
            if each.has_error()
            else each.output_tensors()[0].as_numpy().tolist()
            for each in self.execute(requests)
        ]


def test_requests_of_different_shapes_run_apart_and_unpadded():
    model = Recorder(lambda rows: rows.min(axis=1))
    assert model.answers([[5, 6]], [[7, 8, 9]], [[1, 2], [3, 4]]) == [[5], [7], [1, 3]]
    assert model.calls == [(3, 2), (1, 3)]


def test_an_unbatched_models_requests_are_never_joined():
    assert Recorder(np.sum, max_batch_size=0).answers([1, 2], [3, 4]) == [[3], [7]]


def test_an_output_without_the_batch_axis_is_an_error():
    [message] = Recorder(lambda rows: rows[0]).answers([[1, 2, 3]])
    assert "has shape [3] for a batch of 1" in message


def test_the_steps_of_sequences_never_run_twice():
    model = Recorder(lambda rows: np.arange(3)[rows], sequence_batching={})
    assert all("out of bounds" in message for message in model.answers([[1]], [[7]]))
    assert model.calls == [(2, 1)]
