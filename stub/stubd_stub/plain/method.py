"""One function of a plain model: what its hints say, and the check of its arguments."""

from __future__ import annotations

import inspect
import json
from collections import abc
from contextlib import suppress
from typing import Annotated, Any, Optional, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from typing_extensions import NotRequired

from stubd_stub.api.errors import TritonModelException
from stubd_stub.plain.hints import ARRAY, checkable, typed_dict
from stubd_stub.plain.layout import Layout, Schema, layout_of, resolved, without_null
from stubd_stub.plain.values import PixelBudget

Arguments = dict[str, Any]

_ASYNC_STREAMS = abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator
_STREAMS = abc.Iterator, abc.Iterable, abc.Generator, *_ASYNC_STREAMS
_FIXED_OUTPUTS = {
    "embed": {"embeddings": Layout("array", "FP32", (-1,))},
    "rerank": {"scores": Layout("number", "FP64", (-1,))},
    "chat": {"text": Layout("text")},
    "complete": {"text": Layout("text")},
}
_FIXED_RESULTS = {"embed": list[list[float]], "rerank": list[float]}
# The types of the first parameters, where the function has no hints for them.
_LEADING: dict[str, list[Any]] = {
    "embed": [list[str]],
    "rerank": [str, list[str]],
    "chat": [list[dict[str, Any]]],
    "complete": [str],
}
_FORMS = {
    "predict_batch": "take a list, with an item for each request",
    "embed": "take a list of texts first",
    "rerank": "take a query and a list of documents first",
    "chat": "take a list of messages first",
    "complete": "take a prompt first",
}
_SIMPLE = bool, int, float, str
_MOST_FAULTS_SHOWN = 5


