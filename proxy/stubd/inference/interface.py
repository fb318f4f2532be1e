"""What a plain model's stub has said of its functions. See stubd_shm/plain.py."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import orjson

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig
from stubd.inference.envelope import PLAIN, Envelope
from stubd.inference.request import Tensor
from stubd_shm.plain import HIDDEN, INTERFACE_PARAMETER, JSON_INPUT

Schema = dict[str, Any]  # JSON Schema


@dataclass(frozen=True, slots=True)
class Method:
    name: str  # predict, embed, rerank, chat or complete
    description: str
    arguments: Schema  # of an object, whose properties are in the function's order
    result: Schema  # of one item, if it streams
    streams: bool
    files: list[str]  # the parameters that take uploads
    outputs: list[str]
    as_json: Envelope  # asks for this method, and for its result as JSON
    as_tensors: Envelope  # likewise, for its outputs. A model's only method needs no asking.

    @property
    def parameters(self) -> dict[str, Schema]:
        return self.arguments["properties"]  # type: ignore[no-any-return]

    @property
    def required(self) -> list[str]:
        return self.arguments.get("required", [])  # type: ignore[no-any-return]

    def takes(self, name: str) -> bool:
        """Whether the function names the parameter, or has `**kwargs`."""
        return name in self.parameters or bool(self.arguments.get("additionalProperties"))

    def takes_list(self, name: str) -> bool:
        """Whether the parameter takes a list, and not a string instead."""
        schema = self.parameters.get(name, {})
        kinds = [each.get("type") for each in schema.get("anyOf", [schema])]
        return "array" in kinds and "string" not in kinds


@dataclass(frozen=True, slots=True)
class Interface:
    methods: dict[str, Method]
    main: Method  # the first, which /predict calls
    # The tensors that may have any datatype and shape, whatever the config declares for them.
    loose_inputs: list[str]  # the hints check these
    loose_outputs: list[str]  # arrays whose hints leave that open

    @classmethod
    def of(cls, config: ModelConfig) -> Interface | None:
        """None unless the config is a plain model's."""
        if INTERFACE_PARAMETER not in config.parameters:
            return None
        try:
            told = orjson.loads(config.parameters[INTERFACE_PARAMETER].string_value)
            described, methods = told.pop("methods"), {}
            for name, each in described.items():
                as_json = Envelope((HIDDEN + name,))
                as_tensors = Envelope(tuple(each["outputs"])) if len(described) > 1 else PLAIN
                methods[name] = Method(name, **each, as_json=as_json, as_tensors=as_tensors)
            main, *_ = methods.values()
            return cls(methods, main, **told)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ServingError(
                f"stubd sets the parameter {INTERFACE_PARAMETER} itself. Remove it.",
                field=("parameters", INTERFACE_PARAMETER),
            ) from None


def json_input(arguments: bytes | memoryview) -> Tensor:
    """The hidden input that holds a JSON object of arguments."""
    return JSON_INPUT, "UINT8", (len(arguments),), arguments
