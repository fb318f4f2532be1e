"""A forked child sees large tensors as they were at the fork, as it does any other memory."""

from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest

from stubd_shm.allocator import Allocator
from stubd_shm.heap import Heap
from stubd_stub.transfer import Transfer
from tests.support.inside import cases, run
from tests.support.models import model
from tests.support.waiting import wait_until

CODE = """
    import multiprocessing, subprocess

    FORK = multiprocessing.get_context("fork")

    def watch(*arrays):
        \"\"\"Forks. Gives a function that asks the child which values the arrays hold.\"\"\"
        ours, theirs = FORK.Pipe()

        def report():
            theirs.recv()
            theirs.send([np.unique(array).tolist() for array in arrays])

        FORK.Process(target=report, daemon=True).start()
        return lambda: ours.send(None) or ours.recv()

    def overwrite_after_fork(array):
        look = watch(array)
        array[:] = 9
        return answer(OUT=array, SEEN=look()[0])

    def an_input(request):
        return overwrite_after_fork(given(request))

    def a_result(request):
        return overwrite_after_fork(got(asking("echo", IN=given(request)).exec()))

    def an_empty_array(request):
        array = pb_utils.empty(given(request).shape, given(request).dtype)
        array[:] = given(request)
        return overwrite_after_fork(array)

    def fork_twice(request):
        arrays, looks = (given(request), given(request, "NEXT")), []
        for value in 8, 9:
            looks.append(watch(*arrays))
            for array in arrays:
                array[:] = value
        return [look() for look in looks]

    def pass_on(request):
        global later
        later = watch(given(request))
        return answer(OUT=given(request))

    def look_now(request):
        return later()

    def overwrite(request):
        given(request)[:] = -1
        return answer(OUT=given(request))

    def daemonize(request):
        array = given(request)
        if not os.fork():
            os.closerange(3, 1000)
            hold("daemon")
            mark("daemon saw", np.unique(array))
            os._exit(0)

    def is_shared(array):
        pointer = array.__array_interface__["data"][0]
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= pointer < end:
                return line.split()[1] == "rw-s"

    def run_programs(request):
        array = given(request)
        subprocess.run(["true"])
        subprocess.run(["true"], preexec_fn=lambda: array.fill(0))
        return [is_shared(array), np.unique(array).tolist()]
"""
PIPELINE = """
    platform: "ensemble"
    input { name: "CASE" data_type: TYPE_STRING dims: [1] }
    input { name: "THEN" data_type: TYPE_STRING dims: [1] }
    input { name: "IN" data_type: TYPE_INT64 dims: [-1] }
    output { name: "OUT" data_type: TYPE_INT64 dims: [-1] }
    ensemble_scheduling {
      step {
        model_name: "m" model_version: -1
        input_map { key: "CASE" value: "CASE" } input_map { key: "IN" value: "IN" }
        output_map { key: "OUT" value: "between" }
      }
      step {
        model_name: "other" model_version: -1
        input_map { key: "CASE" value: "THEN" } input_map { key: "IN" value: "between" }
        output_map { key: "OUT" value: "OUT" }
      }
    }
"""
SEVENS = np.full(200_002, 7)


@pytest.fixture(scope="module")
def server(serve_for_module):
    pipeline = {"config.pbtxt": PIPELINE, "1/empty": ""}
    return serve_for_module(
        {"m": cases(CODE), "other": cases(CODE), "echo": model(), "pipeline": pipeline}
    )


@pytest.mark.parametrize("array", ["an_input", "a_result", "an_empty_array"])
def test_a_write_after_the_fork_reaches_the_client_and_not_the_child(server, protocol, array):
    outputs = run(server, "m", array, protocol, IN=SEVENS)
    assert outputs["SEEN"].tolist() == [7]
    assert np.unique(outputs["OUT"]).tolist() == [9]


def test_each_fork_has_its_own_view_of_two_inputs_that_share_a_page(server):
    seen = run(server, "m", "fork_twice", "http", IN=SEVENS, NEXT=SEVENS - 1)
    assert seen == [[[7], [6]], [[8], [8]]]


def test_a_child_does_not_see_what_the_next_model_writes(server):
    then = np.array(["overwrite"], object)
    outputs = run(server, "pipeline", "pass_on", IN=SEVENS, THEN=then)
    assert np.unique(outputs["OUT"]).tolist() == [-1]
    assert run(server, "m", "look_now") == [[7]]


def test_a_child_that_closes_its_descriptors_does_not_see_later_requests(server):
    run(server, "m", "daemonize", IN=SEVENS)
    server.wait_at_gate("daemon")
    for _ in range(5):
        assert np.unique(run(server, "m", "overwrite", IN=SEVENS)["OUT"]).tolist() == [-1]
    server.open_gate("daemon")
    assert wait_until(lambda: server.marks("daemon saw"), "the child") == ["[7]"]


def test_starting_a_program_copies_no_input(server):
    assert run(server, "m", "run_programs", IN=SEVENS) == [True, [7]]


def test_a_block_that_dies_as_another_thread_forks_is_released_once():
    with closing(Heap.create()) as heap:
        link, lent = Mock(handlers={}), Allocator(heap, zone=0).allocate(1 << 20)
        transfer = Transfer(link, heap, zone=1, ask=Mock())
        link.post.side_effect = lambda _: transfer.leave_heap()  # posting lets other threads run
        transfer.receive([("IN", "UINT8", lent.shape, (lent.address, lent.size))])
        assert link.post.call_count == 1
