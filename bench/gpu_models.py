"""Serves ResNet-50 and BERT-base in half precision on GPU 0, on stubd and on Triton.

Each is served by the usual hand-written model.py, by one that replays its own CUDA graphs, and by
one that uses stubd's helpers. The device's limit is the rate at which one process replays the
graph of a full batch that is already on the device.
"""

import argparse
import multiprocessing
import runpy
import statistics
import sys
import time
from typing import Any, NamedTuple

import numpy as np

from bench import tools
from bench.drivers import Driver
from bench.drivers.perf_analyzer import PerfAnalyzer
from bench.drivers.wrk import Wrk
from bench.errors import CaseFailed, CaseSkipped
from bench.gpu import on_gpu
from bench.http_client import HttpClient
from bench.repository import Model
from bench.servers import serve
from bench.workload import Tensors, Workload, compare

WARM_UP_SECONDS = 2
HALF_PRECISION = 0.02  # answers may differ by this much between batch sizes and kernels
DRIVERS: dict[str, Driver] = {"HTTP": Wrk(HttpClient()), "gRPC": PerfAnalyzer("grpc")}
ROWS = {
    ("triton", "plain"): "Triton, plain model.py",
    ("stubd", "plain"): "stubd, plain model.py",
    ("triton", "graphs"): "Triton, model.py with its own graphs",
    ("stubd", "graphs"): "stubd, model.py with its own graphs",
    ("stubd", "helpers"): "stubd, model.py with the helpers",
}


class Network(NamedTuple):
    datatype: str
    row: np.ndarray
    output_width: int


RANDOM = np.random.default_rng(0)
NETWORKS = {
    "resnet50": Network("FP32", RANDOM.random((3, 224, 224), np.float32), 1000),
    "bert": Network("INT64", RANDOM.integers(30000, size=128), 768),
}


def model_for(name: str, style: str, options: argparse.Namespace) -> Model:
    datatype, row, output_width = NETWORKS[name]
    config = f"""
        max_batch_size: {options.max_batch_size}
        instance_group {{ kind: KIND_GPU gpus: 0 count: {options.instances} }}
        input {{ name: "INPUT" data_type: TYPE_{datatype} dims: {list(row.shape)} }}
        output {{ name: "OUTPUT" data_type: TYPE_FP32 dims: [{output_width}] }}
        parameters {{ key: "NETWORK" value {{ string_value: "{name}" }} }}
        parameters {{ key: "STYLE" value {{ string_value: "{style}" }} }}
        model_warmup {{ name: "capture" batch_size: 1 inputs {{ key: "INPUT" value {{
          data_type: TYPE_{datatype} dims: {list(row.shape)} zero_data: true }} }} }}
    """
    return Model(name, "gpu_network", config)


def time_server(
    server_name: str, model: Model, answers: list[list[Tensors]], options: argparse.Namespace
) -> list[float]:
    """Returns requests a second for each concurrency and protocol. All answers must agree."""
    command = [tools.stubd(), "serve"]
    if server_name == "triton":
        triton = options.triton or tools.peer("tritonserver-torch")
        command = [triton, "--disable-auto-complete-config"]
    workload = Workload(model.name, input_names=(), given={"INPUT": NETWORKS[model.name].row[None]})
    rates = []
    with serve(server_name, [model], command=on_gpu(command)) as server, server.blamed():
        for concurrency in 1, options.concurrency:
            for driver in DRIVERS.values():
                driver.run(server, workload, concurrency, WARM_UP_SECONDS)
                rounds = range(options.rounds)
                runs = [driver.run(server, workload, concurrency, options.seconds) for _ in rounds]
                rates.append(statistics.median(run.throughput for run in runs))
                answers.append(driver.ask(server, workload))
                compare(answers[-1], answers[0], HALF_PRECISION)
        if "without CUDA graphs" in (server.folder / "log").read_text(errors="replace"):
            raise CaseFailed("its graphs could not be captured")
    return rates


def device_limit(name: str, batch_size: int, seconds: float) -> float:
    import torch

    code = runpy.run_path(str(tools.BENCH / "models/gpu_network/1/networks.py"))
    with torch.inference_mode():
        batch = torch.from_numpy(np.stack([NETWORKS[name].row] * batch_size)).cuda()
        network = code["build"](name)
        graph, _ = code["capture"](network, batch)
        replays, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            graph.replay()
            replays += 1
        torch.cuda.synchronize()
    return replays * batch_size / (time.perf_counter() - start)


def report(name: str, options: argparse.Namespace) -> None:
    answers: list[list[Tensors]] = []
    rates = {
        (server, style): time_server(server, model_for(name, style, options), answers, options)
        for server, style in ROWS
        if server in options.servers
    }
    # In a process of its own, which leaves no context on the device for the next network.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        limit = pool.apply(device_limit, (name, options.max_batch_size, options.seconds))
    columns = [f"{protocol}, {each}" for each in (1, options.concurrency) for protocol in DRIVERS]
    print_row(f"{name}: requests/s by protocol and concurrency", columns)
    print("|---" * (1 + len(columns)) + "|")
    for key, figures in rates.items():
        print_row(ROWS[key], [f"{each:,.0f}" for each in figures])
    if helpers := rates.get(("stubd", "helpers")):
        if plain := rates.get(("triton", "plain")):
            ratios = [f"{ours / theirs:.2f}" for ours, theirs in zip(helpers, plain, strict=True)]
            print_row("the helpers against Triton's plain model.py", ratios)
        shares = [f"{each / limit:.0%}" for each in helpers]
        print_row(f"the helpers against the device's limit of {limit:,.0f}", shares)
    print(flush=True)


def print_row(label: str, cells: list[Any]) -> None:
    print(f"| {label} |", *(f"{each} |" for each in cells))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_models", description=__doc__)
    servers = ["triton", "stubd"]
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--servers", nargs="+", choices=servers, default=servers)
    parser.add_argument("--triton", help="a tritonserver whose Python has PyTorch with CUDA")
    parser.add_argument("--concurrency", type=int, default=128, help="under load")
    parser.add_argument("--instances", type=int, default=2)
    parser.add_argument("--max-batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--seconds", type=float, default=3, help="of each round")
    options = parser.parse_args()
    try:
        for driver in DRIVERS.values():
            driver.require()
        for name in options.networks:
            report(name, options)
    except (CaseFailed, CaseSkipped) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
