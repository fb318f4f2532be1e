import shlex
import shutil
from contextlib import suppress

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.commands import run_stubd, stubd
from tests.support.models import model, write_models
from tests.support.waiting import wait_until


def saying(number, initialize="pass"):
    return model(f"""
        class TritonPythonModel:
            def initialize(self, args):
                {initialize}

            def execute(self, requests):
                return [answer(OUT=[{number}]) for _ in requests]
    """)


def wait_for_answer(server, name, number):
    def has_answered():
        with suppress(InferenceServerException):
            return server.infer(name, IN=[0])["OUT"] == [number]

    wait_until(has_answered, f"'{name}' to answer {number}")


def test_each_edit_goes_live(serve):
    server = serve({"m": saying(0)}, "--watch")
    for number in 1, 2, 3:
        write_models(server.repository, {"m": saying(number)})
        wait_for_answer(server, "m", number)


def test_a_broken_edit_shows_its_traceback_while_the_old_code_serves(serve):
    server = serve({"m": saying(1)}, "--watch")
    write_models(server.repository, {"m": saying(2, "1 / 0")})
    server.wait_for_log("goes on serving")
    assert "Traceback" in server.log and "in initialize" in server.log

    result = stubd(server, "infer", "m", "IN=0")
    assert result.stdout == "OUT INT64 [1] [1]\n"
    assert "older code is serving" in result.stderr and "ZeroDivisionError" in result.stderr


def test_a_model_that_is_broken_at_the_start_can_be_mended(serve):
    server = serve({"m": saying(1, "1 / 0")}, "--watch")
    assert "ZeroDivisionError" in stubd(server, "infer", "m").stderr
    write_models(server.repository, {"m": saying(2)})
    wait_for_answer(server, "m", 2)


def test_a_slow_load_holds_up_no_other_model_and_loses_no_edit(serve):
    server = serve({"slow": saying(1), "quick": saying(1)}, "--watch")
    write_models(server.repository, {"slow": saying(2, "hold('load')")})
    server.wait_at_gate("load")
    write_models(server.repository, {"slow": saying(3), "quick": saying(2)})
    wait_for_answer(server, "quick", 2)
    server.open_gate("load")
    wait_for_answer(server, "slow", 3)


def test_a_removed_model_is_unloaded(serve):
    server = serve({"m": saying(1)}, "--watch")
    shutil.rmtree(server.repository / "m")
    server.wait_for_log("stopped 'm'")
    assert not server.is_ready("m")


def test_new_models_answer_the_command_that_new_prints(serve):
    server = serve({}, "--watch")
    expected = {
        "plain": ([], "OUTPUT FP32 [1,3] [[2.0, 4.0, 6.0]]\n"),
        "talker": (["--streaming"], "WORD BYTES [1] ['hello']\nWORD BYTES [1] ['there']\n"),
    }
    for name, (flags, output) in expected.items():
        written = run_stubd("new", name, "--into", server.repository, *flags)
        server.wait_for_log(f"loaded '{name}'")
        words = shlex.split(written.stdout.splitlines()[-1])
        assert stubd(server, *words[1:]).stdout == output
    assert sorted(path.name for path in server.repository.iterdir()) == list(expected)


def test_watch_refuses_explicit_mode(tmp_path):
    result = run_stubd("serve", tmp_path, "--watch", "--model-control-mode=explicit")
    assert result.returncode == 2 and "--watch loads every model" in result.stderr


def wait_for_a_later_poll(server, number):
    write_models(server.repository, {"other": saying(number)})
    wait_for_answer(server, "other", number)


@pytest.mark.parametrize("name", ["'log.txt'", "f'{time.time_ns()}.log'", "'generated.py'"])
def test_a_model_that_writes_to_its_folder_at_each_load_is_not_reloaded_for_ever(serve, name):
    write = f"Path(__file__).with_name({name}).write_text('1'); mark('loads')"
    server = serve({"m": saying(1, write)}, "--watch")
    server.wait_for_log("'m' writes to its own folder")
    loads = len(server.marks("loads"))
    for number in 1, 2, 3:
        wait_for_a_later_poll(server, number)
    assert len(server.marks("loads")) == loads
    write_models(server.repository, {"m": saying(2, write)})
    wait_for_answer(server, "m", 2)


def test_a_model_that_writes_to_its_folder_in_finalize_is_not_reloaded_for_ever(serve):
    hook = "pass\n            def finalize(self): Path(__file__).with_name('log').write_text('1')"
    server = serve({"m": saying(1, hook)}, "--watch")
    write_models(server.repository, {"m": saying(2, hook)})
    server.wait_for_log("'m' writes to its own folder")


def test_code_that_is_edited_during_each_of_several_loads_goes_live(serve):
    server = serve({"m": saying(0)}, "--watch")
    write_models(server.repository, {"m": saying(1, "hold('load1')")})
    for number in 1, 2, 3:
        server.wait_at_gate(f"load{number}")
        write_models(server.repository, {"m": saying(number + 1, f"hold('load{number + 1}')")})
        server.open_gate(f"load{number}")
    server.open_gate("load4")
    wait_for_answer(server, "m", 4)
