"""Requests that have been decoded before.

A client's requests mostly differ only in their id and their tensors' bytes. Decoding the rest is a
quarter of the proxy's work on a small one, so what it gave is remembered under its bytes.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from stubd.base.memo import Memo
from stubd.inference.signature import form_of
from stubd.protocols.client_request import ClientRequest

LONGEST_KEY_BYTES = 4 << 10


class Precedents(Memo[bytes, "Precedent | None"]):
    __slots__ = ()

    def is_worth_one(self, key: bytes, request: ClientRequest) -> bool:
        """From the second of its kind on: making one costs half as much as decoding does."""
        if request.places is not None or request.trace is not None:
            return False  # regions come and go, and a trace belongs to one request
        if not (was_seen := key in self):
            self.remember(key, None)
        return was_seen


class Precedent:
    __slots__ = ("_tensors", "_terms", "extent", "model")

    def __init__(
        self,
        request: ClientRequest,
        places: Iterable[int | slice],
        extent: int,
        model: tuple[str, str] = ("", ""),
    ) -> None:
        """A repeat's data must have the length `extent`; `places` has each input's subscript in it.

        `model` is the name and version, where those are part of what was decoded.
        """
        self.extent, self.model = extent, model
        pairs = zip(request.inputs, places, strict=True)
        self._tensors = [(*tensor[:3], place) for tensor, place in pairs]
        request.form = repr(form_of(request))  # a string keeps its hash
        self._terms = ClientRequest(request.frontend)
        self._terms.take_terms(request)

    def repeat(self, request: ClientRequest, data: Any) -> None:
        request.inputs = inputs = []
        for name, datatype, shape, place in self._tensors:
            inputs.append((name, datatype, shape, data[place]))
        request.take_terms(self._terms)
