"""`stubd.Stream`, which gives the responses to one request as they come."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator

from stubd.embedded.arrays import Result
from stubd.embedded.call import EmbeddedCall
from stubd.inference.request import Response

_END = Response(None)


class Stream(Iterator[Result], AsyncIterator[Result]):
    """The responses to a request, for `for` or `async for`. Closing or dropping it cancels.

    An error is raised where it falls among the responses. If the model went on after it, so can
    the reader.
    """

    def __init__(self, call: EmbeddedCall, server: object) -> None:
        self._call = call
        self._server = server  # which would close if nothing referred to it
        self._is_closed = False

    def __next__(self) -> Result:
        while not self._is_over():
            if (result := self._read(self._call.responses.get())) is not None:
                return result
        raise StopIteration

    async def __anext__(self) -> Result:
        while not self._is_over():
            if (result := self._read(await self._call.next_response())) is not None:
                return result
        raise StopAsyncIteration

    def close(self) -> None:
        """Cancels the request. It may be called from any thread, and ends a reader that waits."""
        self._is_closed = True
        self._call.abandon()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _is_over(self) -> bool:
        """Whether nothing is left to read, even if Ctrl-C lost the final response."""
        return self._is_closed or (self._call.has_ended and self._call.responses.empty())

    def _read(self, response: Response) -> Result | None:
        call, was_closed = self._call, self._is_closed
        call.bytes_read += response.size
        if response.final:
            self._is_closed = True
            call.responses.put(_END)  # for any other reader that waits
        if was_closed or (response.outputs is None and response.error is None):
            return None
        return call.result_of(response)
