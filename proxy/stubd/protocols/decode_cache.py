"""Remembers what the bytes of a request decoded to, apart from its id and its tensors' data.

A client's requests often differ only in those two. Decoding the rest is a quarter of the proxy's
work on a small request.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stubd.base.memo import Memo
from stubd.inference.envelope import Envelope
from stubd.inference.signature import form_of

if TYPE_CHECKING:
    from stubd.protocols.client_request import ClientRequest

LONGEST_KEY_BYTES = 4 << 10


@dataclass(frozen=True, slots=True)
class Decoded:
    envelope: Envelope
    inputs: list[tuple[str, str, tuple[int, ...], int | slice]]  # each with its place in the data
    extent: int  # the length that the data of an equal request has
    form: str  # see `Request.form`
    model: tuple[str, str]  # the name and version, if the bytes give them

    @classmethod
    def of(cls, request: ClientRequest, places: Iterable[int | slice], extent: int) -> Decoded:
        inputs = [(*tensor[:3], at) for tensor, at in zip(request.inputs, places, strict=True)]
        model = request.model_name, request.model_version
        return cls(request.envelope, inputs, extent, repr(form_of(request)), model)

    def fill(self, request: ClientRequest, data: Any) -> None:
        request.envelope, request.form = self.envelope, self.form
        request.inputs = inputs = []
        for name, datatype, shape, place in self.inputs:
            inputs.append((name, datatype, shape, data[place]))


class DecodeCache(Memo[bytes, Decoded | None]):
    __slots__ = ()

    def is_worth_keeping(self, key: bytes, request: ClientRequest) -> bool:
        """True from the second time that a key is seen: storing it costs half a decoding."""
        if request.places is not None:
            return False  # regions come and go
        if not (was_seen := key in self) and self.admits():
            self.remember(key, None)
        return was_seen
