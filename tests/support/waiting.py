"""Waiting on a condition."""

import time


def wait_until(condition, what, seconds=30, seen=str):
    """Returns the condition's first true value.

    For the failure's message, `what` completes "waited for ...", and `seen()` says what did come.
    """
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}\n{seen()}"
        time.sleep(0.01)
    return value
