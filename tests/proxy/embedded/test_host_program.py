"""What a server does to the program around it. Each test has a program of its own."""

import sys
from pathlib import Path

import psutil
import pytest

from tests.support.embedded import MIRROR, WAITER, Scratch, run_program
from tests.support.models import model, parameter, write_models
from tests.support.server import is_alive
from tests.support.waiting import wait_until


@pytest.fixture
def folder(tmp_path):
    write_models(tmp_path / "models", {"mirror": MIRROR, "waiter": WAITER})
    Scratch(tmp_path).open_gate("open")
    return tmp_path


def wait_for_end(pid):
    wait_until(lambda: not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid)), "its end")


def test_importing_stubd_or_its_pytest_plugin_imports_nothing_else(tmp_path):
    run_program(
        tmp_path,
        """
        import sys
        before = set(sys.modules)
        import stubd
        assert set(sys.modules) - before == {"stubd"}
        import pytest
        before = set(sys.modules)
        import stubd.pytest_plugin
        assert set(sys.modules) - before == {"stubd.pytest_plugin"}
        """,
    )


def test_the_programs_signals_logging_collector_and_loop_stay_its_own(folder):
    # Entering another environment runs programs, which is where an event loop takes SIGCHLD.
    config = parameter("EXECUTION_ENV_PATH", sys.prefix)
    write_models(folder / "models", {"elsewhere": model(config=config)})
    run_program(
        folder,
        """
        import asyncio, ctypes, gc, logging, os, signal, sys
        import stubd

        def state():
            subreaper = ctypes.c_int()
            ctypes.CDLL(None).prctl(37, ctypes.byref(subreaper), 0, 0, 0)
            loggers = [logging.getLogger(name) for name in ("", "asyncio", "stubd")]
            return (
                [signal.getsignal(each) for each in sorted(signal.valid_signals())],
                signal.pthread_sigmask(signal.SIG_BLOCK, []),
                signal.set_wakeup_fd(-1),
                [(each.level, each.propagate, list(each.handlers)) for each in loggers],
                (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
                asyncio.get_event_loop_policy(),
                (os.getcwd(), dict(os.environ), sys.getswitchinterval(), subreaper.value),
            )

        heard = []
        signal.signal(signal.SIGCHLD, lambda *_: heard.append(1))
        before = state()
        with stubd.Server("models", environment_cache="cache") as server:
            server.infer("mirror", {"X": 1})
            assert state() == before, (state(), before)
        assert state() == before
        heard.clear()
        signal.raise_signal(signal.SIGCHLD)
        assert heard
        """,
    )


def test_what_a_model_prints_goes_to_the_programs_logging(embed, caplog):
    with caplog.at_level("INFO", "stubd"):
        embed({"talker": model("print('hello from the model')")}, exit_on_error=False)
        wait_until(lambda: "hello from the model" in caplog.messages, "the line")


def test_a_server_left_open_is_closed_quietly_at_exit(folder):
    done = run_program(
        folder,
        """
        import os, stubd
        server = stubd.Server("models")
        print(os.getpid(), server.infer("waiter", {"IN": "open"})["OUT"])
        """,
    )
    program, stub = done.stdout.split()
    assert done.stderr == ""
    assert Scratch(folder).marks("finalized") == [stub]
    assert not psutil.pid_exists(int(stub))
    assert not list(Path("/dev/shm").glob(f"stubd-segment-{program}-*"))


def test_a_server_that_nothing_refers_to_closes_itself(folder):
    run_program(
        folder,
        """
        import threading, psutil, stubd
        stream = stubd.Server("models").stream("mirror", {"X": 1})
        [thread] = [each for each in threading.enumerate() if each.name == "stubd"]
        assert next(stream)["X"] == 1
        del stream
        thread.join()
        assert not psutil.Process().children()
        """,
    )
    assert Scratch(folder).marks("finalized")


def test_stubs_end_with_a_program_that_skips_its_clean_up(folder):
    done = run_program(
        folder,
        """
        import os, stubd
        server = stubd.Server("models")
        print(server.infer("waiter", {"IN": "open"})["OUT"], flush=True)
        os._exit(0)
        """,
    )
    wait_for_end(int(done.stdout))


CTRL_C = """
        import os, signal, threading, time, psutil, stubd

        def press():
            while not os.path.exists("at-never"):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=press).start()
"""


def test_ctrl_c_cancels_the_call_and_keeps_the_server(folder):
    code = """
        with stubd.Server("models") as server:
            try:
                server.infer("waiter", {"IN": "never"})
            except KeyboardInterrupt:
                server.infer("waiter", {"IN": "open"})
    """
    run_program(folder, CTRL_C + code)
    assert Scratch(folder).marks("cancelled-never") and Scratch(folder).marks("at-open")


def test_ctrl_c_during_the_start_leaves_no_stub(folder):
    write_models(folder / "models", {"slow": model("hold('never')")})
    code = """
        try:
            stubd.Server("models")
        except KeyboardInterrupt:
            print(len(psutil.Process().children()))
    """
    assert run_program(folder, CTRL_C + code).stdout == "0\n"


def test_a_forked_child_is_refused_and_its_exit_spares_the_server(folder):
    done = run_program(
        folder,
        """
        import os, sys, stubd
        with stubd.Server("models") as server:
            if not (child := os.fork()):
                try:
                    server.infer("mirror", {"X": 1})
                except stubd.ServingError as error:
                    print(error)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            assert server.infer("mirror", {"X": 1})["X"] == 1
        """,
    )
    assert "belongs to the parent process" in done.stdout


def test_a_relative_repository_survives_a_change_of_directory(folder):
    run_program(
        folder,
        """
        import os, stubd
        with stubd.Server("models", load_model=[]) as server:
            os.chdir("/")
            server.load("mirror")
        """,
    )
