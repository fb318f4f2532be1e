"""Plain models: what their hints make of JSON and of tensors, and how they are batched."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from tritonclient.utils import InferenceServerException

from tests.support.models import model, parameter, signature
from tests.support.plain import AREA, PICTURE, image_file, plain
from tests.support.waiting import wait_until

IN_ORDER = parameter("BATCH_BY_SIZE", "false")
KINDS = plain("""
    from numpy.typing import NDArray
    from pydantic import BaseModel, Field

    class Person(BaseModel):
        name: str
        age: int = Field(ge=0)

    @dataclass
    class Box:
        corner: NDArray[np.uint8]
        label: bytes = b"none"

    class Options(TypedDict, total=False):
        deep: bool

    def predict(
        count: int = Field(1, gt=0),
        flag: bool = False,
        mode: Literal["fast", "slow"] = "fast",
        blob: bytes | None = None,
        words: list[str] = (),
        table: dict[str, float] | None = None,
        array: np.ndarray | None = None,
        points: np.ndarray[tuple[int, Literal[2]], np.dtype[np.float32]] | None = None,
        person: Person | None = None,
        box: Box | None = None,
        options: Options | None = None,
    ):
        given = dict(locals())
        types = {key: str(getattr(x, "dtype", type(x).__name__)) for key, x in given.items()}
        return given | {"types": types, "corner": box and str(box.corner.dtype), "nan": np.nan}
""")
CASUAL = plain("""
    from PIL import Image

    def predict(image: Image.Image, side: int = None) -> Image.Image:
        return image.resize((side, side)) if side else image

    def chat(messages):
        return iter("ab")
""")
BATCHED = plain(
    """
    class Model:
        max_batch_size = 4

        @dataclass
        class Length:
            letters: int
            batch: list[str]

        def __init__(self, device):
            self.device = device

        def predict_batch(self, text: list[str], times: int = 1) -> list[Length]:
            mark("calls", json.dumps(text))
            if text[0].startswith("hold"):
                hold(text[0])
            if "bad" in text:
                raise ValueError(f"text must not be bad, in {text}")
            if "broken" in text:
                raise RuntimeError(f"broken, in {text}")
            if "short" in text:
                return []
            return [self.Length(len(each) * times, [self.device, *text]) for each in text]
""",
    IN_ORDER,
)
IN_PLACE = plain(
    """
    def predict_batch(x: list[np.ndarray]) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
        if x[0][0] == 99:
            hold("in-place")
        for each in x:
            each *= 2
        if min(map(min, x)) < 0:
            raise ValueError("x is negative")
        return np.array([each.sum() for each in x], float)
""",
    IN_ORDER,
)
SEARCH = plain("""
    max_batch_size = 3

    def embed(texts: list[str]) -> np.ndarray:
        mark("embedded", len(texts))
        return np.array([[len(each), 1] for each in texts])

    def rerank(query: str, documents: list[str]) -> list[float]:
        mark("reranked", len(documents))
        return [each.count(query) for each in documents]
""")
MEETING = plain("""
    arrived = []

    async def predict(number: int) -> int:
        arrived.append(number)
        while len(arrived) < 5:
            await asyncio.sleep(0.005)
        return number
""")
GALLERY = plain("""
    from PIL import Image

    max_image_pixels = 100
    held = []

    async def predict(image: Image.Image) -> int:
        held.append(image)
        mark("at-gallery", os.getpid())
        most = len(held)
        while not (SCRATCH / "gallery").exists():
            await asyncio.sleep(0.005)
        held.pop()
        return most
""")
DEFAULTS = plain("""
    def predict_batch(number, plus: list[int] = 1, times=2):
        return [(x + y) * times for x, y in zip(number, plus, strict=True)]
