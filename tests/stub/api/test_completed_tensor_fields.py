"""`auto_complete_config` may set every field of a tensor that config.pbtxt may."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stubd.base.schemas import config_pb
from stubd_stub.api.model_config import ModelConfig
from tests.support.models import model, signature

RAGGED = """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        tensor = {"data_type": "TYPE_FP32", "dims": [-1]}
        config.add_input({"name": "IN", "allow_ragged_batch": True, **tensor})
        config.add_output({"name": "OUT", "reshape": {"shape": np.array([-1, 1])}, **tensor})
        return config

    def execute(self, requests):
        return [answer(OUT=np.float32([[[len(requests)]]])) for _ in requests]
"""
BATCHES_TWO = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 20000000 }\n"
TENSOR = {"name": "X", "data_type": "TYPE_FP32", "dims": [4]}


@pytest.mark.parametrize("written", ["", signature()], ids=["added", "completed"])
def test_an_input_that_is_made_ragged_batches_different_shapes(serve, written):
    server = serve({"m": model(RAGGED, BATCHES_TWO + written)})
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda n: server.infer("m", IN=np.ones((1, n), np.float32)), [1, 2])
        assert [each["OUT"].tolist() for each in answers] == [[[2]], [[2]]]


@pytest.mark.parametrize("side", ["input", "output"])
def test_every_field_of_the_schema_is_taken(side):
    fields = getattr(config_pb, f"Model{side.title()}").DESCRIPTOR.fields_by_name
    config = ModelConfig("{}")
    getattr(config, f"add_{side}")(dict.fromkeys(fields, True) | TENSOR)
    assert config.as_dict()[side][0].keys() == set(fields)


def test_a_field_that_the_config_sets_cannot_be_contradicted():
    config = ModelConfig(json.dumps({"input": [TENSOR | {"allow_ragged_batch": True}]}))
    with pytest.raises(ValueError, match="configuration specifies allow_ragged_batch True"):
        config.add_input(TENSOR | {"allow_ragged_batch": False})
