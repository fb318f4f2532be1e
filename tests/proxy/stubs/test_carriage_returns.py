"""Text before a carriage return is logged, but not every state of a progress bar."""

import pytest

from tests.support.inside import cases, run

PRINTS = r"""
    def words(request):
        print("first\rsecond")

    def numbers(request):
        print("1,2\r3,4\r5,6")

    def bar(request):
        states = [f"\rcopied {done} files |{'#' * (done // 100):<10}|" for done in range(1001)]
        states.insert(500, "\ra file was skipped")
        print("".join(states))
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"m": cases(PRINTS)})


@pytest.mark.parametrize(
    ("function", "logged"), [("words", r"first\rsecond"), ("numbers", r"1,2\r3,4\r5,6")]
)
def test_text_before_a_carriage_return_is_logged(server, function, logged):
    run(server, "m", function)
    server.wait_for_log(logged[-3:] + "\n")
    assert logged in server.log


def test_a_progress_bar_is_cut_short_and_a_message_inside_it_is_kept(server):
    run(server, "m", "bar")
    server.wait_for_log("copied 1000 files")
    assert "a file was skipped" in server.log and "updates left out" in server.log
    assert server.log.count("copied") < 50
