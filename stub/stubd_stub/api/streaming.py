"""An addition to Triton's API: a decoupled model written as a generator."""

from __future__ import annotations

from collections.abc import AsyncIterable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, overload

from stubd_stub.api.errors import TritonError
from stubd_stub.api.logger import Logger
from stubd_stub.api.request import InferenceRequest
from stubd_stub.api.response import InferenceResponse
from stubd_stub.api.sender import TRITONSERVER_RESPONSE_COMPLETE_FINAL, InferenceResponseSender
from stubd_stub.api.tensor import Array, Tensor
from stubd_stub.tracebacks import headline, model_traceback

Item = InferenceResponse | Tensor | Sequence[Tensor] | Mapping[str, Array]


@overload
def stream(request: InferenceRequest, generator: Iterable[Item]) -> None: ...
@overload
def stream(
    request: InferenceRequest, generator: AsyncIterable[Item]
) -> Coroutine[Any, Any, None]: ...
def stream(
    request: InferenceRequest, generator: Iterable[Item] | AsyncIterable[Item]
) -> Coroutine[Any, Any, None] | None:
    """Sends each item as a response, then ends the request. Await it for an async generator.

    An item is a response, a tensor, a list of tensors or a dict of arrays. An exception ends this
    request alone, with its message. On cancellation the generator is closed.
    """
    sender = request.get_response_sender()
    if isinstance(generator, AsyncIterable):
        return _stream_async(sender, generator)
    with _ending(sender):
        try:
            for item in generator:
                if not _send(sender, item):
                    break
        finally:
            if hasattr(generator, "close"):
                generator.close()
    return None


async def _stream_async(sender: InferenceResponseSender, generator: AsyncIterable[Item]) -> None:
    with _ending(sender):
        try:
            async for item in generator:
                if not _send(sender, item):
                    break
        finally:
            if hasattr(generator, "aclose"):
                await generator.aclose()


def _send(sender: InferenceResponseSender, item: Item) -> bool:
    """Sends one item. Returns whether anybody wants the next."""
    if isinstance(item, Mapping):
        item = [Tensor(name, array) for name, array in item.items()]
    elif isinstance(item, Tensor):
        item = [item]
    sender.send(item if isinstance(item, InferenceResponse) else InferenceResponse(item))
    return not sender.is_cancelled()


@contextmanager
def _ending(sender: InferenceResponseSender) -> Iterator[None]:
    last = None
    try:
        yield
    except Exception as error:
        Logger.log_error(model_traceback(error))
        last = InferenceResponse(error=TritonError(headline(error)))
    sender.send(last, TRITONSERVER_RESPONSE_COMPLETE_FINAL)
