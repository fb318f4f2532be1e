import json
import math

import pytest

from stubd.base.errors import ServingError
from stubd.cli.tuning.configs import changes_for, write_changes
from stubd.cli.tuning.search import Measurement, Search, Setting
from stubd.config.reading import read_config
from tests.support.commands import run_stubd
from tests.support.manual import runs
from tests.support.models import model, parameter, signature, write_models
from tests.support.scheduling import ensemble

# A batch costs the same whatever its size, and no core, so the most of everything is best.
WAITS = """
class TritonPythonModel:
    def execute(self, requests):
        if given(requests[0]).min() < 0:
            raise ValueError("too low")
        time.sleep(0.05)
        return [answer(OUT=given(request)) for request in requests]
"""
CONFIG = "# Mine.\nmax_batch_size: 4\n" + signature()


@pytest.fixture
def folder(tmp_path):
    write_models(tmp_path, {"scales": model(config=parameter("MAX_INSTANCES", 2))})
    write_models(tmp_path, {"waits": model(WAITS, CONFIG), "whole": ensemble("waits IN OUT")})
    return tmp_path / "waits"


def searched(cost_ms, cores, start, p99_ms=math.inf):
    """The search's best where a batch takes `cost_ms`, the true best rate, and the trials."""

    def measure(setting):
        instances, threads, size = setting
        ms = cost_ms(threads, size) * max(1, instances * threads / cores)
        used = min(instances * threads, cores)
        return Measurement(setting, instances * size, instances * size / ms * 1000, ms, ms, used)

    search = Search(cores, cores, range(1, 65), p99_ms)
    for setting in search.settings(start):
        search.record(setting, [measure(setting)])
    powers = [2**each for each in range(7)]
    grid = [Setting(a, b, c) for a in powers for b in powers for c in powers if a * b <= cores]
    top = max(each.requests_per_second for each in map(measure, grid) if each.p99_ms <= p99_ms)
    return search.best, top, len(search.tried)


@pytest.mark.parametrize("p99_ms", [math.inf, 40])
@pytest.mark.parametrize("cores", [2, 16])
@pytest.mark.parametrize(
    "cost_ms",
    [
        lambda threads, size: 3 + 2 * size / threads**0.7,
        lambda threads, size: 5 + size**1.3 / threads**0.5,  # padding: a middling batch is best
        lambda threads, size: 1 + size,
    ],
)
def test_the_search_comes_near_the_best_of_a_grid_in_few_trials(cost_ms, cores, p99_ms):
    best, top, trials = searched(cost_ms, cores, Setting(1, cores, 1), p99_ms)
    assert best.p99_ms <= p99_ms and best.requests_per_second >= 0.9 * top and trials <= 20


@runs("docs/faster-models.md", shown="Requests/s")
def test_tune_ends_with_the_best_lines_and_writes_them_only_if_asked(folder, tmp_path, shown):
    flags = "--max-instances=2", "--seconds=30"
    result = run_stubd("tune", folder, "--max-instances=1", "--seconds=1", "IN=1,2")
    assert result.returncode == 0, result.stderr
    assert result.stdout.split("\n")[0].split() in map(str.split, shown.splitlines())
    assert "instance_group { count: 1 }" in result.stdout
    assert (folder / "config.pbtxt").read_text() == CONFIG

    (tmp_path / "samples").write_bytes(b'\xef\xbb\xbf{"IN": [1, 2]}\r\n\r\n{"IN": "3,4"}\r\n')
    result = run_stubd(
        "tune", folder, *flags, "--samples", tmp_path / "samples", "--write", "--json"
    )
    found, config = json.loads(result.stdout), read_config(folder)
    assert found["best"]["batch_size"] > 1 and config.HasField("dynamic_batching")
    assert config.instance_group[0].count == found["best"]["instances"]
    assert (folder / "config.pbtxt").read_text() == CONFIG + "\n".join([*found["config"], ""])


def test_a_model_whose_calls_overlap_is_given_enough_clients_to_show_it(tmp_path):
    code = "import asyncio\nasync def predict() -> None: await asyncio.sleep(0.025)"
    write_models(tmp_path, {"awaits": model(code, parameter("MAX_CONCURRENT_EXECUTES", 3))})
    flags = "--max-instances=1", "--seconds=0.1", "--json"
    found = json.loads(run_stubd("tune", tmp_path / "awaits", *flags).stdout)
    assert [each["clients"] for each in found["measurements"][:2]] == [1, 3]


def test_a_limit_that_nothing_meets_exits_1_and_writes_nothing(folder):
    result = run_stubd("tune", folder, "IN=1", "--p99-ms=1", "--seconds=0.1", "--write")
    assert result.returncode == 1 and "no setting has a p99 within 1 ms" in result.stderr
    assert (folder / "config.pbtxt").read_text() == CONFIG


@pytest.mark.parametrize(
    ("name", "word", "complaint"),
    [
        ("waits", "IN=-1", "ValueError: too low"),
        ("whole", "IN=1", "Tune its steps: waits"),
        ("scales", "IN=1", "Take MAX_INSTANCES out"),
    ],
)
def test_what_cannot_be_tuned_is_refused_with_the_cause(folder, name, word, complaint):
    result = run_stubd("tune", folder.parent / name, word)
    assert result.returncode == 2 and complaint in result.stderr


def write(tmp_path, text):
    (path := tmp_path / "config.pbtxt").write_bytes(text.encode())
    written = read_config(tmp_path)
    write_changes(path, written, changes_for(Setting(3, 2, 4), written, written))
    return path.read_bytes().decode()


def test_writing_keeps_comments_line_ends_and_all_that_is_not_tuned(tmp_path):
    kept = [
        '\ufeffname: "instance_group {"  # dynamic_batching {',
        "max_batch_size: 8",
        'parameters { key: "A" value { string_value: "}" } }',
    ]
    old = [
        "instance_group [\r\n  { count: 1 kind: KIND_CPU }\r\n],",
        "dynamic_batching: { preferred_batch_size: [2] max_queue_delay_microseconds: 5 }",
        'parameters { key: "THREADS_PER_INSTANCE" value { string_value: "9" } }',
    ]
    text = "".join(f"{one}\r\n{other}\r\n" for one, other in zip(kept, old, strict=True))
    assert write(tmp_path, text).split("\r\n") == [
        *kept,
        "instance_group { count: 3 kind: KIND_CPU }",
        "dynamic_batching { preferred_batch_size: 4 max_queue_delay_microseconds: 5 }",
        'parameters { key: "THREADS_PER_INSTANCE" value { string_value: "2" } }',
        "",
    ]


def test_a_file_that_cannot_be_edited_safely_is_left_alone(tmp_path):
    text = 'input { name: "IN" dims: [- 1] }'
    with pytest.raises(ServingError, match="by hand"):
        write(tmp_path, text)  # only Triton's parser takes that space
    assert (tmp_path / "config.pbtxt").read_text() == text
