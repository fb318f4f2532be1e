"""A model's inputs and outputs as its config declares them, and the checks against them."""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.memo import Memo
from stubd.base.schemas import Message, ModelConfig
from stubd.inference.interface import Interface
from stubd.inference.request import Request, Tensor
from stubd_shm.datatypes import BY_NAME, BY_NUMBER
from stubd_shm.plain import HIDDEN, MOST_ROWS
from stubd_shm.strings import count_strings

MAX_RANK = 32  # NumPy 1 has no more
_MAX_ELEMENTS = (1 << 63) // 8 - 1  # NumPy refuses more, even in an empty array
_MAX_UNDECLARED_INPUTS = _MAX_UNDECLARED_NAME = 256
_MOST_FIELDS = 512  # of a form and a query string
_USUAL_FORM_BYTES, _DESCRIPTION_BYTES = 1 << 10, 64
_NAME, _DESCRIPTION = itemgetter(0), itemgetter(0, 1, 2)

Shape = tuple[int, ...]
Description = tuple[str, str, Shape]  # a tensor without its data
# Rows, byte sizes by name (-1 for BYTES), any new shapes, and what a batch must have in common.
_Plan = tuple[int, dict[str, int], list[Shape] | None, object]


def shape_text(shape: Sequence[int]) -> str:
    return f"[{','.join(map(str, shape))}]"


def _names_text(names: Sequence[str]) -> str:
    return f"[{','.join(map(repr, names))}]"


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    datatype: str
    shape: Shape  # as clients see it: with the batch dimension, and -1 for any size
    reshape: Shape | None  # as the model sees it, if that differs
    optional: bool
    is_loose: bool = False  # a plain model's, which may have any datatype and shape

    @classmethod
    def of(cls, tensor: Message, batched: bool, loose: Container[str] = ()) -> TensorSpec:
        batch = (-1,) if batched else ()
        reshape = (*batch, *tensor.reshape.shape) if tensor.HasField("reshape") else None
        datatype, shape = BY_NUMBER[tensor.data_type].name, (*batch, *tensor.dims)
        optional = getattr(tensor, "optional", False)
        return cls(tensor.name, datatype, shape, reshape, optional, tensor.name in loose)


def fits(shape: Shape, pattern: Shape) -> bool:
    if len(shape) != len(pattern):
        return False
    for index, wanted in enumerate(pattern):  # `all` would take three times as long
        if wanted != -1 and wanted != shape[index]:
            return False
    return True


def _converted(shape: Shape, old: Shape, new: Shape) -> Shape:
    """Carries the sizes at `old`'s -1s over to `new`'s, in order."""
    free = (size for size, wanted in zip(shape, old, strict=False) if wanted == -1)
    return tuple(next(free, 1) if size == -1 else size for size in new)


def element_count(name: str, shape: Sequence[int], model_name: str) -> int:
    """Counts a shape's elements, and refuses a shape that no array can have."""
    if len(shape) > MAX_RANK:
        problem = f"has {len(shape)} dimensions; the most is {MAX_RANK}"
    elif shape and min(shape) < 0:
        problem = f"has shape {shape_text(shape)}; a size cannot be negative"
    elif ((count := math.prod(shape)) or math.prod(filter(None, shape))) > _MAX_ELEMENTS:
        problem = f"has shape {shape_text(shape)}, which exceeds the maximum element count"
    else:
        return count
    raise ServingError(f"input '{name}' for model '{model_name}' {problem}")


def form_of(request: Request) -> Hashable:
    """Returns all that decides whether a request fits a model, apart from its data."""
    form: tuple[object, ...] = request.envelope.outputs or ()
    if len(inputs := request.inputs) == 1:
        return form, inputs[0][:3]
    return form, *map(_DESCRIPTION, inputs)


def _weight_of_form(request: Request) -> int:
    """Weighs a form for the cache, since a client can send very many or very long names."""
    names = [*(request.envelope.outputs or ()), *(tensor[0] for tensor in request.inputs)]
    return 1 + (sum(map(len, names)) + _DESCRIPTION_BYTES * len(names)) // _USUAL_FORM_BYTES


