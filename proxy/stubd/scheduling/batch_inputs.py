"""`batch_input`: tensors that describe a ragged batch. Every request of the batch gets them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

from stubd.base.schemas import Message, ModelConfig, config_pb
from stubd.inference.request import Request, Tensor
from stubd.inference.tensors import from_values, zeros
from stubd_shm.datatypes import BY_NUMBER

_Kind = config_pb.BatchInput


def batch_inputs(config: ModelConfig, batch: Sequence[Request]) -> list[Tensor]:
    return [
        _compute(name, spec, [_shape_of(spec.source_input[0], each, config) for each in batch])
        for spec in config.batch_input
        for name in spec.target_name
    ]


def _shape_of(source: str, request: Request, config: ModelConfig) -> tuple[int, ...]:
    """An input's shape, always with a batch dimension. An absent optional input has no rows."""
    for name, _, shape, _ in request.inputs:
        if name == source:
            return shape if config.max_batch_size else (1, *shape)
    return (0,)


def _compute(name: str, spec: Message, shapes: list[tuple[int, ...]]) -> Tensor:
    datatype = BY_NUMBER[spec.data_type].name
    values = [math.prod(shape) for shape in shapes]
    if spec.kind == _Kind.BATCH_MAX_ELEMENT_COUNT_AS_SHAPE:
        return zeros(name, datatype, (max(values),))
    if spec.kind == _Kind.BATCH_ACCUMULATED_ELEMENT_COUNT:
        values = list(accumulate(values))
    elif spec.kind == _Kind.BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO:
        values = list(accumulate(values, initial=0))
    elif spec.kind in (_Kind.BATCH_ITEM_SHAPE, _Kind.BATCH_ITEM_SHAPE_FLATTEN):
        items = [shape[1:] for shape in shapes for _ in range(shape[0])]
        values = [size for item in items for size in item]
        if spec.kind == _Kind.BATCH_ITEM_SHAPE:
            return from_values(name, datatype, (len(items), max(map(len, shapes)) - 1), values)
    return from_values(name, datatype, (len(values),), values)
