"""`stack` onto a GPU and `split` from one, in a model with neither CuPy nor PyTorch."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.gpu import (
    MIB,
    calls,
    gpu_cases,
    gpu_model,
    on_stand_in,
    run,
    wait_for_empty_pool,
)
from tests.support.models import model

CASES = """
    def batch(*values):
        return [calling("nobody", IN=each) for each in values]

    def rows(*shape, start=0):
        return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)

    def stacked(*values, **options):
        made = pb_utils.stack(batch(*values), "IN", device=0, **options)
        assert not made.is_cpu()
        return cupy.from_dlpack(made).get()

    def mixed(request):
        parts = [rows(1, 2), cupy.asarray(rows(2, 2, start=2)), rows(0, 2), rows(1, 2, start=6)]
        return [stacked(*parts).tolist(), pb_utils.stack(batch(*parts), "IN").tolist()]

    def ragged(request):
        return stacked(rows(1, 1), cupy.asarray(rows(1, 3)), pad=-1).tolist()

    def larger_than_the_pinned_buffer(request):
        parts = [rows(1, 3 * N + 5, start=index) for index in range(7)]
        return bool(np.array_equal(stacked(*parts), np.concatenate(parts)))

    def many_small(request):
        return stacked(*[rows(1, 4)] * 32).shape

    def kept_and_dropped(request):
        first = cupy.from_dlpack(pb_utils.stack(batch(rows(1, 2)), "IN", device=0))
        with cupy.cuda.Stream(non_blocking=True):
            cupy.from_dlpack(pb_utils.stack(batch(rows(1, 2)), "IN", device=0)).fill(666)
        later = stacked(rows(1, 2, start=5))
        return [first.get().tolist(), later.tolist()]

    def split_for_clients(request):
        requests = batch(rows(1, 2), rows(2, 3))
        outputs = {"OUT": cupy.asarray(rows(3, 2)), "CUT": cupy.asarray(rows(3, 3))}
        responses = pb_utils.split(requests, outputs, unpad={"CUT": "IN"})
        return [[got(each, name).tolist() for each in responses] for name in outputs]

    def split_for_models(request):
        async def together():
            made = [calling("pairs", IN=rows(count, 1, start=count)) for count in (1, 2)]
            return await asyncio.gather(*(each.async_exec() for each in made))
        return [seen(output(each)) for each in asyncio.run(together())]

    def bare(request):
        return seen(output(calling("bare", IN=ones(3)).exec()))

    def text(request):
        pb_utils.stack([asking("nobody", IN=np.array([b"a"], object))], "IN", device=0)

    def no_such_gpu(request):
        pb_utils.stack(batch(rows(1, 1)), "IN", device=1 << 32)

    def wrong_rows(request):
        pb_utils.split(batch(rows(1, 1)), {"OUT": ones(2)})
"""
PASS_ON = """
    class TritonPythonModel:
        def execute(self, requests):
            return pb_utils.split(requests, {"OUT": pb_utils.stack(requests, "IN", device=0)})
"""
PAIRS = """
    max_batch_size: 3
    dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 60000000 }
    input { name: "IN" data_type: TYPE_FP32 dims: [1] }
    output { name: "OUT" data_type: TYPE_FP32 dims: [1] }
"""
NO_CUPY = 'sys.modules["cupy"] = None\nif True:'


@pytest.fixture(scope="module")
def server(serve_gpu_for_module):
    bare = model(NO_CUPY + PASS_ON, gpu_model("")["config.pbtxt"])
    models = {"cases": gpu_cases(CASES), "pairs": gpu_model(PASS_ON, PAIRS), "bare": bare}
    return serve_gpu_for_module(models)


def made_by(server, case, kind):
    before = len(calls(server, kind))
    run(server, case)
    return list(map(int, calls(server, kind)[before:]))


def test_rows_from_the_host_and_the_gpu_are_joined_in_order_on_either(server):
    assert run(server, "mixed") == [[[0, 1], [2, 3], [4, 5], [6, 7]]] * 2


def test_rows_are_padded_on_their_way_to_the_gpu(server):
    assert run(server, "ragged") == [[0, -1, -1], [0, 1, 2]]


def test_a_batch_may_be_larger_than_the_pinned_buffer(server):
    assert run(server, "larger_than_the_pinned_buffer")


@on_stand_in
def test_small_rows_share_one_transfer_and_the_next_batch_reuses_the_memory(server):
    assert made_by(server, "many_small", "upload") == [32 * 16]
    assert made_by(server, "many_small", "malloc") == []


def test_a_batch_is_neither_overwritten_while_kept_nor_by_late_work_on_a_dropped_one(server):
    assert run(server, "kept_and_dropped") == [[[0, 1]], [[5, 6]]]


def test_outputs_for_clients_are_split_and_unpadded_on_the_host(server):
    whole, cut = run(server, "split_for_clients")
    assert whole == [[[0, 1]], [[2, 3], [4, 5]]]
    assert cut == [[[0, 1]], [[3, 4, 5], [6, 7, 8]]]


@on_stand_in
def test_an_output_for_clients_is_downloaded_once_for_the_batch(server):
    assert made_by(server, "split_for_clients", "download") == [24, 36]


def test_outputs_for_other_models_stay_on_the_gpu(server):
    assert run(server, "split_for_models") == [["gpu", 1], ["gpu", 2, 3]]
    wait_for_empty_pool(server)


@on_stand_in
def test_the_rows_of_a_batch_enter_the_pool_together_and_are_not_copied_again(server):
    assert made_by(server, "split_for_models", "device_copy") == [4, 8]


def test_a_model_without_cupy_takes_and_gives_gpu_tensors(server):
    assert run(server, "bare") == ["gpu", 1]
    values = np.arange(MIB, dtype=np.int16).reshape(2, -1)
    assert np.array_equal(server.infer("bare", IN=values)["OUT"], values)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("text", "'IN' is BYTES, which cannot be on a GPU"),
        ("no_such_gpu", "GPU 4294967296: this process sees"),
        ("wrong_rows", r"output 'OUT' of shape \[2\]: the requests have 1 rows"),
    ],
)
def test_a_mistake_is_named(server, case, message):
    with pytest.raises(InferenceServerException, match=message):
        run(server, case)
