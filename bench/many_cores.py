"""The cases of `--many-cores`: the loads under which one process would be the limit.

They are meant for 16 cores or more, which the server shares with the client.
"""

from dataclasses import replace

from bench.cases import (
    BATCHED,
    BLS,
    ENSEMBLE,
    GRPC,
    JSON,
    MEDIUM,
    SMALL,
    VARIED,
    VARIED_BINARY,
    VARIED_GRPC,
    VARIED_JSON,
    WRK_BINARY,
    Case,
    faster,
)
from bench.drivers import Driver
from bench.drivers.wrk import Wrk
from bench.figures import Better
from bench.probes import Load
from bench.workload import Workload

WRK_THREADS = 3
TWICE = faster(2, Better("p99", 1))
SUMMED = Workload(
    "total", MEDIUM.shape, expect=lambda x: [{"OUTPUT": x["INPUT"].sum(keepdims=True)}]
)
COMPUTING = Workload("computing")


def case(name: str, workload: Workload, driver: Driver, concurrency: int, count: int = 4) -> Case:
    """`count` is the instances of each model that runs code."""
    group = f"instance_group {{ count: {count} kind: KIND_CPU }}"
    own = "" if workload.model == ENSEMBLE.model else group
    workload = replace(workload, extra_config=own, callees_config=group)
    if isinstance(driver, Wrk):
        driver = replace(driver, threads=WRK_THREADS)
    return Case(f"many cores, {name}", Load(workload, driver, concurrency), TWICE)


MANY_CORES = (
    case("small, HTTP", SMALL, WRK_BINARY, 64),
    case("small, JSON", SMALL, JSON, 64),
    case("small, gRPC", SMALL, GRPC, 64),
    case("varied, HTTP", VARIED, VARIED_BINARY, 64),
    case("varied, JSON", VARIED, VARIED_JSON, 64),
    case("varied, gRPC", VARIED, VARIED_GRPC, 64),
    case("dynamic batching", BATCHED, WRK_BINARY, 256),
    case("768 floats as JSON", replace(SMALL, shape=(768,)), JSON, 32),
    case("8,000 floats as JSON", replace(SMALL, shape=(8000,)), JSON, 32),
    case("an image as JSON", SUMMED, JSON, 16),
    case("600 KB in", SUMMED, WRK_BINARY, 32),
    case("600 KB in and out", MEDIUM, WRK_BINARY, 32),
    case("BLS chain of 4", BLS, WRK_BINARY, 32),
    case("ensemble of 3", ENSEMBLE, WRK_BINARY, 64),
    case("300 µs of computing", COMPUTING, WRK_BINARY, 64, count=10),
    Case(
        "many cores, concurrency 1, against one process",
        Load(SMALL, WRK_BINARY, 1),
        (Better("p50", 1 / 1.15),),
        ("stubd", "one_process"),
    ),
)
