"""The headers in which a client, or a proxy in front of it, says how long it will wait."""

import re
from collections.abc import Mapping

ENVOY = b"x-envoy-expected-rq-timeout-ms", 10**6  # its name, and its unit in ns
OPENAI = b"x-stainless-read-timeout", 10**9  # from OpenAI's Python client; it is for each read

_NUMBER = re.compile(rb"\d{1,9}(\.\d{1,20})?")


def timeout_ns(headers: Mapping[bytes, bytes], header: tuple[bytes, int]) -> int:
    """0 if none is stated. A header is only a hint, so one that makes no sense is ignored."""
    name, unit_ns = header
    number = _NUMBER.fullmatch(headers.get(name, b""))
    return int(float(number[0]) * unit_ns) if number else 0
