"""stubd in front of a Triton whose models change, and what its client gets at a stream's end."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import sidecar
from tests.support.models import model, signature, write_models
from tests.support.server import tensors
from tests.support.sidecar import CPU, DECOUPLED, SEQUENCES, open_stream, pipeline
from tests.support.waiting import wait_until

ONE = np.int32([1])
PLAIN = CPU + signature("INT32")
ALL_VERSIONS = "version_policy { all {} }\n"
TELLS_VERSION = """
class TritonPythonModel:
    def initialize(self, args):
        self.version = np.int32([args["model_version"]])
        self.streams = "model_transaction_policy" in json.loads(args["model_config"])

    def execute(self, requests):
        if not self.streams:
            return [answer(OUT=self.version) for _ in requests]
        for request in requests:
            sender = request.get_response_sender()
            sender.send(answer(OUT=self.version))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
ENDS_WITH_NO_TENSORS = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(answer(), final)
"""


@pytest.fixture(scope="module")
def triton(make_triton_for_module):
    models = {
        "once": model(TELLS_VERSION, PLAIN + DECOUPLED),
        "hollow": model(ENDS_WITH_NO_TENSORS, PLAIN + DECOUPLED),
    }
    flags = "--model-control-mode=explicit", "--load-model=*"
    return make_triton_for_module(models, *flags).start()


@pytest.fixture(scope="module")
def stubd(serve_for_module, triton):
    models = {"through": pipeline("replaced", datatype="INT32")}
    return serve_for_module(models, sidecar.upstream(triton))


def add_version(triton, name, version, config=None):
    write_models(triton.repository, {name: model(TELLS_VERSION, config, version)})
    triton.client("grpc").load_model(name)


def add_model(triton, stubd, name, config):
    add_version(triton, name, "1", config)
    wait_until(lambda: stubd.is_ready(name), "stubd to see the model")


def ask(stream, name, **options):
    """The version that the model says it is, which the response must name too."""
    stream.send(name, ONE, **options)
    result = stream.next()
    assert not isinstance(result, Exception), str(result)
    assert result.get_response().model_version == str(result.as_numpy("OUT").item())
    return result.as_numpy("OUT").item()


@pytest.mark.parametrize("path", ["once", "once/versions/1"])
def test_generate_takes_one_response_and_then_a_final_flag(stubd, path):
    answer = stubd.post(f"/v2/models/{path}/generate", {"IN": [1]})
    assert answer.json() == {"model_name": "once", "model_version": "1", "OUT": 1}


@pytest.mark.parametrize("version", ["", "1"])
def test_a_final_flag_is_no_response_but_a_response_without_tensors_is(stubd, triton, version):
    def responses(server):
        with open_stream(server) as stream:
            seen = []
            for name in "once", "once", "hollow":
                stream.send(name, ONE, model_version=version)
                seen.append(stream.next().get_response())
            return [(each.model_name, len(each.outputs)) for each in seen]

    assert responses(stubd) == responses(triton) == [("once", 1), ("once", 1), ("hollow", 0)]


def test_no_request_fails_while_triton_replaces_a_version_or_reloads_it(stubd, triton):
    add_model(triton, stubd, "replaced", PLAIN)
    wait_until(lambda: stubd.is_ready("through"), "the ensemble")
    done = threading.Event()

    def traffic(name):
        client = stubd.client("grpc")
        while not done.is_set():
            client.infer(name, tensors("grpc", IN=ONE))

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(traffic, name) for name in ("replaced", "through")]
        try:
            for version in "2", "2":
                add_version(triton, "replaced", version)
                assert stubd.is_ready("replaced")
                assert stubd.infer("through", "http", IN=ONE)["OUT"] == 2
        finally:
            done.set()
    assert [each.exception() for each in clients] == [None, None]


@pytest.mark.parametrize("policy", ["", DECOUPLED], ids=["unary", "decoupled"])
def test_a_request_that_names_no_version_gets_triton_s_latest_at_once(stubd, triton, policy):
    name = f"latest_{len(policy)}"
    add_model(triton, stubd, name, PLAIN + ALL_VERSIONS + policy)
    with open_stream(stubd) as stream:
        add_version(triton, name, "2")
        assert ask(stream, name) == 2
        assert ask(stream, name, model_version="1") == 1
        shutil.rmtree(triton.repository / name / "2")
        triton.client("grpc").load_model(name)
        assert ask(stream, name) == 1


@pytest.mark.parametrize("policy", ["", DECOUPLED], ids=["unary", "decoupled"])
def test_a_sequence_finishes_on_the_version_that_began_it(stubd, triton, policy):
    name = f"sequence_{len(policy)}"
    add_model(triton, stubd, name, PLAIN + ALL_VERSIONS + SEQUENCES + policy)
    triton.client("grpc").load_model(name)  # Triton's first reload starts version 1 afresh
    with open_stream(stubd) as stream:
        assert ask(stream, name, sequence_id=7, sequence_start=True) == 1
        add_version(triton, name, "2")
        wait_until(lambda: stubd.is_ready(f"{name}/versions/2"), "stubd to see version 2")
        assert ask(stream, name, sequence_id=7, sequence_end=True) == 1
        assert ask(stream, name, sequence_id=7, sequence_start=True) == 2
