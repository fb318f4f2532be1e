"""A head that is like an earlier one gets the answer that it would get as the first."""

import random
import re
from functools import partial

import pytest

from fuzz.rig import Rig
from stubd.base.settings import ApiKey
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.head import Head
from stubd.protocols.http.reading import Router
from stubd.protocols.http.routes import find_api_route
from tests.support.wire import binary_body

# The first value of each is the usual one.
HEADERS = {
    b"Connection": [b"keep-alive", b"close"],
    b"Accept-Encoding": [b"identity", b"br", b"gzip;q=0"],
    b"Content-Encoding": [b"identity", b"br"],
    b"Expect": [b"nothing", b"100-continue"],
    b"Key": [b"right", b"wrong"],
    b"User": [b"ann", b"bob", b"", b"\xff"],
    b"Odd": [b"1", b"a\nContent-Length: 0", b"a\rb", b"a\0", b"a\r\n b", b"\t", b"x\r\nKey: no"],
}


@pytest.fixture
def rig():
    rig = Rig()
    settings = rig.frontend.settings
    settings.http_header_forward_pattern = "^(user|x-request-id)$"
    settings.http_restricted_api = {"inference": ApiKey("key", "right")}
    settings.http_max_input_size = 30_000
    yield rig
    rig.shut_down()


def request_from(rng, changes):
    size = rng.choice([1, 2, 50, 5000, 20_000, 40_000] if changes else range(1, 60))
    keywords = binary_body(rng.randbytes(size), parameters={"binary_data_output": True})
    fields = {name: values[0] for name, values in HEADERS.items()}
    fields[b"X-Request-Id"] = b"%d" % rng.getrandbits(64)
    fields[b"X-Envoy-Expected-Rq-Timeout-Ms"] = b"%d" % rng.randrange(20_000, 30_000)
    fields |= {name.encode(): value.encode() for name, value in keywords["headers"].items()}
    fields[b"Content-Length"] = b"%d" % len(keywords["data"])
    for name in rng.sample(list(fields), changes):
        fields[name] = rng.choice(HEADERS.get(name, [b"0", b"-1", b"1 1", b"00000000000000000007"]))
    lines = [b"POST /v2/models/echo/infer HTTP/1.1", *map(b": ".join, fields.items()), b"", b""]
    return b"\r\n".join(lines) + keywords["data"]


def outcome(rig, router, request):
    answer = rig.converse(partial(HttpConnection, router=router), [request])
    seen = [
        (each.envelope.parameters, dict(each.headers()), each.head.timeout_ns)
        for each in rig.model.accepted
    ]
    return re.sub(rb"Date: .*", b"", answer), seen


@pytest.mark.parametrize("seed", range(3))
def test_the_answer_does_not_depend_on_what_came_before(rig, seed):
    rng, warm = random.Random(seed), Router(find_api_route)
    for _ in range(300):
        request = request_from(rng, changes=rng.choice([0, 0, 1, 1, 2]))
        assert outcome(rig, warm, request) == outcome(rig, Router(find_api_route), request)


def test_heads_that_differ_in_ids_and_lengths_are_parsed_only_twice(rig, monkeypatch):
    parsed, interpret = [], Head.interpret
    monkeypatch.setattr(Head, "interpret", lambda *given: parsed.append(interpret(*given)))
    rng, router = random.Random(0), Router(find_api_route)
    for _ in range(20):
        assert outcome(rig, router, request_from(rng, changes=0))[0].startswith(b"HTTP/1.1 200")
    assert len(parsed) == 2
