"""Threads and processes of a model's own, at work while no request is open or after `finalize`."""

import ctypes
import mmap
import os
import time

from tests.support.faults import TWO, ask, faulty
from tests.support.inside import cases, run
from tests.support.models import model
from tests.support.waiting import wait_until

COMPUTES = cases("""
    import ctypes, mmap

    def compute():
        hold("idle")
        with open(SCRATCH / "lock", "r+b") as file:
            lock = ctypes.c_int.from_buffer(mmap.mmap(file.fileno(), 0))
        mark("at-lock", os.getpid())
        ctypes.PyDLL(None).pthread_spin_lock(ctypes.byref(lock))  # keeps the GIL, and a core

    def start(request):
        threading.Thread(target=compute, daemon=True).start()
        return os.getpid()

    def pid(request):
        return os.getpid()
""")

FLUSHES = """
    import atexit, multiprocessing

    def flush(who):
        hold("flush")
        mark("flushed", who)

    class TritonPythonModel:
        def finalize(self):
            atexit.register(mark, "flushed", "atexit")
            child = multiprocessing.get_context("fork").Process(target=flush, args=["process"])
            child.start()
            threading.Thread(target=lambda: (flush("thread"), child.join())).start()
"""


def holds_for(seconds, condition):
    deadline = time.monotonic() + seconds
    wait_until(lambda: not condition() or time.monotonic() > deadline, "the time to pass")
    return condition()


def test_a_thread_in_one_long_native_call_leaves_the_server_ready(serve):
    server = serve({"plain": faulty()})
    stub = ask(server, "plain", "thread,hold:idle,hold_gil:gil")
    server.open_gate("idle")
    wait_until((server.scratch / "gil").exists, "the thread to take the GIL")
    stayed_ready = holds_for(4, server.is_ready)
    os.close(os.open(server.scratch / "gil", os.O_WRONLY))
    assert stayed_ready and ask(server, "plain") == stub


def test_a_stub_that_a_thread_holds_up_gets_work_again_once_it_is_free(serve):
    server = serve({"pair": faulty(TWO)})
    held = ask(server, "pair", "thread,hold:idle,hold_gil:gil")
    server.open_gate("idle")
    server.wait_for_log(f"(pid {held}) is busy outside of execute")
    assert held not in {ask(server, "pair") for _ in range(4)}
    os.close(os.open(server.scratch / "gil", os.O_WRONLY))
    wait_until(lambda: ask(server, "pair") == held, "the stub to work again")


def test_a_thread_that_computes_outlasts_the_time_that_a_hung_stub_gets(serve):
    server = serve({"m": COMPUTES}, "--backend-config=python,stub-timeout-seconds=2")
    stub = run(server, "m", "start")
    (server.scratch / "lock").write_bytes(bytes(4))
    with open(server.scratch / "lock", "r+b") as file:
        lock = ctypes.byref(ctypes.c_int.from_buffer(mmap.mmap(file.fileno(), 0)))
    libc = ctypes.CDLL(None)
    libc.pthread_spin_init(lock, 1)  # shared between processes
    libc.pthread_spin_lock(lock)
    server.open_gate("idle")
    server.wait_at_gate("lock")
    assert holds_for(4, lambda: "health flag" not in server.log)
    libc.pthread_spin_unlock(lock)
    assert run(server, "m", "pid") == stub


def test_a_thread_and_its_process_get_the_whole_exit_timeout_after_finalize(serve):
    server = serve({"m": model(FLUSHES)})
    server.process.terminate()
    server.wait_at_gate("flush", 2)
    assert holds_for(3, lambda: server.process.poll() is None)
    server.open_gate("flush")
    assert server.process.wait(30) == 0
    assert sorted(server.marks("flushed")) == ["atexit", "process", "thread"]
