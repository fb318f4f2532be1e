"""Every case and its goal."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bench.drivers.beside import Beside
from bench.drivers.light_grpc import LightGrpc
from bench.drivers.perf_analyzer import PerfAnalyzer
from bench.drivers.varied_grpc import VariedGrpc
from bench.drivers.wrk import Wrk
from bench.figures import AtLeast, Better, Goal, Under
from bench.footprint import ColdRequest, ManyModels, ScaleUp, SharedRecovery, SharedWeights
from bench.http_client import HttpClient
from bench.layouts import callees_in_triton, stubd_in_front, triton_in_front, two_front_ends
from bench.plain_models import SMALL_PREDICT, embeddings
from bench.probes import AtRest, Load, Probe, Recovery, Start, idle_cpu, memory
from bench.python_api import PythonApi
from bench.real_models import IMAGE_PIPELINE, MINILM, RealModel
from bench.repository import Model
from bench.servers import SERVERS
from bench.under_load import Overload, UnsetThreads, VariedTexts
from bench.workload import Workload


@dataclass(frozen=True)
class Case:
    name: str
    probe: Probe
    goals: tuple[Goal, ...] = ()
    servers: tuple[str, ...] = SERVERS
    relative_to: str = ""  # an earlier case, by whose time per request this one's is divided


def faster(times: float, *others: Goal) -> tuple[Goal, ...]:
    return (Better("throughput", times), *others)


BUSY = faster(3, Better("p99", 1))
BULK = faster(1, Better("cpu", 2))
WITH_DIRECT = (*SERVERS, "direct")
CONTENDERS = (*WITH_DIRECT, "mosec", "litserve", "tensors", "one_process", "floor")
WITH_TENSORS = ("stubd", "tensors")

HTTP = PerfAnalyzer("http")
GRPC = PerfAnalyzer("grpc")
SHM = PerfAnalyzer("grpc", client_shm=True)
JSON = Wrk(HttpClient(binary_input=False, binary_output=False))
WRK_BINARY = Wrk(HttpClient())
LIGHT_GRPC = LightGrpc()
VARIED_BINARY, VARIED_JSON = replace(WRK_BINARY, varies=True), replace(JSON, varies=True)
VARIED_GRPC = VariedGrpc()

SMALL = Workload("identity")
VARIED = Workload("identity", (32,))  # of which each request has from 8 to 56 values
MEDIUM = Workload("identity", (3 * 224 * 224,))
LARGE = Workload("identity", (4 * 1024 * 1024,))
NUMBERS = Workload("identity", (10_000,))
STRINGS = Workload("identity_strings", (10_000,), strings=True)
BLS = Workload("bls_chain", calls=("identity",))
LARGE_BLS = replace(BLS, shape=LARGE.shape)
ENSEMBLE = Workload("ensemble", calls=("identity",))
LARGE_ENSEMBLE = replace(ENSEMBLE, shape=LARGE.shape)
MANY_INPUTS = Workload(
    "sum_of_20",
    input_names=tuple(f"INPUT{i}" for i in range(20)),
    expect=lambda inputs: [{"OUTPUT": np.sum(list(inputs.values()), axis=0)}],
)
STREAM = Workload("stream", expect=lambda x: [{"OUTPUT": x["INPUT"] + i} for i in range(1000)])
BATCHED = Workload("batched", (1, 16), expect=lambda x: [{"OUTPUT": x["INPUT"] * 2}])
SEQUENCE = Workload(
    "running_sum",
    (1, 16),
    sequence_length=20,
    expect=lambda x: [{"OUTPUT": x["INPUT"] * (i + 1)} for i in range(20)],
)
DIRECT_SEQUENCE = replace(SEQUENCE, model="running_sum_direct")
NUMBERS_OUT = Workload(
    "constants",
    output_name="NUMBERS",
    expect=lambda _: [{"NUMBERS": np.arange(768_000, dtype=np.float32)}],
)
STRINGS_OUT = Workload(
    "constants",
    output_name="STRINGS",
    expect=lambda _: [{"STRINGS": np.array([b"%08d" % i for i in range(256_000)], dtype=object)}],
)

ONE_MODEL = (Model("identity"),)
TWENTY_MODELS = tuple(Model(f"identity_{i}", copy_of="identity") for i in range(20))
TWENTY_INSTANCES = (Model("identity", extra_config="instance_group { count: 20 kind: KIND_CPU }"),)
ONE_SPARE = 'parameters { key: "SPARE_INSTANCES" value { string_value: "1" } }'
CORES = len(os.sched_getaffinity(0))
BUSY_CORES = Workload(
    "busy", calls=("identity",), extra_config=f"instance_group {{ count: {CORES} kind: KIND_CPU }}"
)
HALF_MORE = Better("p50", 1 / 1.5)
BLS_BY_WIRE = "sidecar, 4 BLS calls of 16 MB, the wire"

FRONT_ENDS_SMALL = "2 front ends, varied, HTTP, against none"
FRONT_ENDS_FEW = "2 front ends, varied, concurrency 4, against none"
WITH_ONE_PROCESS = ("stubd", "one_process")

CASES = (
    Case("varied, HTTP, concurrency 64", Load(VARIED, VARIED_BINARY, 64), faster(2)),
    Case("varied, JSON, concurrency 64", Load(VARIED, VARIED_JSON, 64), faster(2)),
    Case("varied, gRPC, concurrency 64", Load(VARIED, VARIED_GRPC, 64), faster(2)),
    Case("varied, HTTP, concurrency 1", Load(VARIED, VARIED_BINARY, 1), faster(2)),
    Case(
        "varied, up to 14 KB, HTTP, concurrency 64",
        Load(replace(VARIED, shape=(2000,)), VARIED_BINARY, 64),
        faster(2),
    ),
    Case(
        "varied, 768 floats as JSON, concurrency 16",
        Load(replace(VARIED, shape=(768,)), VARIED_JSON, 16),
        faster(2),
    ),
    Case("small, HTTP, concurrency 1", Load(SMALL, HTTP, 1), faster(2)),
    Case("small, HTTP (wrk), concurrency 1", Load(SMALL, WRK_BINARY, 1), faster(2)),
    Case("small, gRPC, concurrency 1", Load(SMALL, GRPC, 1), faster(2)),
    Case("small, HTTP, concurrency 16", Load(SMALL, HTTP, 16), BUSY),
    Case("small, HTTP (wrk), concurrency 16", Load(SMALL, WRK_BINARY, 16), BUSY),
    Case("small, gRPC, concurrency 16", Load(SMALL, GRPC, 16), BUSY),
    Case("small, HTTP, concurrency 64", Load(SMALL, HTTP, 64), BUSY),
    Case("small, HTTP (wrk), concurrency 64", Load(SMALL, WRK_BINARY, 64), BUSY),
    Case("small, gRPC, concurrency 64", Load(SMALL, GRPC, 64), BUSY),
    Case("small, JSON, concurrency 16", Load(SMALL, JSON, 16), BUSY, (*SERVERS, "floor")),
    Case(
        "small, JSON, concurrency 16, against mosec",
        Load(SMALL, JSON, 16),
        faster(2),
        ("stubd", "mosec"),
    ),
    Case("600 KB, HTTP", Load(MEDIUM, HTTP), BULK),
    Case("600 KB, HTTP (wrk)", Load(MEDIUM, WRK_BINARY), BULK),
    Case("600 KB, gRPC", Load(MEDIUM, GRPC), BULK),
    Case("600 KB, gRPC (light client)", Load(MEDIUM, LIGHT_GRPC), BULK),
    Case("16 MB, HTTP", Load(LARGE, HTTP), BULK),
    Case("16 MB, HTTP (wrk)", Load(LARGE, WRK_BINARY), BULK),
    Case("16 MB, gRPC", Load(LARGE, GRPC), BULK),
    Case("16 MB, gRPC (light client)", Load(LARGE, LIGHT_GRPC), BULK),
    Case("16 MB, shared memory", Load(LARGE, SHM), faster(2)),
    Case("20 inputs, gRPC, concurrency 16", Load(MANY_INPUTS, GRPC, 16), faster(2)),
    Case("BLS chain of 4, HTTP, concurrency 16", Load(BLS, HTTP, 16), faster(3)),
    Case("BLS chain of 4, 16 MB, shared memory", Load(LARGE_BLS, SHM), faster(2)),
    Case("stream of 1,000 responses, gRPC", Load(STREAM, LightGrpc(streaming=True)), faster(3)),
    Case("dynamic batching, gRPC, concurrency 16", Load(BATCHED, GRPC, 16), faster(2)),
    Case("dynamic batching, HTTP (wrk), concurrency 64", Load(BATCHED, WRK_BINARY, 64), faster(2)),
    Case("sequences, oldest, HTTP, concurrency 16", Load(SEQUENCE, HTTP, 16), faster(2)),
    Case(
        "sequences, oldest, HTTP (wrk), concurrency 16", Load(SEQUENCE, WRK_BINARY, 16), faster(2)
    ),
    Case(
        "sequences, direct, HTTP (wrk), concurrency 16",
        Load(DIRECT_SEQUENCE, WRK_BINARY, 16),
        faster(2),
    ),
    Case("ensemble of 3, small, HTTP, concurrency 16", Load(ENSEMBLE, HTTP, 16), faster(3)),
    Case("ensemble of 3, 16 MB, shared memory", Load(LARGE_ENSEMBLE, SHM), faster(5)),
    Case("ensemble of 3, 16 MB, HTTP", Load(LARGE_ENSEMBLE, WRK_BINARY), faster(2)),
    Case("JSON of 10,000 numbers, concurrency 4", Load(NUMBERS, JSON, 4), faster(2)),
    Case("JSON of 10,000 strings, concurrency 4", Load(STRINGS, JSON, 4), faster(2)),
    Case("output of 3 MB of numbers, HTTP", Load(NUMBERS_OUT, WRK_BINARY)),
    Case(
        "output of 256,000 strings, HTTP",
        Load(STRINGS_OUT, WRK_BINARY),
        faster(2, Under("relative", 10)),
        relative_to="output of 3 MB of numbers, HTTP",
    ),
    # 3 ms of Python a request. These two check that polling takes no core from a busy model.
    Case("CPU-bound, an instance a core", Load(BUSY_CORES, WRK_BINARY, 2 * CORES), faster(1)),
    Case(
        "CPU-bound, beside 500 small requests a second",
        Load(BUSY_CORES, Beside(WRK_BINARY, SMALL, 1 / 500), 2 * CORES),
        faster(1),
    ),
    Case("MiniLM, one sentence, gRPC", RealModel(MINILM), faster(1), WITH_DIRECT),
    Case("MiniLM, no thread count set, 4 clients", UnsetThreads(), (AtLeast("share", 0.85),)),
    Case(
        "MiniLM, texts of varied length, 64 clients", VariedTexts(64), faster(2, Better("p99", 1))
    ),
    Case("overload, twice the capacity, timely answers", Overload(2), (AtLeast("share", 0.8),)),
    Case("image pipeline, one JPEG, gRPC", RealModel(IMAGE_PIPELINE), faster(1), WITH_DIRECT),
    Case("plain predict, against mosec", SMALL_PREDICT, faster(2), ("stubd", "mosec")),
    Case("plain predict, against LitServe", SMALL_PREDICT, faster(5), ("stubd", "litserve")),
    Case(
        "plain predict, against a classic model's JSON", SMALL_PREDICT, faster(0.67), WITH_TENSORS
    ),
    Case(
        "/v1/embeddings, MiniLM, against binary tensors",
        embeddings("minilm", 8, binary=True),
        faster(1),
        WITH_TENSORS,
    ),
    Case(
        "/v1/embeddings, no work, against JSON tensors",
        embeddings("vectors", 16, binary=False),
        faster(1),
        WITH_TENSORS,
    ),
    Case(
        "/v1/embeddings, no work, against binary tensors",
        embeddings("vectors", 16, binary=True),
        faster(1),
        WITH_TENSORS,
    ),
    Case(
        FRONT_ENDS_SMALL,
        Load(VARIED, VARIED_BINARY, 64, two_front_ends),
        (Better("first_cpu", 3),),
        WITH_ONE_PROCESS,
    ),
    Case(
        "2 front ends, varied, JSON, against none",
        Load(VARIED, VARIED_JSON, 64, two_front_ends),
        (Better("first_cpu", 4),),
        WITH_ONE_PROCESS,
    ),
    Case(
        "2 front ends, 600 KB, against none",
        Load(MEDIUM, WRK_BINARY, 64, two_front_ends),
        (Under("relative_first_cpu", 2),),
        WITH_ONE_PROCESS,
        relative_to=FRONT_ENDS_SMALL,
    ),
    Case(FRONT_ENDS_FEW, Load(VARIED, VARIED_BINARY, 4, two_front_ends), (), WITH_ONE_PROCESS),
    Case(
        "2 front ends, 600 KB, concurrency 4, against none",
        Load(MEDIUM, WRK_BINARY, 4, two_front_ends),
        (Under("relative_first_cpu", 2),),
        WITH_ONE_PROCESS,
        relative_to=FRONT_ENDS_FEW,
    ),
    Case(
        "2 front ends, ensemble of 3, against none",
        Load(ENSEMBLE, WRK_BINARY, 64, two_front_ends),
        (),
        WITH_ONE_PROCESS,
    ),
    Case("Python API, small", PythonApi(SMALL), (), ("stubd",)),
    Case("Python API, 16 MB", PythonApi(LARGE), (), ("stubd",)),
    # In these, stubd's figure is that of the two servers together, and Triton's is its own alone.
    Case("sidecar, stubd in front, small", Load(SMALL, GRPC, 1, stubd_in_front), (HALF_MORE,)),
    Case("sidecar, stubd in front, 16 MB", Load(LARGE, GRPC, 1, stubd_in_front)),
    Case("sidecar, Triton in front, small", Load(SMALL, GRPC, 1, triton_in_front)),
    Case("sidecar, Triton in front, 16 MB", Load(LARGE, GRPC, 1, triton_in_front)),
    Case(BLS_BY_WIRE, Load(LARGE_BLS, SHM, 1, callees_in_triton(shm=False)), (), ("stubd",)),
    Case(
        "sidecar, 4 BLS calls of 16 MB, shared memory",
        Load(LARGE_BLS, SHM, 1, callees_in_triton(shm=True)),
        (Under("relative", 1 / 3),),
        ("stubd",),
        relative_to=BLS_BY_WIRE,
    ),
    Case("start to ready, 1 model", Start(ONE_MODEL), (Better("time", 2),)),
    Case("start to ready, 20 models", Start(TWENTY_MODELS), (Better("time", 2),)),
    Case("PSS, 20 models", AtRest(TWENTY_MODELS, memory), (Better("memory", 2),)),
    Case("idle, 20 instances", AtRest(TWENTY_INSTANCES, idle_cpu), (Under("idle_cpu", 0.01),)),
    Case("kill to answer, no spare", Recovery(), (Under("time", 0.3),), ("stubd",)),
    Case("kill to answer, one spare", Recovery(ONE_SPARE), (Under("time", 0.02),), ("stubd",)),
    Case("shared weights, PSS of 4 instances of 1 GiB", SharedWeights(4), (Under("growth", 1.1),)),
    Case("shared weights, kill to answer", SharedRecovery(), (Under("time", 0.2),), ("stubd",)),
    Case("on demand, PSS of 30 torch models", ManyModels(30), (Under("memory", 1000 << 20),)),
    Case("on demand, first request, less initialize", ColdRequest(), (Under("time", 0.2),)),
    Case("scaling, from 1 instance to 4", ScaleUp(4), (Under("time", 5),), ("stubd",)),
)
# The README's chart: one case of each kind, whether stubd gains much or little.
CHARTED = (
    "varied, HTTP, concurrency 64",
    "varied, JSON, concurrency 64",
    "varied, gRPC, concurrency 64",
    "varied, HTTP, concurrency 1",
    "600 KB, gRPC (light client)",
    "dynamic batching, gRPC, concurrency 16",
    "ensemble of 3, small, HTTP, concurrency 16",
    "MiniLM, one sentence, gRPC",
    "MiniLM, texts of varied length, 64 clients",
    "start to ready, 1 model",
)


def select(
    substrings: Sequence[str], servers: Sequence[str], cases: Sequence[Case] = CASES
) -> list[Case]:
    """The cases that match any substring and run on any of the servers, with their references."""
    matching = [
        case
        for case in cases
        if any(part.lower() in case.name.lower() for part in substrings or [""])
        and set(case.servers) & set(servers)
    ]
    names = {name for case in matching for name in (case.name, case.relative_to)}
    return [case for case in cases if case.name in names]
