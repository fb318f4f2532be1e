"""`stubd.Server`, which serves models inside the caller's own program."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stubd.embedded.arrays import Result
from stubd.embedded.call import CallOptions, EmbeddedCall, Inputs
from stubd.embedded.host import Host
from stubd.embedded.options import settings_for
from stubd.embedded.stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Server:
    """Serves model repositories to this program, with a stub process for each model instance.

        with stubd.Server("models") as server:
            server.infer("add_sub", {"INPUT0": [1, 2, 3, 4], "INPUT1": [1, 1, 1, 1]})

    The constructor returns once the models have loaded. Its keywords are the flags of
    `stubd serve`, such as `load_model=["add_sub"]`. Every method may be called from any thread,
    and raises `stubd.ServingError` for what a client of `stubd serve` would get as an error.
    """

    def __init__(self, *repositories: str | os.PathLike[str], **settings: Any) -> None:
        self._host = Host(settings_for(repositories, settings))
        weakref.finalize(self, self._host.begin_closing)

    def infer(self, model: str, inputs: Inputs, **options: Unpack[CallOptions]) -> Result:
        """Runs one request. Inputs are arrays, or lists, numbers and text that fit the model."""
        call = EmbeddedCall(self._host, model, inputs, options)
        try:
            call.send()
            response = call.responses.get()
        except BaseException:  # such as Ctrl-C
            call.abandon()
            raise
        return call.result_of(response)

    async def infer_async(
        self, model: str, inputs: Inputs, **options: Unpack[CallOptions]
    ) -> Result:
        """As `infer`. Cancelling the task cancels the request."""
        call = EmbeddedCall(self._host, model, inputs, options)
        try:
            call.send_and_wait_for_copies()
            response = await call.next_response()
        except BaseException:
            call.abandon()
            raise
        return call.result_of(response)

    def stream(self, model: str, inputs: Inputs, **options: Unpack[CallOptions]) -> Stream:
        """Sends the request now, and gives its responses to `for` or `async for`."""
        call = EmbeddedCall(self._host, model, inputs, options, is_stream=True)
        stream = Stream(call, self)
        try:
            call.send_and_wait_for_copies()
        except BaseException:
            call.abandon()
            raise
        return stream

    def load(self, model: str, config: Mapping[str, Any] | None = None) -> None:
        """Loads or reloads a model. `config`, shaped as `config()` gives it, replaces its own."""
        parameters = {} if config is None else {"config": json.dumps(dict(config))}
        self._host.ask("load_model", model, parameters)

    def unload(self, model: str) -> None:
        """The model takes no more requests. Those under way finish, and then its stubs exit."""
        self._host.ask("unload_model", model, {})

    def metadata(self, model: str, version: int | str = "") -> dict[str, Any]:
        return _as_json(self._host.ask("model_metadata", model, str(version)))

    def config(self, model: str, version: int | str = "") -> dict[str, Any]:
        return _as_json(self._host.ask("model_config", model, str(version)))

    def statistics(self, model: str = "", version: int | str = "") -> list[dict[str, Any]]:
        """One entry for each loaded version of the model, or of every model."""
        answer = _as_json(self._host.ask("statistics", model, str(version)))
        return list(answer["model_stats"])

    def index(self) -> list[dict[str, Any]]:
        """Every model of the repositories, with its state and the reason for it."""
        return list(self._host.ask("index"))

    def is_ready(self, model: str = "", version: int | str = "") -> bool:
        """Whether the model, or with no name the server, can take a request now."""
        if model:
            return bool(self._host.ask("is_model_ready", model, str(version)))
        return bool(self._host.ask("is_ready"))

    def close(self) -> None:
        """Cancels streams, finishes other requests, runs every `finalize`, and ends the stubs."""
        self._host.close()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_json(answer: dict[str, Any]) -> dict[str, Any]:
    """Copies an answer as an HTTP client would get it, with lists in place of tuples."""
    return dict(json.loads(json.dumps(answer)))
