"""`POST /v1/rerank`, in the form that Cohere and vLLM use. It calls a model's `rerank`."""

from __future__ import annotations

import math
import os
from typing import Any

import orjson

from stubd.inference.request import Response
from stubd.protocols.http.answers import JSON
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.head import Body, Head
from stubd.protocols.http.large_json import in_steps
from stubd.protocols.http.openai.call import Call, OpenAiRequest, arguments_input, with_call
from stubd.protocols.http.openai.errors import FieldError
from stubd.protocols.slicing import Steps
from stubd_shm.plain import TOKENS_PARAMETER

_COST_OF_A_RESULT = 32


def rerank(connection: HttpConnection, head: Head, body: Body) -> None:
    with_call(connection, head, body, _start, "rerank")


def _start(connection: HttpConnection, head: Head, call: Call) -> None:
    if type(given := call.members.get("documents")) is list:
        call.members["documents"] = [x.get("text") if type(x) is dict else x for x in given]
    request = _Reranking(connection, head, call)
    query, request.documents = call.take("query", str), call.take_texts("documents")
    request.top_n = call.take("top_n", int, 0)  # 0 means all, as in vLLM
    if request.top_n < 0:
        raise FieldError("top_n", "'top_n' must not be negative")
    request.returns_documents = call.take("return_documents", bool, True)
    arguments = dict(zip(call.method.parameters, (query, request.documents), strict=False))
    request.inputs = [arguments_input(call.options({}) | arguments)]
    request.send_on()


class _Reranking(OpenAiRequest):
    __slots__ = ("documents", "returns_documents", "top_n")
    documents: list[str]
    returns_documents: bool
    top_n: int

    def deliver(self, response: Response) -> None:
        if response.error is not None:
            return self.connection.reply_error(response.error)
        return in_steps(self.connection, self._reply(response))

    def _reply(self, response: Response) -> Steps[None]:
        assert response.outputs
        yield _COST_OF_A_RESULT * len(self.documents)
        scores = orjson.loads(response.outputs[0][3])  # NaN is null there, and ranks last
        order = sorted(
            range(len(scores)), key=lambda x: math.inf if scores[x] is None else -scores[x]
        )
        results = []
        for index in order[: self.top_n or None]:
            results.append({"index": index, "relevance_score": scores[index]})
            if self.returns_documents:
                results[-1]["document"] = {"text": self.documents[index]}
        answer: dict[str, Any] = {
            "id": f"rerank-{os.urandom(12).hex()}",
            "model": self.model_name,
            "results": results,
        }
        if (tokens := (response.parameters or {}).get(TOKENS_PARAMETER)) is not None:
            answer["usage"] = {"prompt_tokens": tokens, "total_tokens": tokens}
        self.connection.reply(200, JSON, orjson.dumps(answer))