""")
CONFIGURED = plain(
    "def predict(IN: np.ndarray) -> np.ndarray:\n    return IN.astype(float) / 2",
    """
    max_batch_size: 2
    input { name: "IN" data_type: TYPE_INT32 dims: [2] }
    output { name: "output" data_type: TYPE_FP16 dims: [2] }
    """,
)
PIPELINE = {
    "config.pbtxt": 'platform: "ensemble"\n'
    + signature("FP32", "1", "FP64")
    + """ensemble_scheduling { step [
      { model_name: "echo" model_version: -1
        input_map { key: "IN" value: "IN" } output_map { key: "OUT" value: "width" } },
      { model_name: "area" model_version: -1
        input_map { key: "width" value: "width" } output_map { key: "output" value: "OUT" } }
    ] }"""
}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        {
            "area": AREA,
            "picture": PICTURE,
            "kinds": KINDS,
            "casual": CASUAL,
            "batched": BATCHED,
            "in_place": IN_PLACE,
            "search": SEARCH,
            "meeting": MEETING,
            "gallery": GALLERY,
            "defaults": DEFAULTS,
            "configured": CONFIGURED,
            "echo": model(config=signature("FP32", "1")),
            "pipeline": PIPELINE,
        }
    )


def predict(server, name, **arguments):
    return server.post(f"/v2/models/{name}/predict", arguments)


def strings(*rows):
    return np.array(rows, object)


def test_null_fits_a_default_of_none_and_a_cmyk_image_can_be_returned(server):
    file = base64.b64encode(image_file(mode="CMYK", kind="JPEG")).decode()
    answer = predict(server, "casual", image=file, side=None)
    assert answer.ok and base64.b64decode(answer.json()).startswith(b"\x89PNG")


def test_a_stream_that_is_returned_without_a_hint_is_told_which_to_add(server):
    asked = {"model": "casual", "prompt": "hi"}
    assert "the hint `-> Iterator[str]`" in server.post("/v1/completions", asked).text


def test_a_body_that_is_no_json_object_is_told_the_fields(server):
    assert "fields ['width', 'height']" in server.post("/v2/models/area/predict", [3]).text


def test_hints_give_the_tensors_that_tritons_clients_send(server, protocol):
    config = server.get("/v2/models/area/config").json()
    inputs = [(x["name"], x["data_type"], x["dims"], x["optional"]) for x in config["input"]]
    assert inputs == [("width", "TYPE_FP64", [1], False), ("height", "TYPE_FP64", [1], True)]
    assert server.infer("area", protocol, width=[3.0])["output"].tolist() == [6]
    answer = server.infer("area", protocol, width=np.float32([3]), height=[5])["output"]
    assert (answer.tolist(), answer.dtype) == ([15], np.float64)
    seen = server.infer("picture", protocol, image=strings(image_file()), note=strings("é"))
    assert {key: value.tolist() for key, value in seen.items()} == {
        "size": [4, 2],
        "mode": [b"RGB"],
        "note": ["é".encode()],
        "others": [0],
    }


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"width": strings("wide")}, "field 'width' should be a valid number"),
        ({"width": [1.0, 2.0]}, "field 'width' should be a valid number"),
        ({"width": np.empty((1 << 40, 0))}, "field 'width' is empty"),
        ({"height": [1.0]}, r"missing required input\(s\) \['width'\]"),
        ({"width": [1.0], "depth": [1.0]}, "unexpected inference input 'depth'"),
        ({"width": [-1.0]}, "width must not be negative"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(server, inputs, words):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{words}"):
        server.infer("area", **inputs)


def test_each_kind_of_hint_gets_its_value_from_json(server):
    sent = {
        "count": 3,
        "flag": True,
        "mode": "slow",
        "blob": base64.b64encode(b"\xff\xfe\xfb").decode(),
        "words": ["a", "ü"],
        "table": {"a": 1},
        "array": [[1, 2], [3, 4]],
        "points": [[1, 2.5]],
        "person": {"name": "Ann", "age": 3},
        "box": {"corner": [1, 255], "label": "YQ=="},
        "options": {"deep": True},
    }
    answer = predict(server, "kinds", **sent).json()
    types = "int bool str bytes list dict int64 float32 Person Box dict"
    assert answer.pop("types") == dict(zip(sent, types.split(), strict=True))
    assert answer == sent | {"corner": "uint8", "nan": None}
    assert predict(server, "kinds").json()["count"] == 1


def test_each_kind_of_hint_gets_its_value_from_a_tensor(server):
    (text,) = server.infer(
        "kinds",
        blob=strings(b"\xff"),
        words=strings("a", "b"),
        array=np.ones((1, 2, 1), np.int16),
        points=np.ones((1, 2)),
        person=strings('{"name": "Ann", "age": 3}'),
    )["output"]
    answer = json.loads(text)
    assert (answer["blob"], answer["words"], answer["person"]["age"]) == ("/w==", ["a", "b"], 3)
    assert (answer["array"], answer["types"]["array"]) == ([[[1], [1]]], "int16")
    assert (answer["points"], answer["types"]["points"]) == ([[1, 1]], "float32")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"count": "3"}, "field 'count' should be a valid integer"),
        ({"count": True}, "field 'count' should be a valid integer"),
        ({"count": 0}, "field 'count' should be greater than 0"),
        ({"mode": "x"}, "field 'mode' should be 'fast' or 'slow'"),
        ({"blob": "not base64!"}, "field 'blob' should be a file"),
        ({"words": ["a", 1]}, "field 'words[1]' should be a valid string"),
        ({"array": [[1], [2, 3]]}, "field 'array' is ragged"),
        ({"array": ["1"]}, "field 'array' should hold only numbers"),
        ({"points": [1, 2]}, "field 'points' should have the shape [-1, 2], not [2]"),
        ({"points": [[1, 1e300]]}, "field 'points' has a number that is out of range"),
        ({"box": {"corner": [256]}}, "field 'box.corner' has a number that is out of range"),
        ({"box": {"corner": [1.5]}}, "field 'box.corner' should hold only integers"),
        ({"box": {"corner": [1], "x": 1}}, "field 'box.x' is unknown"),
        ({"person": {"age": 1}}, "field 'person.name' is missing"),
        ({"cont": 1}, "field 'cont' is unknown; the fields are ['count', "),
    ],
)
def test_a_wrong_value_gives_400_and_names_its_field(server, arguments, words):
    answer = predict(server, "kinds", **arguments)
    assert answer.status_code == 400 and words in answer.json()["error"]


def test_another_exception_gives_500_and_a_traceback_in_the_log(server):
    answer = predict(server, "area", width=13)
    assert (answer.status_code, answer.json()) == (500, {"error": "KeyError: 'unlucky'"})
    server.wait_for_log('{}["unlucky"]')


def queued_behind(server, name, gate, first, others):
    """The answers to requests that all wait, in order, while the first holds the model."""

    def waiting():
        metrics = requests.get(server.url("/metrics", "metrics")).text
        line = f'nv_inference_pending_request_count{{model="{name}",version="1"}} '
        return float(metrics.partition(line)[2].split()[0])

    with ThreadPoolExecutor(len(others) + 1) as threads:
        held = threads.submit(predict, server, name, **first)
        server.wait_at_gate(gate)
        answers = []
        for arguments in others:
            answers.append(threads.submit(predict, server, name, **arguments))
            wait_until(lambda: waiting() == len(answers), "a request to be queued")
        server.open_gate(gate)
    assert held.result().ok
    return [each.result() for each in answers]


def test_requests_with_the_same_options_share_a_call(server):
    others = [{"text": "a"}, {"text": "bb", "times": 5}, {"text": "ccc"}]
    answers = queued_behind(server, "batched", "hold-1", {"text": "hold-1"}, others)
    assert [each.json() for each in answers] == [
        {"letters": 1, "batch": ["cpu", "a", "ccc"]},
        {"letters": 10, "batch": ["cpu", "bb"]},
        {"letters": 3, "batch": ["cpu", "a", "ccc"]},
    ]


@pytest.mark.parametrize(
    ("text", "status", "error"),
    [
        ("bad", 400, "text must not be bad, in ['bad']"),
        ("broken", 500, "RuntimeError: broken, in ['broken']"),
        ("short", 500, "the result of predict_batch() is wrong: has 0 item(s), but the call had 1"),
    ],
)
def test_a_bad_item_fails_alone_and_sees_no_other_request(server, text, status, error):
    others = [{"text": "secret"}, {"text": text}, {"text": 5}, {"text": "ok"}]
    gate = f"hold-{text}"
    answers = queued_behind(server, "batched", gate, {"text": gate}, others)
    assert [each.status_code for each in answers] == [200, status, 400, 200]
    assert answers[1].json() == {"error": error}
    assert json.dumps(["secret", text, "ok"]) in server.marks("calls")


def test_a_request_that_runs_again_has_its_arguments_as_they_were_sent(server):
    others = [{"x": [1, 2]}, {"x": [-1]}, {"x": [4]}]
    answers = queued_behind(server, "in_place", "in-place", {"x": [99]}, others)
    assert [each.json() for each in answers] == [6, {"error": "x is negative"}, 8]
    assert server.infer("in_place", x=[[1, 2], [3, 4]])["output"].tolist() == [[6], [14]]


def test_each_row_of_a_tensor_is_an_item_even_beyond_the_largest_batch(server, protocol):
    texts = strings(*(["x" * count] for count in range(1, 9)))
    answer = server.infer("batched", protocol, text=texts, times=[[2]])
    assert answer["letters"].tolist() == [[2 * count] for count in range(1, 9)]
    assert answer["batch"].shape == (8, 5)


def test_a_long_list_is_split_and_joined_in_order(server):
    texts = ["x" * count for count in (5, 1, 7, 3, 2, 9, 4)]
    vectors = server.infer("search", texts=strings(*texts)[:, None])["embeddings"]
    assert (vectors.dtype, vectors.tolist()) == (np.float32, [[len(each), 1] for each in texts])
    scores = server.infer("search", query=strings(["x"]), documents=strings(texts))["scores"]
    assert scores.tolist() == [list(map(len, texts))]
    assert server.marks("embedded") == server.marks("reranked") == ["3", "3", "1"]
    assert predict(server, "search", texts=["ab"]).json() == [[2, 1]]
    assert predict(server, "search", texts=[]).json() == []


def test_calls_of_an_async_function_overlap(server):
    with ThreadPoolExecutor(5) as threads:
        answers = threads.map(lambda each: predict(server, "meeting", number=each).json(), range(5))
    assert list(answers) == [0, 1, 2, 3, 4]


def test_overlapping_calls_hold_only_a_few_of_the_largest_images(server):
    def in_flight():
        page = requests.get(server.url("/metrics", "metrics")).text
        return float(page.partition('stubd_requests_in_flight{model="gallery"')[2].split()[1])

    image = base64.b64encode(image_file((10, 10))).decode()
    with ThreadPoolExecutor(6) as threads:
        answers = [threads.submit(predict, server, "gallery", image=image) for _ in range(6)]
        server.wait_at_gate("gallery", 4)
        wait_until(lambda: in_flight() == 6, "all the requests to arrive")
        server.open_gate("gallery")
    assert max(each.result().json() for each in answers) == 4


def test_a_batch_function_has_defaults_for_its_items_and_for_its_options(server):
    assert predict(server, "defaults", number=1).json() == 4
    assert predict(server, "defaults", number=1, plus=2, times=3).json() == 9


def test_what_a_config_declares_is_enforced(server):
    answer = server.infer("configured", IN=np.int32([[2, 4], [6, 8]]))["output"]
    assert (answer.dtype, answer.tolist()) == (np.float16, [[1, 2], [3, 4]])
    with pytest.raises(InferenceServerException, match="expects 'INT32'"):
        server.infer("configured", IN=np.float32([[2, 4]]))


def test_it_can_be_a_step_of_an_ensemble(server):
    assert server.infer("pipeline", IN=np.float32([4]))["OUT"].tolist() == [8]
