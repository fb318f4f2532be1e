"""Runs a PyTorch function as CUDA graphs, for a model.py and for the PyTorch backend alike."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stubd_stub.api.errors import TritonModelException, integer_argument
from stubd_stub.api.logger import Logger

# Libraries allocate and choose kernels in their first runs, and TorchScript compiles in its second.
_WARM_UP_RUNS = 3
_CONSTANTS = (type(None), bool, int, float)  # arguments whose value is captured with the graph


def cuda_graphs(
    function: Callable[..., Any],
    max_batch_size: int,
    *,
    batch_sizes: Iterable[int] = (),
    shapes: int = 1,
) -> Callable[..., Any]:
    """Wraps a function of PyTorch tensors, so that a call replays a CUDA graph where it can.

    The first call captures a graph for each of `batch_sizes`, by default a few up to
    `max_batch_size`. Later batches are padded up to the next size. With a `max_batch_size` of 0
    there is no batch axis and no padding. The first `shapes` different shapes are captured. Any
    other call, such as one on the CPU, runs `function` itself. No gradient is recorded.
    """
    most = integer_argument("max_batch_size", max_batch_size)
    sizes = sorted({integer_argument("a batch size", each) for each in batch_sizes})
    if most < 0 or not all(0 < each <= most for each in sizes):
        raise TritonModelException(
            f"the batch sizes of CUDA graphs must be from 1 to max_batch_size, which is {most}, "
            f"but they are {sizes}"
        )
    return _Graphed(function, sizes or _usual_sizes(most), integer_argument("shapes", shapes))


def _usual_sizes(most: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48 and so on: closer together where padding costs the device time."""
    powers = [1 << each for each in range(most.bit_length())]
    sizes = {*powers, *(each + each // 2 for each in powers if each >= 16), most}
    return sorted(each for each in sizes if 0 < each <= most)


class _Graph(NamedTuple):
    """A captured call. A replay reads `inputs` and overwrites `outputs`, always at one address."""

    graph: Any
    inputs: list[Any]
    outputs: list[Any]
    structure: Any  # in which the function returned `outputs`


class _Graphed:
    def __init__(self, function: Callable[..., Any], sizes: list[int], shapes: int) -> None:
        import torch
        from torch.utils import _pytree

        self._torch, self._trees = torch, _pytree
        self._function = function
        self._sizes = sizes  # empty if there is no batch axis
        self._shapes_left = shapes
        self._graphs: dict[object, list[_Graph]] = {}  # by the form of a call; one for each size
        self._lock = threading.Lock()
        self._last_stream: Any = None

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        torch = self._torch
        leaves, structure = self._trees.tree_flatten((arguments, keywords))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        with torch.no_grad():
            if not self._may_replay(leaves, tensors):
                return self._function(*arguments, **keywords)
            casts = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")
            form = structure, casts, *map(self._form_of, leaves)
            with self._lock, torch.cuda.device(tensors[0].device):
                if form not in self._graphs and self._shapes_left > 0:
                    try:
                        # A tensor made in inference mode could be refilled only in that mode.
                        with torch.inference_mode(False), torch.no_grad():
                            self._graphs[form] = self._capture_all(leaves, structure, tensors)
                        self._shapes_left -= 1
                    except Exception as error:
                        # If this raises too, the fault is the request's, and the next may do.
                        result = self._function(*arguments, **keywords)
                        self._give_up(error)
                        return result
                if form in self._graphs:
                    return self._replay(self._graphs[form], tensors)
            return self._function(*arguments, **keywords)

    def _may_replay(self, leaves: list[Any], tensors: list[Any]) -> bool:
        constants = sum(type(each) in _CONSTANTS for each in leaves)
        if len(tensors) + constants < len(leaves) or len({each.device for each in tensors}) != 1:
            return False
        if not all(each.is_cuda and each.numel() for each in tensors):
            return False
        if not self._sizes:
            return True
        rows = {len(each) if each.ndim else 0 for each in tensors}
        return len(rows) == 1 and 0 < rows.pop() <= self._sizes[-1]

    def _form_of(self, leaf: Any) -> object:
        if type(leaf) in _CONSTANTS:
            return type(leaf), leaf
        return leaf.device, leaf.dtype, leaf.shape[1:] if self._sizes else leaf.shape

    def _replay(self, graphs: list[_Graph], tensors: list[Any]) -> Any:
        rows = len(tensors[0]) if self._sizes else None
        graph = graphs[bisect_left(self._sizes, rows or 0)]
        stream = self._torch.cuda.current_stream()
        if self._last_stream is not None and stream != self._last_stream:
            stream.wait_stream(self._last_stream)  # the last call may still be using the buffers
        self._last_stream = stream
        _fill(graph.inputs, tensors)
        graph.graph.replay()
        # Copies, since the next replay of any of these graphs overwrites the originals.
        outputs = [
            None if each is None else (each[:rows] if rows else each).clone()
            for each in graph.outputs
        ]
        return self._trees.tree_unflatten(outputs, graph.structure)

    def _capture_all(self, leaves: list[Any], structure: Any, tensors: list[Any]) -> list[_Graph]:
        torch, sizes = self._torch, self._sizes

        def call(inputs: list[Any]) -> Any:
            given = iter(inputs)
            flat = [each if type(each) in _CONSTANTS else next(given) for each in leaves]
            arguments, keywords = self._trees.tree_unflatten(flat, structure)
            return self._function(*arguments, **keywords)

        buffers = [
            each.new_empty((sizes[-1], *each.shape[1:]) if sizes else each.shape)
            for each in tensors
        ]
        # The graphs share their memory, so the largest goes first and the others fit into it.
        inputs = [[each[:size] for each in buffers] for size in reversed(sizes)] or [buffers]
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # a graph would outlive the cached weights
        torch.cuda.synchronize()
        try:
            # `torch.cuda.graph` does not restore the current stream after a failed capture.
            with torch.cuda.stream(stream):
                graphs = [self._capture(call, each, tensors, pool, stream) for each in inputs]
        except Exception:
            # Older PyTorch leaves the generator in capture mode, in which eager sampling raises.
            generator = torch.cuda.default_generators[tensors[0].device.index]
            generator.graphsafe_set_state(generator.clone_state())
            raise
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
            torch.cuda.synchronize()
        if len({_row_shapes(each) for each in graphs}) > 1:  # padding would show in the results
            raise ValueError("its results depend on the batch size beyond their first axis")
        return graphs[::-1]

    def _capture(
        self, call: Callable[..., Any], inputs: list[Any], sample: list[Any], pool: Any, stream: Any
    ) -> _Graph:
        torch, size = self._torch, len(inputs[0]) if self._sizes else None
        for _ in range(_WARM_UP_RUNS):
            _fill(inputs, [each[:size] for each in sample] if size else sample)
            call(inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            result = call(inputs)
        outputs, structure = self._trees.tree_flatten(result)
        for each in outputs:
            if each is not None and not (isinstance(each, torch.Tensor) and each.is_cuda):
                raise ValueError(f"it returns a {type(each).__name__} that is not on the GPU")
            if each is not None and size and each.shape[:1] != (size,):
                raise ValueError(f"it returns shape {list(each.shape)} for a batch of {size}")
        return _Graph(graph, inputs, outputs, structure)

    def _give_up(self, error: BaseException) -> None:
        self._shapes_left = 0
        while error.__context__ is not None:  # ending a ruined capture raises an error of its own
            error = error.__context__
        Logger.log_warn(f"running without CUDA graphs, since the capture failed: {error}")


def _row_shapes(graph: _Graph) -> tuple[object, ...]:
    return tuple(None if each is None else each.shape[1:] for each in graph.outputs)


def _fill(buffers: list[Any], tensors: list[Any]) -> None:
    """Pads with the first row: it is valid input, and leaves nothing of an earlier request."""
    for buffer, tensor in zip(buffers, tensors, strict=True):
        if buffer.shape == tensor.shape:
            buffer.copy_(tensor)
        else:
            buffer[: len(tensor)].copy_(tensor)
            buffer[len(tensor) :].copy_(tensor[:1])
