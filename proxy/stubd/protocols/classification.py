"""The classification extension: an output's best classes, as text."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from stubd.base.errors import ServingError
from stubd.inference.request import Tensor
from stubd.inference.tensors import from_values
from stubd.inference.values import as_numbers

_COST_OF_A_SCORE, _COST_OF_A_CLASS = 3, 30  # to sort, and to write: see slicing.py


def cost_of_classifying(tensor: Tensor, count: int, batched: bool) -> int:
    shape = tensor[2]
    scores, rows = math.prod(shape), shape[0] if batched and shape else 1
    return _COST_OF_A_SCORE * scores + _COST_OF_A_CLASS * min(scores, rows * count)


def classify(tensor: Tensor, count: int, labels: Sequence[str], batched: bool) -> Tensor:
    """`score:index[:label]` for each row, best first."""
    name, datatype, shape, data = tensor
    if datatype == "BYTES":
        raise ServingError(
            f"class result not available for output '{name}': it is BYTES, not scores"
        )
    batch = shape[:1] if batched else ()
    rows = as_numbers(datatype, data).reshape(math.prod(batch), math.prod(shape[len(batch) :]))
    is_float = rows.dtype.kind == "f"
    # Ascending on the inverse keeps ties in index order and NaNs last, and cannot overflow.
    best = np.argsort(-rows if is_float else ~rows, axis=1, kind="stable")[:, :count]
    scores = np.take_along_axis(rows, best, axis=1).ravel().tolist()
    texts = [
        (f"{score:f}" if is_float else f"{score:d}")
        + f":{index}"
        + (f":{labels[index]}" if index < len(labels) and labels[index] else "")
        for score, index in zip(scores, best.ravel().tolist(), strict=True)
    ]
    return from_values(name, "BYTES", (*batch, best.shape[1]), texts)
