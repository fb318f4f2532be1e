"""The TritonPythonModel that runs a plain model's functions."""

from __future__ import annotations

import asyncio
import inspect
import json
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, ClassVar

from stubd_shm.plain import HIDDEN, INTERFACE_PARAMETER
from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.request import InferenceRequest
from stubd_stub.api.response import InferenceResponse
from stubd_stub.api.sender import TRITONSERVER_RESPONSE_COMPLETE_FINAL
from stubd_stub.plain.batching import Batcher
from stubd_stub.plain.config import complete, setting
from stubd_stub.plain.job import Job, WrongResult, parameters_in
from stubd_stub.plain.method import Method

Responses = list[InferenceResponse | None] | None

_MOST_IMAGE_PIXELS = 64_000_000  # Pillow holds each in four bytes
_OVERLAPPING_IMAGES = 4  # of the largest size


class PlainModel:
    owner: ClassVar[Any]  # the module, or its class `Model`
    methods: ClassVar[list[Method]]

    def initialize(self, args: dict[str, str]) -> None:
        config, owner = json.loads(args["model_config"]), self.owner
        if not config["output"]:
            raise TritonModelException(
                "a plain model completes its own config. Leave out --disable-auto-complete-config."
            )
        most_items = config["max_batch_size"] or 1
        if isinstance(owner, type):
            on_gpu = args["model_instance_kind"] == "GPU"
            device = f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu"
            owner = (
                owner(device=device) if "device" in inspect.signature(owner).parameters else owner()
            )
            if "max_batch_size" in getattr(owner, "__dict__", ()):  # too late for the config
                most_items = min(most_items, setting(owner, "max_batch_size", most_items))
        self._after_fork = getattr(owner, "after_fork", None)
        self._functions = {each: getattr(owner, each.attribute) for each in self.methods}
        self._batchers = {
            each: Batcher(each, function, most_items)
            for each, function in self._functions.items()
            if each.is_batched
        }
        self._is_async = any(each.is_async for each in self.methods)
        self._is_decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
        self._has_rows = config["max_batch_size"] > 0
        self._most_pixels = setting(owner, "max_image_pixels", _MOST_IMAGE_PIXELS)
        self._is_gated = self._is_async and any(each.takes_files for each in self.methods)
        self._under_way: set[Job] = set()
        self._job_ended = asyncio.Event()
        self._adopt_datatypes(config)

    def after_fork(self, args: dict[str, str]) -> None:
        if self._after_fork is not None:
            self._after_fork(args)

    def execute(self, requests: list[InferenceRequest]) -> Responses | Coroutine[Any, Any, Any]:
        """One coroutine serves both kinds of model. With no `async def` it never waits."""
        answering = self._answer(requests)
        if self._is_async:
            return answering
        try:
            answering.send(None)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        raise AssertionError("only an `async def` can wait")

    async def _answer(self, requests: list[InferenceRequest]) -> Responses:
        jobs = [
            Job(
                each, self._method_for(each), has_rows=self._has_rows, most_pixels=self._most_pixels
            )
            for each in requests
        ]
        run = self._run_when_images_fit if self._is_gated else self._run
        if len(jobs) == 1:
            await run(jobs)
        else:
            parts = [[job] for job in jobs if not job.method.is_batched]
            parts += filter(
                None, ([x for x in jobs if x.method is each] for each in self._batchers)
            )
            if len(parts) == 1:
                await run(jobs)
            elif self._is_async:
                await asyncio.gather(*(_then_send(run, part) for part in parts))
            else:
                for part in parts:
                    await _then_send(run, part)
        if not self._is_decoupled:
            return [job.response for job in jobs]
        for job in jobs:
            job.send_response()
        return None

    async def _run_when_images_fit(self, jobs: list[Job]) -> None:
        """Hundreds of calls may overlap, and a small file may decode to a huge image."""
        most = _OVERLAPPING_IMAGES * self._most_pixels
        while sum(job.pixels.used for job in self._under_way) >= most:
            self._job_ended.clear()
            await self._job_ended.wait()
        try:
            self._under_way.update(jobs)
            await self._run(jobs)
        finally:
            self._under_way.difference_update(jobs)
            self._job_ended.set()

    async def _run(self, jobs: list[Job]) -> None:
        """Takes jobs of one method, and only one job unless that method is batched."""
        job, method = jobs[0], jobs[0].method
        if method.is_batched:
            return await self._batchers[method].run(jobs)
        try:
            results = []
            for arguments in job.read():
                result = self._functions[method](**arguments)
                if method.is_async and inspect.isawaitable(result):
                    result = await result
                results.append(result)
            return await _stream(job, *results) if method.streams else job.succeed(results)
        except Exception as error:
            return job.fail(error)

    def _method_for(self, request: InferenceRequest) -> Method:
        """The method that has the outputs which the request asks for, and that its inputs fit."""
        if len(self.methods) == 1:
            return self.methods[0]
        wanted = set(request._requested or ())
        for method in self.methods:
            if HIDDEN + method.name in wanted:
                return method
        given = parameters_in(request)
        return max(
            self.methods,
            key=lambda method: (
                wanted <= method.outputs.keys(),
                given <= method.inputs.keys(),
                method.required <= given,
            ),
        )

    def _adopt_datatypes(self, config: dict[str, Any]) -> None:
        """Casts numbers to the datatypes that config.pbtxt gives them."""
        interface = config["parameters"].get(INTERFACE_PARAMETER, {}).get("string_value", "{}")
        loose = json.loads(interface).get("loose_outputs", ())
        for tensor in config["output"]:
            name, datatype = tensor["name"], tensor["data_type"].removeprefix("TYPE_")
            for method in self.methods:
                if name in method.outputs and name not in loose:
                    layout = method.outputs[name]
                    is_numeric = datatype not in ("STRING", "BF16")
                    if is_numeric and layout.kind == "json":  # as for a function with no hint
                        layout = layout._replace(kind="array", dims=None)
                    if is_numeric and layout.kind in ("number", "array"):
                        method.outputs[name] = layout._replace(datatype=datatype)
                    elif layout.datatype != "BYTES" or datatype != "STRING":
                        raise TypeError(f"the hint of output '{name}' does not fit TYPE_{datatype}")


async def _then_send(run: Callable[[list[Job]], Awaitable[None]], jobs: list[Job]) -> None:
    await run(jobs)
    for job in jobs:
        job.send_response()


async def _stream(job: Job, source: Any) -> None:
    if isinstance(source, str | bytes):
        raise WrongResult(f"{job.method.attribute}() is to stream, but returned one value")
    if isinstance(source, AsyncIterable):
        try:
            async for item in source:
                if not job.emit(item):
                    break
        finally:
            if hasattr(source, "aclose"):
                await source.aclose()
    else:
        try:
            for item in source:
                if not job.emit(item):
                    break
        finally:
            if hasattr(source, "close"):
                source.close()
    job.request.get_response_sender().send(None, TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def model_class(owner: Any, names: list[str]) -> type[PlainModel]:
    methods = [Method(owner, name) for name in names]
    members = {
        "owner": owner,
        "methods": methods,
        "auto_complete_config": staticmethod(partial(complete, owner, methods)),
        # Where `stubd replay --debug` is to stop.
        "plain_hooks": {"initialize": owner.__init__, "execute": methods[0].function},
    }
    return type("TritonPythonModel", (PlainModel,), members)
