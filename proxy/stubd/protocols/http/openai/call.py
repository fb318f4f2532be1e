"""What OpenAI's routes share: finding the model's function, and choosing its options."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import monotonic_ns
from typing import Any, NamedTuple, TypeVar

import orjson

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.inference.gateway import ModelInfo
from stubd.inference.interface import Method, json_input
from stubd.inference.request import Tensor
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.control import Document
from stubd.protocols.http.head import Body, Head
from stubd.protocols.http.infer import HttpRequest
from stubd.protocols.http.json_data import expect, parse_object
from stubd.protocols.http.large_json import in_steps, read_object
from stubd.protocols.http.openai.errors import FieldError
from stubd.protocols.http.timeouts import OPENAI, timeout_ns
from stubd.protocols.slicing import LIGHT_COST, Steps
from stubd_shm.codes import Code
from stubd_shm.plain import MOST_ROWS

# Options that change the form of an answer, each with the values that do not.
Shaping = Mapping[str, tuple[Any, ...]]

_Value = TypeVar("_Value")
_BOOKKEEPING = frozenset(
    ["metadata", "prompt_cache_key", "safety_identifier", "service_tier", "store", "user"]
)
_MOST_REPORTED = 200
_reported: set[tuple[str, str]] = set()  # by this process: a model, and an option that it ignores


class Call(NamedTuple):
    """A request that has been parsed. A route takes its own members out; the rest are options."""

    model: str
    method: Method
    members: Document

    def take(self, name: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        return member(self.members, name, kind, default)

    def take_texts(self, name: str) -> list[str]:
        """A member that is one text or a list of them."""
        if type(self.members.get(name)) is str:
            return [self.members.pop(name)]
        texts = self.take(name, list)
        if not 0 < len(texts) <= MOST_ROWS:
            raise FieldError(name, f"'{name}' must have 1 to {MOST_ROWS} texts, not {len(texts)}")
        if (kinds := set(map(type, texts))) <= {int, list}:
            raise FieldError(
                name,
                f"'{name}' must be text, since token ids differ from model to model. LangChain's "
                "OpenAIEmbeddings sends text if it is given check_embedding_ctx_length=False.",
            )
        if kinds != {str}:
            raise FieldError(name, f"each item of '{name}' must be a string", "invalid_type")
        return texts

    def options(self, shaping: Shaping) -> Document:
        """The remaining members that the function takes."""
        options = {}
        for name, value in self.members.items():
            if name in shaping and name not in self.method.parameters:  # **kwargs may drop it
                if not any(type(each) is type(value) and each == value for each in shaping[name]):
                    raise FieldError(
                        name,
                        f"model '{self.model}' does not support '{name}': its "
                        f"{self.method.name}() has no such parameter",
                        "unsupported_parameter",
                    )
            elif self.method.takes(name):
                options[name] = value
            elif name not in _BOOKKEEPING:
                self._report_ignored(name[:100])
        return options

    def _report_ignored(self, name: str) -> None:
        if (self.model, name) not in _reported and len(_reported) < _MOST_REPORTED:
            _reported.add((self.model, name))
            log.warning(
                f"the option {name!r} is ignored: {self.method.name}() of model '{self.model}' "
                "has no such parameter"
            )


Start = Callable[[HttpConnection, Head, Call], None]


def member(members: Document, name: str, kind: type[_Value], default: _Value | None) -> _Value:
    """Takes a member out. Without a default, it is required."""
    if type(value := members.pop(name, default)) is kind:
        return value
    try:
        return expect(kind, value, f"'{name}'")
    except ServingError as error:
        reason = "missing_required_parameter" if value is None else "invalid_type"
        raise FieldError(name, error.message, reason) from None


def with_call(
    connection: HttpConnection, head: Head, body: Body, start: Start, *functions: str
) -> None:
    """Reads a request for `start`. `functions` are those that can serve it, the best first."""
    if len(body) <= LIGHT_COST:  # a shortcut past the steps
        document = parse_object(body)
        name = member(document, "model", str, None)
        try:
            model = connection.frontend.model_to_run(name, "")
        except ServingError:
            model = None  # the steps give the error its form
        if model:
            return start(connection, head, _call_of(name, model, document, functions))
    return in_steps(connection, _read_then(connection, head, body, start, functions))


def _read_then(
    connection: HttpConnection, head: Head, body: Body, start: Start, functions: Sequence[str]
) -> Steps[None]:
    document = yield from read_object(connection, body)
    name = member(document, "model", str, None)
    try:
        model = yield from connection.frontend.loaded_model(name, "")
    except ServingError as error:
        if error.code is not Code.NOT_FOUND:
            raise
        raise FieldError("model", error.message, "model_not_found", 404) from None
    if len(body) > LIGHT_COST:
        yield len(body)  # for what the route does with it
    start(connection, head, _call_of(name, model, document, functions))


def _call_of(name: str, model: ModelInfo, document: Document, functions: Sequence[str]) -> Call:
    methods = model.signature.interface.methods if model.signature.interface else {}
    members = {key: value for key, value in document.items() if value is not None}
    for function in functions:
        if function in methods:
            return Call(name, methods[function], members)
    raise FieldError("model", f"model '{name}' has no function {functions[-1]}(), which this needs")


def arguments_input(arguments: Document) -> Tensor:
    try:
        return json_input(orjson.dumps(arguments))
    except orjson.JSONEncodeError as error:
        raise ServingError(f"the request cannot be passed on as JSON: {error}") from None


class OpenAiRequest(HttpRequest):
    """Its route has an empty name and version, since the body names the model."""

    __slots__ = ()

    def __init__(self, connection: HttpConnection, head: Head, call: Call) -> None:
        super().__init__(connection, head)
        self.model_name, self.envelope = call.model, call.method.as_json
        # A stream renews the client's time limit with each piece.
        if not call.method.streams and (left_ns := timeout_ns(head.headers, OPENAI)):
            deadline_ns = monotonic_ns() + left_ns
            self.deadline_ns = min(self.deadline_ns or deadline_ns, deadline_ns)
