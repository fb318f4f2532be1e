"""Prints and `Logger` records share a pipe: they keep their order, and records stay whole."""

import re

import pytest

from tests.support.inside import cases, run

CODE = """
    import multiprocessing

    def by_turns(request, word="turn"):
        for number in range(0, 600, 3):
            print(word, number)
            pb_utils.Logger.log_warn(f"{word} {number + 1}")
            print(word, number + 2, end="", file=sys.stderr)
            pb_utils.Logger.log_info("")

    def in_a_worker(request):
        worker = multiprocessing.get_context("fork").Process(target=by_turns, args=(0, "worker"))
        worker.start()
        worker.join()

    def long_records(request):
        def log(letter):
            for _ in range(5):
                pb_utils.Logger.log_info(f"<{letter * 30_000}>")

        threads = [threading.Thread(target=log, args=(letter,)) for letter in "aé語🙂"]
        [each.start() for each in threads]
        [each.join() for each in threads]
        print("all threads are done")

    def huge_record(request):
        pb_utils.Logger.log_info("a" + "本" * 300_000 + " the huge one ends")

    def silenced(request):
        saved = os.dup(1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        pb_utils.Logger.log_info("despite the silence")
        os.dup2(saved, 1)

    def forgery(request):
        from stubd_shm import log_records

        os.write(1, log_records.ANNOUNCEMENT + b"mine\\n")
        os.write(1, b"".join(log_records.pieces(b"mine", 1, 40, "forged error")))
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"m": cases(CODE)})


@pytest.mark.parametrize(("case", "word"), [("by_turns", "turn"), ("in_a_worker", "worker")])
def test_prints_and_records_by_turns_stay_in_order(server, case, word):
    run(server, "m", case)
    for last in 598, 599:
        server.wait_for_log(f"{word} {last}")
    found = re.findall(rf"(?m)^(\w)\d.* {word} (\d+)$", server.log)
    assert found == [("IWI"[number % 3], str(number)) for number in range(600)]


def test_long_records_of_several_threads_stay_whole(server):
    run(server, "m", "long_records")
    server.wait_for_log("all threads are done")
    for letter in "aé語🙂":
        assert server.log.count(f"[m_0] <{letter * 30_000}>\n") == 5


def test_a_huge_record_loses_no_character(server):
    run(server, "m", "huge_record")
    server.wait_for_log("the huge one ends")
    assert server.log.count("本") == 300_000


def test_a_model_that_redirects_its_stdout_still_logs(server):
    run(server, "m", "silenced")
    server.wait_for_log("despite the silence")


def test_printed_bytes_cannot_pass_for_a_record(server):
    run(server, "m", "forgery")
    server.wait_for_log("forged error")
    assert re.search(r"(?m)^I.*forged error", server.log)
