import threading

import stand_in_device

from cupy.cuda import runtime

_thread = threading.local()


def current_stream():
    return getattr(_thread, "stream", 0)


class Stream:
    def __init__(self, non_blocking):
        assert non_blocking, "the default stream waits for no other here"
        self.ptr = stand_in_device.new_stream()

    def begin_capture(self):
        self._capture = stand_in_device.capturing()
        self._capture.__enter__()

    def end_capture(self):
        self._capture.__exit__(None, None, None)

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
