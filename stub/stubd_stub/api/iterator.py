"""The responses of a call made with `decoupled=True`."""

from __future__ import annotations

from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.response import InferenceResponse
from stubd_stub.calls import OutgoingCall, size_of

# Triton keeps every response, so that a second loop starts over. That cannot be without end.
_REPLAYABLE_BYTES = 64 << 20


class ResponseIterator:
    """Responses, for `for` or `async for`. A bare final flag is a response with no outputs."""

    def __init__(self, call: OutgoingCall) -> None:
        self._call = call
        self._seen: list[InferenceResponse] = []
        self._seen_bytes = 0
        self._position = 0
        self._is_exhausted = False

    def __iter__(self) -> ResponseIterator:
        """Goes on from the last response read. After the end, it starts from the first again."""
        if not self._is_exhausted:
            return self
        if self._seen_bytes > _REPLAYABLE_BYTES:
            raise TritonModelException(
                f"a stream can be read again only within its first {_REPLAYABLE_BYTES >> 20} MiB; "
                "keep what you need of it in a list"
            )
        self._position, self._is_exhausted = 0, False
        return self

    def __next__(self) -> InferenceResponse:
        if self._position == len(self._seen):
            self._call.wait()
        if (response := self._advance()) is None:
            raise StopIteration
        return response

    def __aiter__(self) -> ResponseIterator:
        return iter(self)

    async def __anext__(self) -> InferenceResponse:
        if self._position == len(self._seen) and not self._call.has_news():
            await self._call.wait_async()
        if (response := self._advance()) is None:
            raise StopAsyncIteration
        return response

    def cancel(self) -> None:
        """Cancels the call. Unless it had ended, its last response has the code CANCELLED."""
        self._call.cancel()

    def _advance(self) -> InferenceResponse | None:
        if self._position == len(self._seen):
            if (response := self._call.take()) is None:
                self._is_exhausted = True
                return None
            self._seen_bytes += size_of(response)
            if self._seen_bytes > _REPLAYABLE_BYTES:
                self._seen.clear()
                self._position = 0
            self._seen.append(response)
        self._position += 1
        return self._seen[self._position - 1]

    def __del__(self) -> None:
        self._call.abandon()
