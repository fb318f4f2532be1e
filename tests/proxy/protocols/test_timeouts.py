import pytest

from stubd.protocols.http.timeouts import OPENAI, timeout_ns


@pytest.mark.parametrize(
    ("value", "ns"),
    [(b"2", 2 * 10**9), (b"0.25", 250 * 10**6), (b"0", 0), (b"-1", 0), (b"inf", 0), (b"9" * 99, 0)],
)
def test_a_header_that_makes_no_sense_states_no_timeout(value, ns):
    assert timeout_ns({OPENAI[0]: value}, OPENAI) == ns