class Method:
    def __init__(self, owner: Any, attribute: str) -> None:
        self.attribute = attribute
        self.name = attribute.removesuffix("_batch")
        self.function = function = getattr(owner, attribute)
        self.is_batched = attribute in ("predict_batch", "embed", "rerank")
        parameters = list(inspect.signature(function).parameters.values())
        if isinstance(owner, type) and _takes_self(inspect.getattr_static(owner, attribute)):
            if not parameters or _is_argument(parameters[0]):
                raise self._fault("is a method, so its first parameter must be `self`")
            del parameters[0]
        inner = inspect.unwrap(function)
        try:
            hints = get_type_hints(inner, None, _class_names(owner), include_extras=True)
        except NameError as error:
            raise self._fault(f"has a type hint that cannot be resolved: {error}") from None
        returned = hints.get("return", Any)
        container = get_origin(returned) or returned
        self.is_async = container in _ASYNC_STREAMS or any(
            inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
            for each in (function, inner)
        )
        is_generator = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
        self.streams = is_generator or (container in _STREAMS and not self.is_batched)
        if self.streams and self.is_batched:
            raise self._fault("cannot be a generator. To stream, write predict() or chat().")

        # These take a list in which each call may have the items of several requests.
        self.listed: list[str] = []
        self._read_parameters(parameters, hints)
        is_array = hasattr(returned, "__dlpack__") or hasattr(container, "__value__")
        if self.streams or (self.is_batched and not is_array):
            returned = _item_of(returned)
        self._read_result(returned, is_stacked=attribute == "predict_batch" and is_array)

    def check_json(self, text: bytes, pixels: PixelBudget) -> Arguments:
        """Strict, since JSON has types of its own: "3" is no number."""
        try:
            return self._validator.validate_json(text, strict=True, context=pixels)  # type: ignore[no-any-return]
        except ValidationError as error:
            raise ValueError(self._explained(error)) from None

    def check_values(self, values: Arguments, pixels: PixelBudget) -> Arguments:
        """For values from tensors, and from forms, in which a number is text."""
        try:
            return self._validator.validate_python(values, context=pixels)  # type: ignore[no-any-return]
        except ValidationError as error:
            raise ValueError(self._explained(error)) from None

    def describe(self) -> dict[str, Any]:
        return {
            "description": inspect.getdoc(self.function) or "",
            "arguments": self.schema,
            "result": self._result_schema,
            "streams": self.streams,
            "files": [name for name, layout in self.inputs.items() if layout.kind == "file"],
            "outputs": list(self.outputs),
        }

    def _read_parameters(self, parameters: list[inspect.Parameter], hints: dict[str, Any]) -> None:
        named = [each for each in parameters if each.kind != each.VAR_KEYWORD]
        leading = dict(
            zip((each.name for each in named), _LEADING.get(self.name, ()), strict=False)
        )
        fields = {}
        for each in named:
            if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL):
                raise self._fault(f"must take '{each.name}' by name")
            hint = hints.get(each.name, leading.get(each.name, Any))
            is_list = _is_list(hint) if each.name in hints else each.default is each.empty
            if self.attribute == "predict_batch" and is_list:
                self.listed.append(each.name)
                hint = _item_of(hint)
                if isinstance(each.default, _SIMPLE):  # it is meant for each item
                    each = each.replace(default=Field(each.default))
            elif each.default is None and hint is not Any:  # as in `top: int = None`
                hint = Optional[hint]  # noqa: UP045 - not every hint has `|`
            fields[each.name] = self._field(each, checkable(hint))
        self.takes_others = takes_others = len(named) < len(parameters)
        adapter = TypeAdapter(typed_dict("Arguments", fields, takes_others=takes_others))
        self._validator = adapter.validator
        self.schema: Schema = adapter.json_schema()
        properties = self.schema["properties"]
        if list(properties) != list(fields):
            raise self._fault("cannot give a parameter an alias")
        for each in named:
            if isinstance(each.default, _SIMPLE):
                properties[each.name]["default"] = each.default
        self.inputs = {name: layout_of(each, self.schema) for name, each in properties.items()}
        self.takes_files = '"contentEncoding"' in json.dumps(self.schema)  # however deep
        self.required = set(self.schema.get("required", ()))
        lacks_some = len(leading) < len(_LEADING.get(self.name, ()))
        if self.name in ("embed", "rerank") and not lacks_some:
            self.listed = [last := list(leading)[-1]]
            lacks_some = last not in self.required or properties[last].get("type") != "array"
        if lacks_some or (self.is_batched and not self.listed):
            raise self._fault(f"must {_FORMS[self.attribute]}. If it is a helper, rename it.")

    def _field(self, parameter: inspect.Parameter, hint: Any) -> Any:
        try:
            TypeAdapter(hint).json_schema()
        except PydanticUserError:
            raise self._fault(
                f"takes '{parameter.name}' as a type that no request can hold. Use int, float, "
                "bool, str, bytes, list, dict, typing.Any, np.ndarray, PIL.Image.Image, a "
                "dataclass, or a pydantic model with no array or image in it."
            ) from None
        if isinstance(parameter.default, FieldInfo):
            return Annotated[hint, parameter.default]
        return hint if parameter.default is parameter.empty else NotRequired[hint]

    def _read_result(self, hint: Any, *, is_stacked: bool) -> None:
        """`is_stacked`: the hint is of an array with a row for each request."""
        hint = _FIXED_RESULTS.get(self.name, hint)
        if hasattr(hint, "__dlpack__") and get_origin(hint) is None:  # such as torch.Tensor
            hint = np.ndarray
        schema: Schema = {}
        with suppress(PydanticUserError):  # `json_of` may know the value even so
            schema = TypeAdapter(checkable(hint)).json_schema(mode="serialization")
        if is_stacked and (array := schema.get(ARRAY)) and array["dims"]:
            schema = schema["items"] | {ARRAY: array | {"dims": array["dims"][1:]}}
        self._result_schema = schema
        record = resolved(without_null(schema), schema)
        fields = record.get("properties", {})
        required = record.get("required", ()) if fields else ["output"]
        # The other outputs are left out of a response if they are None.
        self.never_none = [
            name
            for name in required
            if "anyOf" not in schema and "anyOf" not in fields.get(name, ())
        ]
        self.returns_record = bool(fields) and self.name not in _FIXED_OUTPUTS
        self.outputs = dict(_FIXED_OUTPUTS.get(self.name, ())) or {
            name: layout_of(each, schema) for name, each in (fields or {"output": schema}).items()
        }

    def _explained(self, error: ValidationError) -> str:
        faults = error.errors(include_url=False, include_input=False)
        texts = []
        for fault in faults[:_MOST_FAULTS_SHOWN]:
            place = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in fault["loc"])[1:]
            subject = f"field '{place[:200]}'" if place else "the request"
            if fault["type"] == "missing":
                texts.append(f"{subject} is missing")
            elif not place and fault["type"] in ("json_invalid", "dict_type"):
                cause = f" ({fault['msg']})" if fault["type"] == "json_invalid" else ""
                texts.append(
                    f"the request should be an object in JSON, with the fields "
                    f"{list(self.inputs)}{cause}"
                )
            elif fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
                known = f"; the fields are {list(self.inputs)}" if len(fault["loc"]) == 1 else ""
                texts.append(f"{subject} is unknown{known}")
            else:
                message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
                joint = " " if message.startswith(("should ", "is ", "has ")) else ": "
                texts.append(subject + joint + message)
        more = len(faults) - len(texts)
        return ". ".join(texts) + (f". There are {more} more faults" if more else "")

    def _fault(self, text: str) -> TritonModelException:
        return TritonModelException(f"{self.attribute}() {text}")


def _takes_self(member: object) -> bool:
    return hasattr(member, "__get__") and not isinstance(member, staticmethod | classmethod)


def _is_argument(first: inspect.Parameter) -> bool:
    """Whether a method's first parameter is meant for a request, so that `self` was forgotten."""
    return first.name != "self" and first.annotation is not first.empty


def _class_names(owner: object) -> dict[str, Any]:
    """The classes inside `class Model`, which its postponed hints may name."""
    return {name: each for name, each in vars(owner).items() if isinstance(each, type)}


def _bare(hint: Any) -> Any:
    """A hint without `Annotated` and `| None`."""
    if get_origin(hint) is Annotated:
        return _bare(get_args(hint)[0])
    others = [each for each in get_args(hint) if each is not type(None)]
    is_optional = len(others) == 1 < len(get_args(hint)) and get_origin(hint) not in _STREAMS
    return _bare(others[0]) if is_optional else hint


def _is_list(hint: Any) -> bool:
    return (get_origin(hint := _bare(hint)) or hint) in (list, abc.Sequence)


def _item_of(hint: Any) -> Any:
    """The type of one item of a list or a stream."""
    hint = _bare(hint)
    if _is_list(hint) or get_origin(hint) in _STREAMS:
        return next(iter(get_args(hint)), Any)
    return Any
