"""Large arrays of numbers are read as small ones are, and refused in the same words."""

import json
import random

import pytest

from stubd.base.errors import ServingError
from stubd.protocols.http.json_data import described_input, input_data, parse_object, parse_request
from stubd.protocols.http.number_arrays import FEWEST_BYTES, with_packed_data
from stubd_shm.datatypes import BY_NAME

BITS = 7, 8, 15, 16, 31, 32, 53, 63, 64
EDGES = [
    *(f"{sign}{2**bits + step}" for sign in ("", "-") for bits in BITS for step in (-1, 0, 1)),
    *("0", "-0", "-0.0", "1.0", "1e2", "0.1", "1e-46", "5e-324", "2049.0000001", "257.0000001"),
    *("65504", "65519.99", "65520", "3.4028235e38", "3.4028236e38", "3.39e38", "1.7e308", "1e999"),
    *("NaN", "Infinity", "true", "null", '"1"', "{}", "[]", "[[1]]", "[1,2]"),
]  # fmt: skip
PADDING = " " * FEWEST_BYTES


def body_of(datatype, values, shape=None, more=""):
    shape = json.dumps([len(values)] if shape is None else shape)
    entry = f'"name":"IN","datatype":"{datatype}","shape":{shape},"data":[{",".join(values)}]'
    return f'{{"id":"x","parameters":{{"a":1}},"inputs":[{{{entry}{more}}}]{PADDING}}}'.encode()


def read(parse, body):
    try:
        document = parse(body)
        tensors = []
        for entry in document.pop("inputs"):
            described = described_input("m", entry)
            tensors.append((*described, bytes(input_data("m", entry, described[2]))))
        return document, tensors
    except ServingError as error:
        return error.message


@pytest.mark.parametrize("datatype", [*BY_NAME, "FP8"])
def test_each_edge_of_each_datatype_is_read_alike(datatype):
    for value in EDGES:
        body = body_of(datatype, ["1", value])
        assert read(parse_request, body) == read(parse_object, body), value


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64", "INT16", "UINT64"])
def test_usual_numbers_take_the_quick_way_and_round_alike(datatype):
    rng = random.Random(0)
    draw = (
        (lambda: rng.randrange(30_000))
        if "INT" in datatype
        else (lambda: rng.gauss(0, 99) ** 3 / 1e5)
    )
    body = body_of(datatype, [repr(draw()) for _ in range(5000)], [50, 100])
    assert with_packed_data(memoryview(body)) is not None
    assert read(parse_request, body) == read(parse_object, body)


@pytest.mark.parametrize(
    "body",
    [
        *(
            body_of("INT32", ["1", "2"], shape)
            for shape in ([3], [-1, -2], [2.0], [True, 2], "2", {}, [1] * 40 + [2], 2)
        ),
        body_of("INT32", [], [0]),
        body_of("INT32", ["1"], more=',"data":[2]'),
        body_of("INT32", ["1"], more=',"datatype":"INT8"'),
        body_of("INT32", ["1"], more=',"datatype":[]'),
        body_of("INT32", ["1"], more=',"parameters":{"a":1,"a":2},"a\\u0000b":1'),
        body_of("INT32", ["[" * 2000 + "1" + "]" * 2000]),
        b"\xef\xbb\xbf" + body_of("INT32", ["1"]),
        body_of("INT32", ["1"]) + b"x",
        body_of("INT32", ["1"]).replace(b'"x"', b'"\\ud800"'),
        body_of("INT32", ["1"]).replace(b'"x"', b'"\xff"'),
        f"[{PADDING}]".encode(),
    ],
    ids=lambda body: str(len(body)),
)
def test_an_odd_request_is_read_or_refused_alike(body):
    assert read(parse_request, body) == read(parse_object, body)
