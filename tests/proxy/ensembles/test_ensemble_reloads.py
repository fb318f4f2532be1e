from itertools import pairwise

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.models import model, signature, write_models
from tests.support.scheduling import Stream, adding, control, ensemble, index, send


@pytest.fixture(scope="module")
def server(serve_for_module):
    """Each test brings models of its own."""
    return serve_for_module({}, "--model-control-mode=explicit", "--cache-config=local,size=999999")


def install(server, **models):
    """Writes the models, and loads the last."""
    write_models(server.repository, models)
    reply = control(server, "load", list(models)[-1])
    assert reply.ok, reply.text


def test_unloading_dependents_spares_those_that_are_wanted_otherwise(server):
    install(server, asked=adding(1))
    install(server, shared=adding(1), other=ensemble("shared IN OUT"))
    steps = "asked IN a", "shared a b", "inner b OUT"
    install(server, own=adding(1), inner=ensemble("own IN OUT"), outer=ensemble(*steps))
    assert server.infer("outer", IN=[0])["OUT"] == 3
    write_models(server.repository, {"outer": {"config.pbtxt": "nonsense"}})
    assert not control(server, "load", "outer").ok  # it must not make it forget its steps
    assert control(server, "unload", "outer", unload_dependents=True).ok
    names = "asked", "shared", "other", "own", "inner", "outer"
    assert [name for name in names if server.is_ready(name)] == ["asked", "shared", "other"]


def test_an_ensemble_is_unavailable_while_its_step_is_unloaded(server):
    install(server, part=adding(1), whole=ensemble("part IN OUT"))
    control(server, "unload", "part")
    assert not server.is_ready("whole")
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*'part'.*not loaded"):
        server.infer("whole", IN=[0])
    control(server, "load", "part")
    assert server.infer("whole", IN=[0])["OUT"] == 1


def test_a_request_under_way_survives_a_reload_of_ensemble_and_steps(server):
    models = {"slow": adding(1), "late": adding(10), "pair": ensemble("slow IN x", "late x OUT")}
    install(server, **models)
    result = send(server.client("grpc"), "pair", IN=[-1])
    server.wait_at_gate("slow")
    install(server, **models | {"late": adding(20)})
    server.open_gate("slow")
    assert result.result(30)["OUT"] == 20


def test_loading_an_ensemble_reloads_only_the_steps_that_changed(server):
    install(server, same=adding(1), edited=adding(1), both=ensemble("same IN x", "edited x OUT"))
    install(server, edited=adding(5), both={})
    assert server.infer("both", IN=[0])["OUT"] == 6
    assert len(server.marks("started-same")) == 1


def test_a_cached_ensemble_forgets_its_answers_when_a_step_is_reloaded(server):
    cached = ensemble("middle IN OUT", more="response_cache { enable: true }")
    install(server, leaf=adding(1), middle=ensemble("leaf IN OUT"), cached=cached)
    assert [server.infer("cached", IN=[0])["OUT"] for _ in range(2)] == [1, 1]
    assert len(server.marks("ran-leaf")) == 1
    install(server, leaf=adding(2))
    assert server.infer("cached", IN=[0])["OUT"] == 2


def test_a_step_that_turns_decoupled_does_so_for_every_ensemble_around_it(server):
    layers = {f"e{n}": ensemble(f"e{n + 1} IN OUT") for n in (3, 2, 1, 0)}
    install(server, e4=adding(1), **layers)
    install(server, e4=adding(1, "model_transaction_policy { decoupled: true }"))
    assert server.get("/v2/models/e0/config").json()["model_transaction_policy"]["decoupled"]


def test_a_step_that_no_longer_fits_is_named_in_the_index(server):
    install(server, typed=adding(1), user=ensemble("typed IN OUT"))
    install(server, typed=model(config=signature("FP32")))
    (row,) = index(server, "user")
    assert row["state"] == "UNAVAILABLE"
    assert "FP32 as output 'OUT' of step 0 (model 'typed')" in row["reason"]


CACHE = "response_cache { enable: true }"
COUNTS_TO_THREE = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for number in 1, 2, 3:
            sender.send(answer(OUT=[number]), flags=int(number == 3))
"""


def test_a_cached_ensemble_whose_step_turns_decoupled_gives_whole_streams(server):
    install(server, turns=adding(1), around=ensemble("turns IN OUT", more=CACHE))
    streams = signature("INT64") + "model_transaction_policy { decoupled: true }"
    install(server, turns=model(COUNTS_TO_THREE, streams))
    stream = Stream(server)
    for _ in range(2):
        stream.send("around", IN=[0])
        assert stream.values(3) == [[1], [2], [3]]


def test_a_cached_ensemble_gives_no_answer_while_its_step_is_unloaded(server):
    install(server, goes=adding(1), stays=ensemble("goes IN OUT", more=CACHE))
    assert server.infer("stays", IN=[0])["OUT"] == 1
    control(server, "unload", "goes")
    with pytest.raises(InferenceServerException, match="not loaded"):
        server.infer("stays", IN=[0])


def test_a_cached_ensemble_gives_no_request_the_sequence_flags_of_another(server):
    install(server, plain=adding(1), flagged=ensemble("plain IN OUT", more=CACHE))
    inputs = [{"name": "IN", "datatype": "INT64", "shape": [1], "data": [0]}]
    for starts in True, False:
        body = {"inputs": inputs, "parameters": {"sequence_start": starts}}
        reply = server.post("/v2/models/flagged/infer", body).json()
        assert reply["parameters"]["sequence_start"] is starts


def test_a_long_chain_of_steps_is_answered_from_the_cache(server):
    names = ["IN", *(f"t{number}" for number in range(149)), "OUT"]
    steps = [f"link {source} {target}" for source, target in pairwise(names)]
    install(server, link=adding(1, CACHE), chain=ensemble(*steps))
    assert [server.infer("chain", IN=[0])["OUT"] for _ in range(2)] == [150, 150]
    assert len(server.marks("ran-link")) == 150
