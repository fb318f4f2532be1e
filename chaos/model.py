"""The `model.py` of every model under test. It notes each request, checks it, and adds to it.

A tensor is UINT32: a checksum, then the values that it covers.
"""

import json
import os
import threading
import time
import zlib

import imported_early
import numpy as np

import triton_python_backend_utils as pb_utils

WORK_SECONDS = 0.002  # so that kills often find a request running
STREAM_RESPONSES = 3
LOUD_LINES = 2000  # of a kilobyte: more than the server keeps of one instance's log
UNIT = 1  # the sibling modules have one too, and an edit on disk changes them


def plus(tensor, amount, copies=1):
    import imported_late

    amount *= UNIT * imported_early.UNIT * imported_late.UNIT
    flat = tensor.ravel()
    if flat[0] != zlib.crc32(flat[1:]):
        raise ValueError("an input arrived corrupt")
    result = flat + np.uint32(amount)
    result[0] = zlib.crc32(result[1:])
    output = np.tile(result, copies) if copies > 1 else result
    return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", output.reshape(1, -1))])


def copies_wanted(request):
    return json.loads(request.parameters()).get("copies", 1)


def given(request):
    return pb_utils.get_input_tensor_by_name(request, "IN").as_numpy()


class TritonPythonModel:
    def initialize(self, args):
        name = args["model_name"]
        self.after_fork(args)
        self.answer = getattr(self, f"answer_{name}", self.answer_plain)
        self.is_stream = name == "stream"
        self.steps = {}  # by sequence

    def after_fork(self, args):
        path = os.path.join(os.environ["CHAOS_LEDGER"], f"{args['model_name']}.{os.getpid()}")
        self.ledger = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def execute(self, requests):
        os.write(self.ledger, "".join(f"{each.request_id()}\n" for each in requests).encode())
        if not self.is_stream and requests[0].request_id()[-1] in "01234":
            time.sleep(WORK_SECONDS)  # the rest are quick, so that batches are staged too
        responses = [self.answer(request) for request in requests]
        return None if self.is_stream else responses

    def answer_plain(self, request):
        return plus(given(request), 1, copies_wanted(request))

    def answer_scaled(self, request):
        time.sleep(5 * WORK_SECONDS)  # so that a queue forms
        return self.answer_plain(request)

    def answer_loud(self, request):
        for _ in range(LOUD_LINES):
            print("x" * 1000)
        return plus(given(request), 1)

    def answer_caller(self, request):
        response = pb_utils.InferenceRequest(
            model_name="plain",
            request_id=request.request_id(),
            inputs=[pb_utils.get_input_tensor_by_name(request, "IN")],
            requested_output_names=["OUT"],
        ).exec()
        if response.has_error():
            return pb_utils.InferenceResponse(error=response.error())
        return plus(pb_utils.get_output_tensor_by_name(response, "OUT").as_numpy(), 1)

    def answer_sequence(self, request):
        step = self.steps.pop(request.correlation_id(), 0) + 1
        if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            step = 1
        if not request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            self.steps[request.correlation_id()] = step
        return plus(given(request), step)

    def answer_stream(self, request):
        def send(sender, tensor):
            for index in range(STREAM_RESPONSES):
                time.sleep(WORK_SECONDS)
                sender.send(plus(tensor, index + 1))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

        sender = request.get_response_sender()
        if (copies := copies_wanted(request)) > 1:  # from the thread that all requests need
            for _ in range(copies):
                sender.send(plus(given(request), 1))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        else:
            threading.Thread(target=send, args=(sender, given(request))).start()
