"""What a model prints and logs reaches the server's log at once, tagged, and as text."""

import re

import numpy as np
import pytest

from tests.support.inside import cases, run, streaming

CODE = """
    import logging, subprocess, warnings

    def say(request):
        way, text = (each.decode() for each in given(request))
        {
            "print": print,
            "unfinished": lambda text: print(text, end=""),
            "stderr": lambda text: print(text, file=sys.stderr),
            "logging": logging.getLogger("mine").warning,
            "warnings": warnings.warn,
            "native": lambda text: os.write(1, f"{text}\\n".encode()),
            "program": lambda text: subprocess.run(["echo", text.encode()]),
            "logger": pb_utils.Logger.log_info,
        }[way](text)
        hold(way)

    def levels(request):
        for level in "verbose", "info", "warn", "error":
            getattr(pb_utils.Logger, f"log_{level}")(f"level {level}")

    def long_line(request):
        print("a" + "語" * 100_000 + " the end")

    def undecodable(request):
        os.write(1, b"raw \\xff byte\\n")
        print("lone \\ud800 surrogate")
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"m": cases(CODE)}, env={"LC_ALL": "C"})


@pytest.mark.parametrize(
    "way", ["print", "unfinished", "stderr", "logging", "warnings", "native", "program", "logger"]
)
def test_a_line_is_logged_while_execute_still_runs(server, way):
    with streaming(server) as stream:
        stream.send("m", "say", IN=np.array([way, f"{way} é語🙂 %s"], object))
        try:
            server.wait_for_log(f"{way} é語🙂 %s")
        finally:
            server.open_gate(way)
        stream.next()
    assert re.search(rf"\[m_0\] .*{way} é語🙂 %s", server.log)


@pytest.mark.parametrize("way", ["print", "logger"])
def test_control_characters_are_spelled_out_and_no_line_can_be_forged(server, way):
    server.open_gate(way)
    run(server, "m", "say", IN=np.array([way, f"{way}\x1b[2J\x07\nE0101 forged {way}"], object))
    server.wait_for_log(f"forged {way}")
    assert rf"[m_0] {way}\x1b[2J\x07" in server.log
    assert "\nE0101" not in server.log


def test_each_level_has_its_letter_and_verbose_is_off(server):
    run(server, "m", "levels")
    found = re.findall(r"(?m)^(\w)\d.* level (\w+)$", server.log)
    assert found == [("I", "info"), ("W", "warn"), ("E", "error")]


def test_verbose_lines_appear_when_asked_for(serve):
    server = serve({"m": cases(CODE)}, "--log-verbose=1")
    run(server, "m", "levels")
    assert "[m_0] level verbose" in server.log


def test_a_very_long_line_is_never_cut_inside_a_character(server):
    before = server.log.count("語")
    run(server, "m", "long_line")
    server.wait_for_log("the end")
    assert server.log.count("語") - before == 100_000


def test_what_is_not_unicode_is_spelled_out(server):
    run(server, "m", "undecodable")
    server.wait_for_log(r"raw \xff byte")
    server.wait_for_log(r"lone \ud800 surrogate")
