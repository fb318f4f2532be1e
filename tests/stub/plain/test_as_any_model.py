"""The commands, `stubd.Server` and shared weights, on plain models."""

import numpy as np
import pytest

from stubd import Server, ServingError
from tests.support.commands import crash_id, instances, run_stubd, stubd
from tests.support.models import parameter, signature, write_models
from tests.support.plain import AREA, PICTURE, image_file, plain

FAULTY = {
    "both": (
        "def embed(texts): ...\nclass Model:\n    def predict(self): ...",
        "has both Model.predict() and the function embed()",
    ),
    "unresolved": ("def predict(x: Missing): ...", "cannot be resolved: name 'Missing'"),
    "foreign": ("def predict(x: threading.Thread): ...", "takes 'x' as a type that no request"),
    "starred": ("def predict(*rows): ...", "predict() must take 'rows' by name"),
    "unlisted": ("def predict_batch(x: int): ...", "predict_batch() must take a list"),
    "helper": ("def embed(text: str): ...", "embed() must take a list of texts first"),
    "selfless": ("class Model:\n    def predict(x: int): ...", "first parameter must be `self`"),
    "lacking": (
        "import sys\nsys.modules['pydantic'] = None\ndef predict(): ...",
        "stubd needs pydantic 2.10 or later in the model's environment",
    ),
    "size": ("max_batch_size = 0\ndef embed(texts): ...", "max_batch_size must be a whole number"),
}
SHARED = plain(
    """
    class Model:
        def __init__(self):
            mark("loaded")

        def after_fork(self, args):
            self.pid = os.getpid()

        def predict(self) -> int:
            return self.pid
    """,
    parameter("SHARE_WEIGHTS", "true") + "instance_group { count: 2 kind: KIND_CPU }",
)
RECORDS = plain("""
    def predict(table: dict, name: str = "", anything=None, top: int = None) -> str:
        return repr((table, name, anything))

    def chat(messages):
        return messages[-1]["content"]
""")
ABORTS = plain("def predict(reason: str) -> None:\n    print('because', reason)\n    os.abort()")


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"area": AREA, "picture": PICTURE, "shared": SHARED, "aborts": ABORTS})


def test_check_passes_a_sound_model_and_says_what_is_wrong_with_each_other(tmp_path):
    models = {name: plain(code) for name, (code, _) in FAULTY.items()}
    models["misnamed"] = plain("def predict(x: int): ...", signature())
    write_models(tmp_path, models | {"area": AREA})
    result = run_stubd("check", tmp_path)
    printed = " ".join(result.stdout.split())
    assert result.returncode == 1 and "area" not in printed
    assert [words for _, words in FAULTY.values() if words not in printed] == []
    assert (
        "the config declares the input 'IN', but the model's hints give the inputs ['x']" in printed
    )


def test_infer_sends_numbers_and_files(server, tmp_path):
    assert stubd(server, "infer", "area", "width=3").stdout == "output FP64 [1] [6.0]\n"
    (tmp_path / "a.png").write_bytes(image_file())
    assert (
        "size INT64 [2] [4, 2]"
        in stubd(server, "infer", "picture", f"image=@{tmp_path}/a.png").stdout
    )


def test_replay_runs_a_fatal_json_body_again_and_stops_in_the_function(server):
    crashed = crash_id(server.post("/v2/models/aborts/predict", {"reason": "asked"}).text)
    shown = stubd(server, "replay", crashed, "--pdb", typed="p reason\ncontinue\n").stdout
    assert "-> print('because', reason)\n(Pdb) 'asked'" in shown and "The crash recurred." in shown


def test_instances_share_what_init_has_loaded(server):
    pids = {each["pid"] for each in instances(server, "shared")}
    assert {
        server.post("/v2/models/shared/predict").json(),
        *server.infer("shared")["output"],
    } <= pids
    assert len(server.marks("loaded")) == 1


def test_a_server_inside_a_program_takes_python_values(tmp_path):
    write_models(tmp_path, {"area": AREA, "records": RECORDS})
    with Server(tmp_path) as server:
        assert np.array_equal(server.infer("area", {"width": 3, "height": 4})["output"], [12])
        given = {"table": {"a": np.arange(2), "b": np.nan}, "name": "3", "anything": [5]}
        (seen,) = server.infer("records", given)["output"]
        assert seen == b"({'a': [0, 1], 'b': nan}, '3', [5])"
        messages = [{"role": "user", "content": "hi"}]
        assert server.infer("records", {"messages": messages})["text"].tolist() == [b"hi"]
        with pytest.raises(ServingError, match="field 'name' should be a valid string"):
            server.infer("records", {"table": {}, "name": {"a": 1}})
        with pytest.raises(ServingError, match="cannot be sent as JSON"):
            server.infer("records", {"table": {"a": object()}})
