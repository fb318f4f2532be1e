"""Plain HTTP: /predict, /openapi.json and /docs."""

import base64
import gzip
import json
import os

import pytest
from openapi_spec_validator import validate
from PIL import Image

from tests.support.models import model, signature
from tests.support.plain import AREA, PICTURE, image_file, plain
from tests.support.waiting import wait_until

COUNTER = plain("""
    @dataclass
    class Seen:
        number: int
        smaller: Seen | None = None

    def predict(up_to: int, fail_at: int = -1) -> Iterator[Seen]:
        try:
            for number in range(up_to):
                if number == fail_at:
                    raise ValueError(f"no {number}")
                yield Seen(number)
        finally:
            mark("closed", up_to)
""")
WORDS = plain("""
    def predict(text: str, skip: list[int] = (), upper: bool = False) -> list[str]:
        words = [word for at, word in enumerate(text.split()) if at not in skip]
        return [word.upper() for word in words] if upper else words
""")
SIZE = plain("def predict(file: bytes) -> int:\n    return len(file)")
STREAM = """
    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                pb_utils.stream(request, ({"OUT": np.array([x])} for x in given(request)))
"""
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
AS_JSON = {"Content-Type": "application/json"}
AS_CURL_SENDS_IT = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.fixture(scope="module")
def server(serve_for_module):
    models = {
        "area": AREA,
        "picture": PICTURE,
        "counter": COUNTER,
        "wörds": WORDS,
        "size": SIZE,
        "open": model(),
        "rows": model(config="max_batch_size: 4\n" + signature("INT32")),
        "strings": model(config=signature("BYTES")),
        "stream": model(STREAM, DECOUPLED + signature("INT32")),
    }
    return serve_for_module(models, "--http-max-input-size=4000000")


def post(server, name, query="", **keywords):
    return server.post(f"/v2/models/{name}/predict{query}", **keywords)


@pytest.mark.parametrize("headers", [AS_JSON, AS_CURL_SENDS_IT, {"Content-Type": "text/plain"}, {}])
def test_json_is_read_as_people_save_it_and_however_it_is_labelled(server, headers):
    for name, member, expected in ("area", "width", 6), ("open", "IN", {"OUT": [3]}):
        body = f'\ufeff\r\n{{\r\n\r\n\t"{member}": 3\r\n}}\r\n\r\n'.encode()
        assert post(server, name, data=body, headers=headers).json() == expected


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "field 'width' is missing"),
        (b"[3]", "the request should be an object"),
        (b'{"width": 3,}', "Invalid JSON: trailing comma at line 1"),
        (b'{"width": ' + b"[" * 5000, "Invalid JSON"),
        ('{"width": 3}'.encode("utf-16"), "Invalid JSON"),
        (b"width=wide", "field 'width' should be a valid number"),
        (b"width=1&width=2", "field 'width' should be a valid number"),
    ],
    ids=range(7),
)
def test_a_faulty_body_gives_400_and_its_cause(server, body, words):
    answer = post(server, "area", data=body, headers=AS_CURL_SENDS_IT)
    assert answer.status_code == 400 and words in answer.json()["error"]


def test_a_compressed_or_large_body_is_taken(server):
    body = json.dumps({"text": "word " * 300_000}).encode()
    for keywords in (
        {"data": body},
        {"data": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}},
    ):
        assert len(post(server, "wörds", **keywords).json()) == 300_000
    assert post(server, "rows", json={"IN": [7] * 400_000}).json() == {"OUT": [7] * 400_000}


def test_a_form_and_a_query_string_give_parameters(server):
    assert post(server, "area", data={"width": "3.5", "height": ""}).json() == 7
    assert post(server, "area", "?width=3&height=4").json() == 12
    form = [("text", "a b ç d"), ("skip", "0"), ("skip", "1"), ("upper", "on")]
    assert post(server, "wörds", files=[(key, (None, each)) for key, each in form]).json() == [
        "Ç",
        "D",
    ]
    as_text = {"data": b"\xef\xbb\xbfa b c", "headers": {"Content-Type": "text/plain"}}
    assert post(server, "wörds", "?skip=[0,2]", **as_text).json() == ["b"]
    answer = post(server, "area", "?height=4", json={"width": 3})
    assert answer.status_code == 400 and "'height'" in answer.json()["error"]


def test_an_image_comes_as_an_upload_a_raw_file_or_base64(server):
    png = image_file(mode="RGBA")
    expected = {"size": [8, 4], "mode": "RGBA", "note": "", "others": 0}
    text = base64.b64encode(png).decode()
    for query, keywords in [
        ("", {"files": {"image": png, "more": ("", b"")}, "data": {"scale": "2"}}),
        ("?scale=2", {"data": png, "headers": {"Content-Type": "image/png"}}),
        ("?scale=2", {"data": png, "headers": AS_CURL_SENDS_IT}),
        ("", {"json": {"image": text, "scale": 2}}),
        ("", {"json": {"image": f"data:image/png;base64,{text}", "scale": 2}}),
    ]:
        assert post(server, "picture", query, **keywords).json() == expected
    files = [("image", png), ("more", png), ("more", png)]
    assert post(server, "picture", files=files).json()["others"] == 2


