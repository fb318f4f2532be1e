"""Times one hop of a tensor between two processes on GPU 0.

The clock starts when the tensor is complete on the sender's device, and stops when the receiver has
it as an array on the device. Both ends read CLOCK_MONOTONIC, which all processes share.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from bench import tools
from bench.errors import CaseFailed
from bench.repository import Model
from bench.servers import TIMEOUT_SECONDS, Server, serve

MIB = 1 << 20
WARM_UP_HOPS = 3
WAYS = {
    "pool": "stubd, already in the pool",
    "copy": "stubd, from the model's own memory",
    "host": "stubd, through the host",
    "torch": "torch.multiprocessing",
}
MODELS = [Model("gpu_sender"), Model("gpu_receiver"), Model("gpu_hop")]


def on_gpu(command: list[str]) -> list[str]:
    """The other benchmarks hide the GPUs from their servers."""
    return ["env", f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '0')}", *command]


def stubd_hop(server: Server, way: str, size: int) -> int:
    inputs = [
        {"name": "SIZE", "datatype": "INT64", "shape": [1], "data": [size]},
        {"name": "WAY", "datatype": "BYTES", "shape": [1], "data": [way]},
    ]
    body = json.dumps({"inputs": inputs}).encode()
    _, answer = server.request("POST", "/v2/models/gpu_hop/infer", body)
    return int(json.loads(answer)["outputs"][0]["data"][0])


def time_stubd(ways: list[str], sizes: list[int], hops: int) -> dict[str, list[float]]:
    with serve("stubd", MODELS, command=on_gpu([tools.stubd(), "serve"])) as server:
        return {
            way: [median_us(partial(stubd_hop, server, way, size), hops) for size in sizes]
            for way in ways
        }


def time_torch(sizes: list[int], hops: int) -> list[float]:
    import torch
    import torch.multiprocessing

    context = torch.multiprocessing.get_context("spawn")
    tensors, times = context.SimpleQueue(), context.Queue()
    receiver = context.Process(target=receive_with_torch, args=(tensors, times), daemon=True)
    receiver.start()

    def hop(size: int) -> int:
        tensor = torch.full((size,), 7, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
        tensors.put((tensor, time.monotonic_ns()))
        return int(times.get(timeout=TIMEOUT_SECONDS))

    try:
        return [median_us(partial(hop, size), hops) for size in sizes]
    finally:
        tensors.put(None)
        receiver.join(TIMEOUT_SECONDS)


def receive_with_torch(tensors: Any, times: Any) -> None:
    import torch

    for tensor, sent_ns in iter(tensors.get, None):
        torch.cuda.synchronize()
        took_ns = time.monotonic_ns() - sent_ns
        assert tensor[-1].item() == 7
        del tensor
        times.put(took_ns)


def median_us(hop: Callable[[], int], hops: int) -> float:
    return statistics.median([hop() for _ in range(WARM_UP_HOPS + hops)][WARM_UP_HOPS:]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--mib", type=int, nargs="+", default=[1, 64, 1024], help="tensor sizes")
    parser.add_argument("--hops", type=int, default=30, help="timed hops for each figure")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    options = parser.parse_args()
    sizes = [each * MIB for each in options.mib]
    try:
        rows = time_stubd([way for way in options.ways if way != "torch"], sizes, options.hops)
    except CaseFailed as error:
        sys.exit(str(error))
    if "torch" in options.ways:
        rows["torch"] = time_torch(sizes, options.hops)
    print(f"| Median µs of {options.hops} hops |", *(f"{each} MiB |" for each in options.mib))
    print("|---" * (1 + len(sizes)) + "|")
    for way, figures in rows.items():
        print(f"| {WAYS[way]} |", *(f"{each:,.0f} |" for each in figures))


if __name__ == "__main__":
    main()
