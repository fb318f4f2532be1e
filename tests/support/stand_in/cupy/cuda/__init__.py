import itertools
import threading

from cupy.cuda import driver, runtime

# Not in cupy/__init__.py: a second thread that imports cupy.cuda does not wait for that to end.
driver.install()

_numbers = itertools.count(1)
_thread = threading.local()


def current_stream():
    return getattr(_thread, "stream", 0)


class Stream:
    def __init__(self, non_blocking):
        assert non_blocking, "the default stream waits for no other here"
        self.ptr = next(_numbers)

    def __enter__(self):
        _thread.stream = self.ptr

    def __exit__(self, *_):
        _thread.stream = 0


class Device:
    def __init__(self, number):
        self.id = number

    def __enter__(self):
        self._previous = runtime.getDevice()
        runtime.setDevice(self.id)

    def __exit__(self, *_):
        runtime.setDevice(self._previous)