def test_a_photograph_taken_sideways_is_set_upright(server):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert post(server, "picture", data=image_file(kind="JPEG", exif=exif)).json()["size"] == [2, 4]


def test_a_file_arrives_whole(server):
    content = os.urandom(1 << 20) + b"\r\n--"
    assert post(server, "size", files={"file": content}).json() == len(content)
    raw = {"Content-Type": "application/octet-stream"}
    assert post(server, "size", data=b'{"a": 1}', headers=raw).json() == 8


@pytest.mark.parametrize(
    ("files", "status", "words"),
    [
        ([("image", b"%!PS-Adobe-3.0 EPSF-3.0")], 400, "field 'image' is not an image"),
        ([("image", image_file((99, 99))[:60])], 400, "field 'image' is a damaged image"),
        ([("image", image_file((1001, 1000), "1"))], 400, "field 'image' is too large"),
        ([("image", image_file())] + [("more", image_file((600, 600), "1"))] * 3, 400, "'more[2]'"),
        ([("photo", image_file())], 400, "field 'image' is missing. field 'photo' is unknown"),
        ([("note", b"x")] * 257, 413, "multipart form"),
        ([("image", bytes(4_000_001))], 413, "--http-max-input-size"),
    ],
    ids=range(7),
)
def test_a_faulty_or_huge_upload_is_refused(server, files, status, words):
    answer = post(server, "picture", files=files)
    assert answer.status_code == status and words in answer.json()["error"]


@pytest.mark.parametrize("media_type", ["multipart/form-data", "multipart/form-data; boundary=x"])
def test_a_form_that_is_cut_short_is_refused(server, media_type):
    body = b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\nhalf'
    answer = post(server, "size", data=body, headers={"Content-Type": media_type})
    assert answer.status_code == 400 and "multipart form" in answer.json()["error"]


def test_a_generator_answers_with_events(server):
    answer = post(server, "counter", json={"up_to": 3, "fail_at": 2})
    assert answer.headers["Content-Type"].startswith("text/event-stream")
    assert answer.text == (
        'data: {"number":0,"smaller":null}\n\ndata: {"number":1,"smaller":null}\n\n'
        'event: error\ndata: {"error":"no 2"}\n\n'
    )
    assert post(server, "counter", json={"up_to": 0}).text == ""
    for arguments in {"up_to": "3"}, {"up_to": 3, "fail_at": 0}:
        assert post(server, "counter", json=arguments).status_code == 400


def test_a_client_that_hangs_up_closes_the_generator(server):
    with post(server, "counter", json={"up_to": 10**12}, stream=True) as answer:
        assert next(answer.iter_lines()).startswith(b"data: ")
    wait_until(lambda: str(10**12) in server.marks("closed"), "the generator to be closed")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("open", [1]),
        ("open", [[1.5], [2]]),
        ("rows", [1, 2]),
        ("rows", [[1, 2]]),
        ("strings", ["é"]),
    ],
)
def test_a_classic_model_answers_in_the_shape_that_it_was_asked(server, name, value):
    assert post(server, name, json={"IN": value}).json() == {"OUT": value}


def test_a_classic_model_takes_forms_streams_and_refuses_strangers(server):
    assert post(server, "strings", files=[("IN", b"a"), ("IN", b"b")]).json() == {"OUT": ["a", "b"]}
    assert post(server, "rows", data={"IN": "[1, 2]"}).json() == {"OUT": [1, 2]}
    events = post(server, "stream", json={"IN": [1, 2]}).text
    assert events == 'data: {"OUT":[1]}\n\ndata: {"OUT":[2]}\n\n'
    for members, words in [
        ({"IN": [1], "X": 1}, "'X' is unknown"),
        ({"IN": ["a"]}, "'IN'"),
        ({}, "'IN'"),
    ]:
        answer = post(server, "rows", json=members)
        assert answer.status_code == 400 and words in answer.json()["error"]
    assert post(server, "nobody", json={}).status_code == 404


def test_the_openapi_document_is_valid_and_has_each_model(server):
    document = server.get("/openapi.json").json()
    validate(document)
    assert len(document["paths"]) == 9 and "/v2/models/w%C3%B6rds/predict" in document["paths"]

    def operation(name):
        return document["paths"][f"/v2/models/{name}/predict"]["post"]

    area = operation("area")["requestBody"]["content"]["application/json"]["schema"]
    assert (area["required"], area["properties"]["height"]["default"]) == (["width"], 2)
    assert operation("area")["summary"] == "The area of a rectangle."
    events = operation("counter")["responses"]["200"]["content"]["text/event-stream"]
    assert events["schema"] == {"$ref": "#/components/schemas/counter.Seen"}


def test_the_docs_page_serves_only_its_own_files(server):
    assert server.get("/docs/").url == server.url("/docs")
    for name in "..%2F__init__.py", "swagger-editor-bundle.js":
        assert server.get(f"/docs/{name}").status_code == 404
