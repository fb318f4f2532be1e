"""stubd on Ray Serve: each replica is one `stubd.Server`.

serve run stubd.ray_serve:app repository=/srv/models replicas=2
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from stubd.cli.serve_flags import parse_texts
from stubd.embedded import Code, Result, Server, ServingError
from stubd.embedded.call import CallOptions, Inputs
from stubd.inference.values import Array, finite_float
from stubd.protocols.status import HTTP_STATUS

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Ray's default of 5 would starve a dynamic batcher.
_MOST_ONGOING_REQUESTS = 128


class Replica:
    def __init__(self, *repositories: str, **settings: Any) -> None:
        """Takes the arguments of `stubd.Server`. Every node must see the repositories."""
        self._server = Server(*repositories, **settings)

    async def infer(self, model: str, inputs: Inputs, **options: Unpack[CallOptions]) -> Result:
        _refuse_sequences(options)
        return await self._server.infer_async(model, inputs, **options)

    async def stream(
        self, model: str, inputs: Inputs, **options: Unpack[CallOptions]
    ) -> AsyncIterator[Result]:
        _refuse_sequences(options)
        with self._server.stream(model, inputs, **options) as stream:
            async for result in stream:
                yield result

    async def __call__(self, request: Request) -> Response:
        """POST /MODEL, with `inputs` and any option of `infer` in a JSON object."""
        if request.method != "POST":
            return _json({"error": 'POST /MODEL with {"inputs": {NAME: VALUE}}'}, 405)
        model = request.scope["path"].rpartition("/")[2]
        try:
            document = json.loads(await request.body(), parse_float=finite_float)
            result = await self.infer(model, **document)
        except ServingError as error:
            return _json({"error": error.message}, HTTP_STATUS[error.code])
        except (TypeError, ValueError, RecursionError) as error:
            return _json({"error": f'expected {{"inputs": {{NAME: VALUE}}}}: {error}'}, 400)
        try:
            outputs = {name: _as_lists(array) for name, array in result.items()}
        except UnicodeDecodeError:
            return _json({"error": "an output is not UTF-8 text; call through a handle"}, 501)
        return _json({"outputs": outputs, "parameters": result.parameters}, 200)

    async def check_health(self) -> None:
        """Checks only that the server answers. It restarts a dead stub sooner than Ray could."""
        await asyncio.to_thread(self._server.statistics)

    def __del__(self) -> None:
        """Ray calls this once the replica has drained."""
        if hasattr(self, "_server"):
            self._server.close()


Stubd = serve.deployment(Replica, name="stubd", max_ongoing_requests=_MOST_ONGOING_REQUESTS)


def app(arguments: dict[str, Any]) -> Any:
    """Builds the application for `serve run`, from `repository`, `replicas` and any setting."""
    settings = parse_texts(arguments)  # `serve run` gives every value as text
    if "repository" not in settings:
        raise ValueError("name the models: serve run stubd.ray_serve:app repository=DIR")
    deployment = Stubd.options(num_replicas=int(settings.pop("replicas", 1)))
    return deployment.bind(settings.pop("repository"), **settings)


def _refuse_sequences(options: CallOptions) -> None:
    if options.get("sequence_id") or dict(options.get("parameters", ())).get("sequence_id"):
        raise ServingError(
            "sequences are not served on Ray: it may send each request to another replica, which "
            "would not have the sequence's state. Use `stubd serve` for this model.",
            Code.UNSUPPORTED,
        )


def _as_lists(array: Array) -> Any:
    if array.dtype == object:
        array.flat[:] = [element.decode() for element in array.flat]
    return array.tolist()


def _json(body: dict[str, Any], status: int) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