class Signature:
    def __init__(self, config: ModelConfig) -> None:
        self._model = config.name
        self.max_rows: int = config.max_batch_size
        batched = self.max_rows > 0
        self.interface = plain = Interface.of(config)
        loose = (plain.loose_inputs, plain.loose_outputs) if plain else ((), ())
        self.inputs = {each.name: TensorSpec.of(each, batched, loose[0]) for each in config.input}
        self.outputs = {each.name: TensorSpec.of(each, batched, loose[1]) for each in config.output}
        self._hidden_outputs = [HIDDEN + name for name in plain.methods] if plain else []
        self.is_open = not self.inputs and not self.outputs  # takes and gives whatever comes
        self._required = [name for name, spec in self.inputs.items() if not spec.optional]
        self._contradicted: set[str] = set()
        # All but the data follows from names, datatypes and shapes, which seldom change.
        self._plans = Memo[Hashable, _Plan]()
        self._accepted_names = Memo[Hashable, None]()  # these change even less
        self.output_shapes = Memo[Description, Shape]()  # as declared

    def __getstate__(self) -> dict[str, object]:
        """A front end's copy starts with empty caches."""
        return {key: Memo() if type(each) is Memo else each for key, each in vars(self).items()}

    @property
    def reshapes_inputs(self) -> bool:
        return any(spec.reshape is not None for spec in self.inputs.values())

    def check(self, request: Request) -> None:
        """Refuses a request that does not fit; else counts its rows and applies `reshape`."""
        form, inputs = request.form or form_of(request), request.inputs
        if (plan := self._plans.get(form)) is None:
            plan = self._make_plan(request)
            if self._plans.admits():
                self._plans.remember(form, plan, _weight_of_form(request))
        request.rows, sizes, shapes, request.batch_shape = plan
        for name, _, _, data in inputs:
            if len(data) != sizes[name]:
                self._check_data(request, sizes)
                break
        if shapes:
            request.form = ""
            request.inputs = [
                (name, datatype, shape, data)
                for (name, datatype, _, data), shape in zip(inputs, shapes, strict=True)
            ]

    def as_declared(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Undoes `reshape`. An output that contradicts the config goes out as the model made it."""
        declared, known = [], self.output_shapes
        for name, datatype, made, data in outputs:
            if (shape := known.get(description := (name, datatype, made))) is None:
                shape = self._declared_shape(name, datatype, made)
                if known.admits():
                    known.remember(description, shape)
            declared.append((name, datatype, shape, data))
        return declared

    def _make_plan(self, request: Request) -> _Plan:
        inputs, outputs = request.inputs, request.envelope.outputs or ()
        if (names := (outputs, *map(_NAME, inputs))) not in self._accepted_names:
            self._check_names(list(map(_NAME, inputs)), outputs)
            self._accepted_names.remember(names, None, _weight_of_form(request))
        sizes, shapes, in_common, is_reshaped = {}, [], [], False
        for name, _, shape, _ in inputs:
            sizes[name] = element_count(name, shape, self._model)
        rows = self._count_plain_rows(inputs) if self.interface else self._count_rows(inputs)
        for name, datatype, shape, _ in inputs:
            shapes.append(seen := self._check_input(name, datatype, shape))
            is_reshaped = is_reshaped or seen != shape
            width = BY_NAME[datatype].size
            sizes[name] = sizes[name] * width if width else -1
            if not self.interface:  # whose functions take lists, so any requests can share a batch
                in_common.append((name, datatype, shape[1:]))
        return rows, sizes, shapes if is_reshaped else None, frozenset(in_common)

    def _check_names(self, names: list[str], outputs: Sequence[str]) -> None:
        for name in outputs:
            if name not in self.outputs and not self.is_open and name not in self._hidden_outputs:
                raise ServingError(
                    f"unexpected inference output '{name}' for model '{self._model}'. "
                    f"Its outputs are {_names_text(list(self.outputs))}."
                )
        given: set[str] = set()
        for name in names:
            if name in given:
                raise ServingError(f"input '{name}' already exists in request for '{self._model}'")
            given.add(name)
        if self.interface and any(name.startswith(HIDDEN) for name in (*names, *outputs)):
            if len(names) > _MOST_FIELDS:
                raise ServingError(f"a request may have at most {_MOST_FIELDS} fields")
            return  # its stub checks them
        if self.is_open:
            if len(names) > _MAX_UNDECLARED_INPUTS or not all(
                0 < len(name) <= _MAX_UNDECLARED_NAME for name in names
            ):
                raise ServingError(
                    f"model '{self._model}' declares no inputs, so it takes at most "
                    f"{_MAX_UNDECLARED_INPUTS}, with names of 1 to {_MAX_UNDECLARED_NAME} "
                    "characters"
                )
            return
        fewest, most = len(self._required), len(self.inputs)
        missing = [name for name in self._required if name not in given]
        strangers = [name for name in names if name not in self.inputs]
        if strangers and fewest <= len(names) <= most:
            raise ServingError(
                f"unexpected inference input '{strangers[0]}' for model '{self._model}'. "
                f"Its inputs are {_names_text(list(self.inputs))}."
            )
        if missing or strangers:
            count = (
                f"{most} inputs"
                if fewest == most
                else f"number of inputs between {fewest} and {most}"
            )
            advice = (
                f"missing required input(s) {_names_text(missing)}. "
                "Please provide all required input(s)."
                if missing
                else f"the model has no input(s) {_names_text(strangers[:20])}."
            )
            raise ServingError(
                f"expected {count} but got {len(names)} inputs for model '{self._model}'. "
                f"Got input(s) {_names_text(names[:100])}, but {advice}"
            )

    def _count_plain_rows(self, inputs: Sequence[Tensor]) -> int:
        """There may be more than `max_rows`, since the stub splits them."""
        firsts = [shape[0] for name, _, shape, _ in inputs if shape and name in self.inputs]
        rows = max([1, *firsts]) if self.max_rows else 1
        if rows > MOST_ROWS:
            raise ServingError(f"a request for '{self._model}' may have at most {MOST_ROWS} rows")
        return rows

    def _count_rows(self, inputs: Sequence[Tensor]) -> int:
        if not self.max_rows or not inputs:
            return 1
        first, _, first_shape, _ = inputs[0]
        for name, _, shape, _ in inputs:
            if not shape:
                raise ServingError(
                    f"input '{name}' has no shape but model requires batch dimension for "
                    f"'{self._model}'"
                )
            if shape[0] != first_shape[0]:
                raise ServingError(
                    f"input '{name}' batch size does not match other inputs for '{self._model}': "
                    f"it has {shape[0]}, and '{first}' has {first_shape[0]}"
                )
        rows = first_shape[0]
        spec = self.inputs.get(first)
        if not 1 <= rows <= self.max_rows and (not spec or len(first_shape) == len(spec.shape)):
            raise ServingError(
                f"inference request batch-size must be <= {self.max_rows} for '{self._model}', "
                f"and at least 1; input '{first}' has shape {shape_text(first_shape)}"
            )
        return rows

    def _check_input(self, name: str, datatype: str, shape: Shape) -> Shape:
        """Checks one input, and returns the shape that the model will see."""
        if datatype not in BY_NAME:
            raise unknown_datatype(name, datatype, self._model)
        if (spec := self.inputs.get(name)) is None or spec.is_loose:
            return shape
        if datatype != spec.datatype:
            raise ServingError(
                f"inference input '{name}' data-type is '{datatype}', but model '{self._model}' "
                f"expects '{spec.datatype}'"
            )
        if not fits(shape, spec.shape):
            note = ". The first dimension is the batch size." if self.max_rows else ""
            raise ServingError(
                f"unexpected shape for input '{name}' for model '{self._model}'. "
                f"Expected {shape_text(spec.shape)}, got {shape_text(shape)}{note}"
            )
        if spec.reshape is None:
            return shape
        reshaped = _converted(shape, spec.shape, spec.reshape)
        if math.prod(reshaped) != math.prod(shape):
            raise ServingError(
                f"input '{name}' for model '{self._model}' has shape {shape_text(shape)}, "
                f"which cannot be reshaped to {shape_text(spec.reshape)}"
            )
        return reshaped

    def _check_data(self, request: Request, sizes: dict[str, int]) -> None:
        # A model's strings were packed from an array, and an ensemble's were counted on arrival.
        are_counted = request.has_counted_strings or request.from_model or request.is_step
        # Of several faulty inputs, Triton names the last.
        for name, datatype, shape, data in reversed(request.inputs):
            if (size := sizes[name]) >= 0:
                if len(data) != size:
                    raise ServingError(
                        f"input byte size mismatch for input '{name}' for model '{self._model}'. "
                        f"Expected {size}, got {len(data)} "
                        f"({datatype} of shape {shape_text(shape)})"
                    )
            elif not are_counted:
                try:
                    found = count_strings(data)
                except ValueError as error:
                    raise malformed_strings(name, self._model, error) from None
                check_string_count(name, self._model, math.prod(shape), found)

    def _declared_shape(self, name: str, datatype: str, shape: Shape) -> Shape:
        spec = self.outputs.get(name)
        if spec is None or spec.is_loose:
            return shape
        expected = spec.shape if spec.reshape is None else spec.reshape
        if (
            datatype != spec.datatype or not fits(shape, expected)
        ) and name not in self._contradicted:
            self._contradicted.add(name)
            log.warning(
                f"model '{self._model}' returned output '{name}' as {datatype} "
                f"{shape_text(shape)}, but its config declares {spec.datatype} "
                f"{shape_text(expected)}. Clients get what the model made."
            )
        if spec.reshape is None:
            return shape
        declared = _converted(shape, spec.reshape, spec.shape)
        return declared if math.prod(declared) == math.prod(shape) else shape


def unknown_datatype(name: str, datatype: object, model_name: str) -> ServingError:
    return ServingError(
        f"invalid datatype {datatype!r} for input '{name}' for model '{model_name}'. "
        f"Expected one of {', '.join(BY_NAME)}."
    )


def malformed_strings(name: str, model_name: str, fault: ValueError) -> ServingError:
    return ServingError(
        f"malformed BYTES in inference input '{name}' for model '{model_name}': {fault}"
    )


def check_string_count(name: str, model_name: str, expected: int, found: int) -> None:
    if found != expected:
        subject = f"inference input '{name}' for model '{model_name}'"
        raise ServingError(
            f"expected {expected} string elements for {subject}, got {found}"
            if found < expected
            else f"unexpected number of string elements {expected + 1} for {subject}, "
            f"expecting {expected} (got {found} in all)"
        )
