"""Joins the items of requests into calls of `predict_batch`, `embed` or `rerank`."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stubd_shm.codes import Code
from stubd_stub.api.logger import Logger
from stubd_stub.plain.job import Job, WrongResult
from stubd_stub.plain.method import Arguments, Method
from stubd_stub.plain.values import as_array, on_host
from stubd_stub.tracebacks import model_traceback

_COMPARABLE = frozenset([str, int, float, bool, type(None)])
_DTYPE_AND_RANK: dict[str, tuple[np.dtype[Any], int]] = {
    "embed": (np.dtype("f4"), 2),
    "rerank": (np.dtype("f8"), 1),
}


@dataclass(slots=True, eq=False)
class _Share:
    """One request's part in a batch."""

    job: Job
    rows: list[Arguments]
    results: list[list[Any]]  # by row and position
    missing: int  # results
    tokens: int | None = 0  # None once some call has reported none


_Item = tuple[_Share, int, int]  # with its row, and its position in that row's list


class Batcher:
    def __init__(self, method: Method, function: Callable[..., Any], most_items: int) -> None:
        self._method = method
        self._function = function
        self._most_items = most_items
        self._splits = method.name != "predict"  # a request has a list of items, and not one
        self._has_warned = False

    async def run(self, jobs: list[Job]) -> None:
        """Ends every job. A job that is over before the last call is answered at once."""
        waiting = deque(jobs)
        called: list[_Item] = []
        while waiting:
            for items in self._calls(self._take(waiting)):
                if called:
                    for share in {item[0] for item in called}:
                        share.job.send_response()
                    for share in {item[0] for item in items}:
                        if not share.job.is_over and share.job.request.is_cancelled():
                            share.job.refuse("Request was cancelled", Code.CANCELLED)
                await self._attempt(called := items)

    def _take(self, waiting: deque[Job]) -> list[_Share]:
        """Reads requests, but only as many as keep their images' memory within bounds."""
        shares, pixels = [], 0
        while waiting and pixels < waiting[0].pixels.most:
            job = waiting.popleft()
            try:
                rows = job.read()
            except Exception as error:
                job.fail(error)
                continue
            pixels += job.pixels.used
            sizes = [len(row[self._method.listed[0]]) if self._splits else 1 for row in rows]
            shares.append(_Share(job, rows, [[None] * size for size in sizes], sum(sizes)))
            if not any(sizes):
                self._finish(shares.pop())
        return shares

    def _calls(self, shares: list[_Share]) -> Iterator[list[_Item]]:
        groups: dict[Hashable, list[_Item]] = {}
        for share in shares:
            for index, row in enumerate(share.rows):
                group = groups.setdefault(self._options_of(row), [])
                group += [(share, index, at) for at in range(len(share.results[index]))]
        first = self._method.listed[0]
        for items in groups.values():
            if self._splits and len(items) > self._most_items:  # a call pads to its longest text
                items.sort(key=lambda item: _length(item[0].rows[item[1]][first][item[2]]))
            for start in range(0, len(items), self._most_items):
                yield items[start : start + self._most_items]

    def _options_of(self, row: Arguments) -> Hashable:
        """What the items of one call must have in common."""
        options: list[tuple[str, object]] = []
        for name, value in row.items():
            if name in self._method.listed:
                options.append((name, None))
            else:
                options.append((name, repr(value) if type(value) in _COMPARABLE else object()))
        return frozenset(options)

    async def _attempt(self, items: list[_Item]) -> None:
        """Makes one call. If it fails, each half of its requests gets a call of its own."""
        if not (items := [item for item in items if not item[0].job.is_over]):
            return
        try:
            returned = self._function(**self._arguments_of(items))
            if self._method.is_async and inspect.isawaitable(returned):
                returned = await returned
            results, tokens = self._checked(returned, len(items))
        except Exception as error:
            shares = list(dict.fromkeys(item[0] for item in items))
            if len(shares) == 1:
                shares[0].job.fail(error)
                return
            self._warn(error)
        else:
            for at, (share, index, position) in enumerate(items):
                share.results[index][position] = results[at]
                if share.tokens is not None:
                    share.tokens = None if tokens is None else share.tokens + tokens[at]
                share.missing -= 1
                if not share.missing:
                    self._finish(share)
            return
        for share in shares:
            try:
                share.rows = share.job.read()  # the call may have changed its arguments
            except Exception as error:
                share.job.fail(error)
        for half in set(shares[: len(shares) // 2]), set(shares[len(shares) // 2 :]):
            await self._attempt([item for item in items if item[0] in half])

    def _arguments_of(self, items: list[_Item]) -> Arguments:
        arguments = dict(items[0][0].rows[items[0][1]])
        for name in arguments.keys() & self._method.listed:
            arguments[name] = [
                share.rows[index][name][at] if self._splits else share.rows[index][name]
                for share, index, at in items
            ]
        return arguments

    def _checked(self, returned: Any, count: int) -> tuple[Any, list[int] | None]:
        """A result for each item, and the tokens of each if the model has counted them."""
        method, tokens = self._method, None
        try:
            if self._splits:
                if isinstance(returned, Mapping):
                    (key,) = method.outputs
                    tokens = list(map(int, returned["tokens"])) if "tokens" in returned else None
                    returned = returned[key]
                dtype, rank = _DTYPE_AND_RANK[method.name]
                if (returned := as_array(returned, dtype)).ndim != rank:
                    raise ValueError(f"has {returned.ndim} dimension(s), not {rank}")
            elif isinstance(returned, str | bytes | Mapping):
                raise TypeError(f"is a {type(returned).__name__}, not a list")
            returned = on_host(returned)
            # A copy, since the model may use its buffer again in the next call.
            results = list(returned.copy() if isinstance(returned, np.ndarray) else returned)
            for each in results, results if tokens is None else tokens:
                if len(each) != count:
                    raise ValueError(f"has {len(each)} item(s), but the call had {count}")
        except (KeyError, TypeError, ValueError) as error:
            fault = f"lacks the key {error}" if isinstance(error, KeyError) else error
            raise WrongResult(f"the result of {method.attribute}() is wrong: {fault}") from None
        return results, tokens

    def _finish(self, share: _Share) -> None:
        if self._method.name == "embed":
            (vectors,) = share.results
            share.job.succeed([vectors or np.empty((0, 0), np.float32)], share.tokens)
        elif self._splits:
            share.job.succeed(share.results, share.tokens)
        else:
            share.job.succeed([row[0] for row in share.results])

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            Logger.log_warn(
                f"{self._method.attribute}() failed for several requests, so they run again in "
                f"smaller batches. This is logged once.\n{model_traceback(error)}"
            )


def _length(item: object) -> int:
    return len(item) if isinstance(item, str) else 0
