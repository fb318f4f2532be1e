"""TensorFlow is large, so it gets an environment of its own rather than a place in the extra."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.environments import load
from tests.support.models import parameter, write_models
from tests.support.pythons import make_venv

pytestmark = pytest.mark.timeout(300)

KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}  # it is imported four times
VALUES = np.random.default_rng(0).random((4, 3), np.float32)
EXPORT = """
import json, sys
import tensorflow as tf

class Model(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(tf.random.normal([3, 2], seed=0))

    @tf.function(input_signature=[tf.TensorSpec([None, 3], tf.float32, "x")])
    def dense(self, x):
        return {"y": tf.nn.softmax(x @ self.weights), "rows": tf.fill(tf.shape(x)[:1], len(x))}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "words")])
    def text(self, words):
        tf.debugging.assert_less(len(words), 3, "too many words")
        return {"joined": tf.strings.reduce_join(words)}

model = Model()
tf.saved_model.save(model, sys.argv[1], {"serving_default": model.dense, "text": model.text})
print(model.dense(json.loads(sys.argv[2]))["y"].numpy().tolist())
"""
WITH_TWO_GPUS = """
import tensorflow as tf
from stubd_stub.backends.tensorflow.model import TritonPythonModel

tf.config.list_physical_devices = lambda kind: ["first", "second"]
tf.config.set_visible_devices = lambda devices, kind: print("visible:", devices, flush=True)
tf.config.experimental.set_memory_growth = lambda device, is_on: None
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tensorflow")


@pytest.fixture(scope="module")
def own_answer(folder):
    venv = make_venv(folder / "venv", sys.executable, "tensorflow-cpu")
    (folder / "export.py").write_text(EXPORT)
    command = [venv / "bin/python", folder / "export.py", folder / "saved", str(VALUES.tolist())]
    return json.loads(subprocess.check_output(command, env=os.environ | KEEP_BYTECODE))


def add(repository, folder, name, config):
    config += parameter("EXECUTION_ENV_PATH", folder / "venv")
    write_models(repository, {name: {"config.pbtxt": config}})
    (repository / name / "model.savedmodel").symlink_to(folder / "saved")


@pytest.fixture(scope="module")
def server(serve_for_module, folder, own_answer):
    batching = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 50000000 }"
    add(folder / "models", folder, "dense", batching)
    add(folder / "models", folder, "text", parameter("TF_SIGNATURE_DEF", "text"))
    flags = "--model-control-mode=explicit", "--load-model=*", f"--environment-cache={folder}"
    return serve_for_module(folder / "models", *flags, env=KEEP_BYTECODE, seconds=120)


def test_the_signature_comes_from_the_file(server):
    metadata = server.get("/v2/models/dense").json()
    assert metadata["platform"] == "tensorflow_savedmodel"
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]


def test_a_batch_is_one_call_with_tensorflows_own_answer(server, own_answer):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda row: server.infer("dense", x=row[None]), VALUES))
    assert [each["rows"].item() for each in answers] == [4] * 4
    np.testing.assert_allclose([each["y"][0] for each in answers], own_answer, rtol=0, atol=1e-6)


def test_another_signature_takes_any_bytes(server):
    outputs = server.infer("text", words=np.array([b"\xff", b"a\0"], object))
    assert outputs["joined"].tolist() == [b"\xffa\0"]


def test_a_client_gets_the_cause_of_an_error_without_paths(server):
    with pytest.raises(InferenceServerException, match="too many words") as caught:
        server.infer("text", words=np.array(list("abc"), object))
    assert ".py" not in str(caught.value)


def test_kind_model_keeps_every_gpu_and_an_unused_option_is_logged(serve, folder, own_answer):
    write_models(folder / "backends", {"tensorflow": {"model.py": WITH_TWO_GPUS}})
    config = "instance_group { kind: KIND_MODEL }" + parameter("MAX_SESSION_SHARE_COUNT", 2)
    add(folder / "spread", folder, "spread", config)
    flags = f"--backend-directory={folder / 'backends'}", f"--environment-cache={folder}"
    server = serve(folder / "spread", *flags, env=KEEP_BYTECODE, seconds=120)
    assert "visible: ['first', 'second']" in server.log
    assert re.search("not apply.*MAX_SESSION_SHARE_COUNT", server.log)


def test_an_unknown_signature_is_refused_with_those_that_exist(server, folder):
    add(server.repository, folder, "unknown", parameter("TF_SIGNATURE_DEF", "other"))
    assert "one of ['serving_default', 'text']" in load(server, "unknown")
