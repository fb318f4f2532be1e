"""A server inside a program whose signals or streams are not as usual."""

import pytest

from tests.support.embedded import run_program
from tests.support.faults import faulty
from tests.support.models import write_models

PROGRAM = """
    import os, signal, stubd

    {}
    with stubd.Server("models") as server:
        try:
            server.infer("plain", {{"IN": [["os_exit:3"]]}})
        except stubd.ServingError as error:
            assert "exited with code 3" in str(error), error
        assert server.infer("plain", {{"IN": [["ok"]]}})["OUT"]
"""


@pytest.mark.parametrize(
    "code",
    [
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
        "os.closerange(0, 3)",
    ],
)
def test_a_crash_is_reported_whatever_state_the_program_is_in(tmp_path, code):
    write_models(tmp_path / "models", {"plain": faulty()})
    run_program(tmp_path, PROGRAM.format(code))
