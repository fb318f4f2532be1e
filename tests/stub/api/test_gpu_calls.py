"""GPU tensors between a caller and its callees, and the five promises."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.gpu import (
    ADD_ONE,
    DESCRIBE,
    MIB,
    TAKES_DEVICE,
    TO_GPU,
    calls,
    gpu_cases,
    gpu_model,
    on_stand_in,
    pool,
    run,
    wait_for_empty_pool,
)
from tests.support.inside import DECOUPLED
from tests.support.models import model
from tests.support.waiting import wait_until

CASES = """
    import gc, threading

    def described(name, array):
        return json.loads(got(calling(name, IN=array).exec())[0])

    def round_trip(request):
        return [seen(output(calling("add_one", IN=ones(count)).exec())) for count in (1, N, 0)]

    def one_round_trip(request):
        return seen(output(calling("add_one", IN=ones()).exec()))

    def places(request):
        return [described(name, ones(count)) for name in ("on_gpu", "on_cpu") for count in (3, N)]

    def as_numpy(request):
        try:
            pb_utils.Tensor.from_dlpack("X", ones()).as_numpy()
        except pb_utils.TritonModelException as error:
            return str(error)

    def protocol(request):
        made = output(calling("add_one", IN=cupy.asarray(np.ones((2, 3), np.int64))).exec())
        arrays = cupy.from_dlpack(made), cupy.from_dlpack(made.to_dlpack())
        return [made.__dlpack_device__(), repr(made), *(each.get().tolist() for each in arrays)]

    def preferring(kind, device, name, array):
        options = {"preferred_memory": pb_utils.PreferredMemory(kind, device)}
        made = output(calling(name, options, IN=array).exec())
        return made.__dlpack_device__()

    def preferences(request):
        cpu, gpu = pb_utils.TRITONSERVER_MEMORY_CPU, pb_utils.TRITONSERVER_MEMORY_GPU
        return [
            preferring(cpu, 0, "add_one", ones()),
            preferring(gpu, 0, "echo", np.ones(3)),
            preferring(gpu, 99, "echo", np.ones(3)),
        ]

    def other_device(request):
        with cupy.cuda.Device(1):
            array = ones()
        made = output(calling("forward", IN=array).exec())
        moved = preferring(pb_utils.TRITONSERVER_MEMORY_GPU, 0, "forward", array)
        return [made.__dlpack_device__(), moved, cupy.cuda.runtime.getDevice()]

    def private(request):
        mine = pb_utils.empty(N, np.float32, device=0)
        return [seen(output(calling("add_one", IN=mine).exec())), seen(mine)]

    def keeping(request):
        for value in 1, 5, 9:
            array = cupy.asarray(np.full(N, value, np.float32))
            last = output(calling("keep", IN=array).exec())
            cupy.from_dlpack(last).fill(-1)
        return json.loads(got(calling("keep").exec())[0])

    def streamed(request):
        responses = list(calling("reuse").exec(decoupled=True))
        return [seen(output(each)) for each in responses if each.output_tensors()]

    def own_stream(request):
        with cupy.cuda.Stream(non_blocking=True):
            array = ones()
            array += 10
            return seen(output(calling("on_own_stream", IN=array).exec()))

    def across_streams(request):
        with cupy.cuda.Stream(non_blocking=True):
            made = pb_utils.Tensor.from_dlpack("X", ones())
        return seen(made)

    def late_kernel(request):
        given_back = calling("scribble", IN=ones()).exec()
        assert not given_back.has_error()
        blocks = [pb_utils.empty(N, np.float32, device=0) for _ in range(4)]
        calling("scribble").exec()
        return [seen(each) for each in blocks]

    def fresh(request):
        for _ in range(3):
            block = pb_utils.empty((2, N), np.float32, device=0)
            found = seen(block)
            cupy.from_dlpack(block).fill(7)
            del block
        return found

    def born_in_pool(request):
        return seen(output(calling("fill").exec()))

    def pieces(request):
        response = calling("cut", IN=cupy.asarray(np.arange(256, dtype=np.float32))).exec()
        arrays = [cupy.from_dlpack(output(response, name)) for name in "ABC"]
        arrays[0].fill(-1)
        return [[each.data.ptr % 256, *each.get()[[0, -1]].tolist()] for each in arrays]

    def awaited(request):
        async def both():
            made = [calling("add_one", IN=ones()).async_exec() for _ in range(2)]
            return [seen(output(each)) for each in await asyncio.gather(*made)]
        return asyncio.run(both())

    def capture_while_collecting():
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            stream.begin_capture()
            kept.clear()
            gc.collect()
            if threading.current_thread() is not threading.main_thread():
                hold("capture")
            stream.end_capture()
        mark("captured")

    def keep_in_a_cycle():
        kept.append([cupy.from_dlpack(pb_utils.empty(N, np.float32, device=0))])
        kept[0].append(kept[0])

    def dropped_in_capture(request):
        keep_in_a_cycle()
        capture_while_collecting()
        return "captured"

    def keep_for_capture(request):
        keep_in_a_cycle()

    def capture_in_background(request):
        threading.Thread(target=capture_while_collecting).start()

    def nothing(request):
        return None

    def many_calls(request):
        for _ in range(8):
            seen(output(calling("to_gpu", IN=np.ones(N, np.float32)).exec()))
        calling("echo", IN=np.ones(1)).exec()
        hold("many_calls")

    def forked(request):
        mine = pb_utils.empty(N, np.float32, device=0)
        if not (child := os.fork()):
            response = calling("add_one", IN=mine).exec()
            mark("forked", response.error().message())
            del mine
            os._exit(0)
        os.waitpid(child, 0)
        return seen(mine)
