"""`POST /v1/embeddings`, which calls a model's `embed`."""

from __future__ import annotations

from typing import Any

import numpy as np
import orjson

from stubd.inference.request import Response, Tensor
from stubd.inference.values import as_numbers, pack
from stubd.protocols.http.answers import JSON
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.head import Body, Head
from stubd.protocols.http.large_json import convert, in_steps
from stubd.protocols.http.openai.call import Call, OpenAiRequest, arguments_input, with_call
from stubd.protocols.http.openai.errors import FieldError
from stubd.protocols.slicing import LIGHT_COST, Steps
from stubd_shm.plain import TOKENS_PARAMETER

_SHAPING = {"dimensions": ()}
_AS_LIST = b'{"object":"embedding","index":%d,"embedding":%b}'
_AS_TEXT = b'{"object":"embedding","index":%d,"embedding":"%b"}'


def embeddings(connection: HttpConnection, head: Head, body: Body) -> None:
    with_call(connection, head, body, _start, "embed")


def _start(connection: HttpConnection, head: Head, call: Call) -> None:
    texts, encoding = call.take_texts("input"), call.take("encoding_format", str, "float")
    if encoding not in ("float", "base64"):
        raise FieldError("encoding_format", "'encoding_format' must be 'float' or 'base64'")
    request = _Embedding(connection, head, call)
    request.as_base64 = encoding == "base64"
    # As tensors: the batcher then counts the texts, and no vector is written as JSON to be parsed.
    name, options = next(iter(call.method.parameters)), call.options(_SHAPING)
    inputs: list[Tensor] = [
        (name, "BYTES", (len(texts), 1), pack("'input'", "BYTES", texts, {str}))
    ]
    request.inputs = [*inputs, arguments_input(options)] if options else inputs
    request.envelope, request.has_counted_strings = call.method.as_tensors, True
    request.send_on()


class _Embedding(OpenAiRequest):
    __slots__ = ("as_base64",)
    as_base64: bool

    def deliver(self, response: Response) -> None:
        if response.error is not None:
            return self.connection.reply_error(response.error)
        assert response.outputs
        _, datatype, shape, data = response.outputs[0]
        members: dict[str, Any] = {"model": self.model_name}
        if (tokens := (response.parameters or {}).get(TOKENS_PARAMETER)) is not None:
            members["usage"] = {"prompt_tokens": tokens, "total_tokens": tokens}
        parts = members, datatype, shape[0], memoryview(data), self.as_base64
        cost = len(data) // 8 if self.as_base64 else len(data)
        if cost <= LIGHT_COST:
            return self.connection.reply(200, JSON, _answer(*parts))
        return in_steps(self.connection, self._reply_in_steps(cost, *parts))

    def _reply_in_steps(self, cost: int, *parts: object) -> Steps[None]:
        text = yield from convert(self.connection, cost, _answer, *parts)
        self.connection.reply(200, JSON, text)


def _answer(
    members: dict[str, Any], datatype: str, count: int, data: memoryview, as_base64: bool
) -> memoryview:
    import pybase64  # on first use, which keeps starts short. It is ten times as fast as binascii.

    if datatype != "FP32":
        data = as_numbers(datatype, data).astype(np.float32).view(np.uint8).data
    size, items = len(data) // count, []
    for index in range(count):
        row = data[index * size : (index + 1) * size]
        if as_base64:  # orjson would search it for characters to escape
            items.append(_AS_TEXT % (index, pybase64.b64encode(row)))
        else:
            vector = np.frombuffer(row.tobytes(), np.float32)  # a copy, as orjson needs it aligned
            items.append(
                _AS_LIST % (index, orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))
            )
    return memoryview(
        b'{"object":"list","data":[%b],%b' % (b",".join(items), orjson.dumps(members)[1:])
    )
