"""Ctrl-C, wherever it lands in the calling thread, leaves the server whole."""

import numpy as np
import pytest

from tests.support.embedded import MIRROR, run_program
from tests.support.models import write_models

# A trace function interrupts the call at its first bytecode, then at its second, and so on.
PROGRAM = """
    import faulthandler, gc, itertools, sys, time
    import numpy as np
    import stubd
    from stubd_shm.heap import ZONE_BYTES

    faulthandler.dump_traceback_later(90, exit=True)
    swallowed = []
    sys.unraisablehook = lambda event: swallowed.append(event.object)
    gc.disable()  # the collector would run other threads' finalizers on this one

    def was_interrupted(call, at):
        count = itertools.count()

        def trace(frame, event, _):
            frame.f_trace_opcodes = True
            if event == "opcode" and next(count) == at:
                raise KeyboardInterrupt
            return trace

        try:
            sys.settrace(trace)
            call()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return next(count) > at

    with stubd.Server("models") as server:
        array = np.arange({size} // 8)
        for at in itertools.count():
            if not was_interrupted(lambda: {call}, at):
                break
            assert (server.infer("mirror", dict(X=array))["X"] == array).all()
        assert at > 50
        assert all("Stream" in repr(each) for each in swallowed), swallowed

        allocator = server._host.frontend.memory.allocator
        while allocator.free_bytes < ZONE_BYTES:
            server.infer("mirror", dict(X=1))
            gc.collect()
"""


@pytest.mark.parametrize(
    ("call", "size"),
    [
        ("server.infer('mirror', dict(X=array))", 100_000),
        ("server.infer('mirror', dict(X=array), timeout=60)", 400_000),
        ("list(server.stream('mirror', dict(X=array)))", 400_000),
        ("server.is_ready()", 8),
    ],
    ids=["infer", "large", "stream", "is_ready"],
)
def test_an_interrupt_at_any_bytecode_leaves_the_server_working(tmp_path, call, size):
    write_models(tmp_path / "models", {"mirror": MIRROR})
    run_program(tmp_path, PROGRAM.format(call=call, size=size))


def test_an_array_that_is_copied_in_many_steps_arrives_whole_even_at_the_close(embed):
    server = embed({"mirror": MIRROR})
    array = np.arange(6_000_000).reshape(1, 3, -1)[:, :, ::-1]
    stream = server.stream("mirror", {"X": array})
    server.infer("mirror", {"X": 1})  # so the stream has had its answer
    server.close()
    np.testing.assert_array_equal(next(stream)["X"], array)