"""
MODELS = {
    "cases": gpu_cases(CASES),
    "add_one": ADD_ONE,
    "to_gpu": TO_GPU,
    "echo": model(config="instance_group { kind: KIND_CPU }"),
    "on_gpu": gpu_model(DESCRIBE),
    "on_cpu": gpu_model(DESCRIBE, ""),
    "forward": gpu_model("""
        def respond(request):
            mark("forward", os.getpid())
            return reply(OUT=tensor(request))
    """),
    "keep": gpu_model("""
        def respond(request):
            if not request.inputs():
                found = [np.unique(kept.pop(0).get()).tolist() for _ in range(3)]
                return answer(OUT=[json.dumps(found).encode()])
            array = cupy.from_dlpack(tensor(request))
            kept.append(array[5:])
            return reply(OUT=array)
    """),
    "reuse": gpu_model(
        """
        class TritonPythonModel:
            def execute(self, requests):
                sender, buffer = requests[0].get_response_sender(), ones()
                for _ in range(3):
                    sender.send(reply(OUT=buffer))
                    buffer += 1
                sender.send(flags=FINAL)
        """,
        TAKES_DEVICE + DECOUPLED,
    ),
    "on_own_stream": gpu_model("""
        def respond(request):
            with cupy.cuda.Stream(non_blocking=True):
                array = cupy.from_dlpack(tensor(request))
                array += 100
                return reply(OUT=array)
    """),
    "scribble": gpu_model("""
        def respond(request):
            if request.inputs():
                with cupy.cuda.Stream(non_blocking=True):
                    cupy.from_dlpack(tensor(request)).fill(666)
            else:
                cupy.cuda.runtime.deviceSynchronize()
            return answer(OUT=[0])
    """),
    "fill": gpu_model("""
        def respond(request):
            made = pb_utils.empty(N, np.float32, device=0)
            cupy.from_dlpack(made).fill(4)
            return reply(OUT=made)
    """),
    "cut": gpu_model("""
        def respond(request):
            array = cupy.from_dlpack(tensor(request))
            return reply(A=array[:128], B=array[64:128], C=array[129:])
    """),
}


@pytest.fixture(scope="module")
def server(serve_gpu_for_module):
    return serve_gpu_for_module(MODELS)


@pytest.fixture(autouse=True)
def nothing_leaks(server):
    yield
    wait_for_empty_pool(server)


def copies_during(server, case):
    kinds = "device_copy", "download", "upload"
    before = [len(calls(server, kind)) for kind in kinds]
    result = run(server, case)
    made = {kind: calls(server, kind)[count:] for kind, count in zip(kinds, before, strict=True)}
    return result, {kind: list(map(int, sizes)) for kind, sizes in made.items() if sizes}


def test_a_tensor_of_any_size_goes_to_a_callee_and_back_on_the_device(server):
    assert run(server, "round_trip") == [["gpu", 2], ["gpu", 2], ["gpu"]]


@on_stand_in
def test_a_round_trip_costs_one_copy_into_the_pool(server):
    assert copies_during(server, "one_round_trip") == (["gpu", 2], {"device_copy": [MIB]})


@on_stand_in
def test_a_tensor_allocated_in_the_pool_is_never_copied(server):
    assert copies_during(server, "born_in_pool") == (["gpu", 4], {})


def test_a_model_gets_device_inputs_only_if_its_config_asks(server):
    assert run(server, "places") == [["gpu", 1], ["gpu", 1], ["cpu", 1], ["cpu", 1]]


@pytest.mark.parametrize("count", [0, 3, 5 * MIB // 2])
def test_a_client_gets_a_gpu_output_as_any_other(server, protocol, count):
    values = np.arange(count, dtype=np.float32)
    assert np.array_equal(server.infer("to_gpu", protocol, IN=values)["OUT"], values)


def test_as_numpy_refuses_in_tritons_words_and_says_what_to_call(server):
    message = run(server, "as_numpy")
    assert message.startswith("Tensor is stored in GPU and cannot be converted to NumPy.")
    assert "torch.from_dlpack(tensor).cpu()" in message


def test_both_forms_of_dlpack_keep_device_type_and_shape(server):
    rows = [[2, 2, 2]] * 2
    assert run(server, "protocol") == [[2, 0], "Tensor('OUT', INT64[2, 3], on GPU 0)", rows, rows]


def test_preferred_memory_is_followed_where_it_can_be(server):
    assert run(server, "preferences") == [[1, 0], [2, 0], [1, 0]]


@on_stand_in
def test_a_tensor_stays_on_its_gpu_and_the_models_current_device_stays_too(server):
    assert run(server, "other_device") == [[2, 1], [2, 0], 0]


@on_stand_in
def test_a_model_that_only_passes_a_tensor_on_makes_no_cuda_call(server):
    run(server, "other_device")
    assert calls(server, "context", int(server.marks("forward")[0])) == []


def test_an_input_is_private(server):
    assert run(server, "private") == [["gpu", 1], ["gpu", 0]]


def test_an_input_that_the_model_keeps_a_view_of_stays_as_it_was(server):
    assert run(server, "keeping") == [[1], [5], [9]]


def test_what_is_sent_is_the_value_at_the_time_of_sending(server):
    assert run(server, "streamed") == [["gpu", 1], ["gpu", 2], ["gpu", 3]]


def test_work_on_a_models_own_stream_is_over_before_a_tensor_leaves(server):
    assert run(server, "own_stream") == ["gpu", 111]


def test_an_exported_tensor_is_ready_for_another_stream(server):
    assert run(server, "across_streams") == ["gpu", 1]


def test_a_block_is_not_reused_while_a_kernel_may_still_write_to_it(server):
    assert run(server, "late_kernel") == [["gpu", 0]] * 4


def test_a_new_block_holds_nothing_of_its_last_user(server):
    assert run(server, "fresh") == ["gpu", 0]


def test_pieces_of_one_block_arrive_aligned_and_apart(server):
    assert run(server, "pieces") == [[0, -1, -1], [0, 64, 127], [0, 129, 255]]


def test_awaited_calls_carry_gpu_tensors(server):
    assert run(server, "awaited") == [["gpu", 2]] * 2


def test_a_block_that_is_dropped_during_a_capture_leaves_it_intact(server):
    assert run(server, "dropped_in_capture") == "captured"


def test_a_threads_capture_survives_its_dropped_block_while_the_stub_goes_on(server):
    before = len(server.marks("captured"))
    run(server, "keep_for_capture")
    run(server, "capture_in_background")
    server.wait_at_gate("capture")
    run(server, "nothing")
    assert pool(server) == MIB
    server.open_gate("capture")
    wait_until(lambda: len(server.marks("captured")) > before, "the capture to end")


def test_a_long_execute_releases_what_it_drops_with_each_call(server):
    with ThreadPoolExecutor() as threads:
        done = threads.submit(run, server, "many_calls")
        server.wait_at_gate("many_calls")
        try:
            wait_for_empty_pool(server)
        finally:
            server.open_gate("many_calls")
        done.result()


def test_a_forked_worker_is_refused_the_gpu_and_harms_nothing(server):
    assert run(server, "forked") == ["gpu", 0]
    (message,) = server.marks("forked")
    assert "cannot send tensor 'IN'" in message
