"""Models that run in either server, and a client for their streams."""

import queue
import subprocess
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc
import trustme

from tests.support.models import model, signature
from tests.support.server import STUBD, tensors

LARGE = np.arange(1 << 20, dtype=np.float32)
CPU = 'backend: "python" instance_group { kind: KIND_CPU }\n'
DECOUPLED = "model_transaction_policy { decoupled: true }\n"

ECHO = model(config=CPU + signature())

# Does what its request's parameters say, and then echoes.
OBEDIENT = model(
    """
    class TritonPythonModel:
        def execute(self, requests):
            return [self.answer(each, **json.loads(each.parameters())) for each in requests]

        def answer(self, request, code=None, gate=None, watch=None, repeat=1, crash=False):
            if crash:
                os.kill(os.getpid(), signal.SIGKILL)
            if code:
                error = pb_utils.TritonError("refusé 100%", getattr(pb_utils.TritonError, code))
                return pb_utils.InferenceResponse(error=error)
            if watch:
                mark(f"at-{watch}", os.getpid())
                while not request.is_cancelled():
                    time.sleep(0.01)
                mark(f"cancelled-{watch}")
            if gate:
                hold(gate)
            return answer(OUT=np.tile(given(request), repeat))
    """,
    CPU + signature(),
)

# IN[0] responses of IN[1] elements; -1 sends until it is cancelled. Parameters add an error.
COUNTER = model(
    """
    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                threading.Thread(target=self.count, args=[request]).start()

        def count(self, request):
            sender, (count, size) = request.get_response_sender(), given(request)
            error_at = json.loads(request.parameters()).get("error_at")
            for index in range(count if count >= 0 else 10**9):
                if count < 0 and sender.is_cancelled():
                    mark("cancelled", request.request_id())
                    break
                if index == error_at:
                    error = pb_utils.TritonError("hiccup", pb_utils.TritonError.NOT_FOUND)
                    sender.send(pb_utils.InferenceResponse(error=error))
                else:
                    sender.send(answer(OUT=np.full(size, index, np.int32)))
                time.sleep(0.005 * (count < 0))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
    CPU + signature("INT32") + DECOUPLED,
)

SEQUENCES = "sequence_batching { oldest { max_candidate_sequences: 8 }"
SEQUENCES += " max_sequence_idle_microseconds: 60000000 }\n"

# Answers with all that its sequence has had so far.
HISTORY = model(
    """
    class TritonPythonModel:
        seen = {}

        def execute(self, requests):
            return [self.answer(request) for request in requests]

        def answer(self, request):
            if request.flags() & 1:
                self.seen[request.correlation_id()] = []
            self.seen[request.correlation_id()] += given(request).ravel().tolist()
            return answer(OUT=np.int32([self.seen[request.correlation_id()]]))
    """,
    CPU + "max_batch_size: 4\n" + signature("INT32") + SEQUENCES,
)

# No request of a sequence ends before its last one has come.
TRANSCRIBER = model(
    """
    class TritonPythonModel:
        waiting = []

        def execute(self, requests):
            for request in requests:
                self.waiting.append((request.get_response_sender(), given(request).copy()))
                while request.flags() & 2 and self.waiting:
                    sender, values = self.waiting.pop(0)
                    response = answer(OUT=values * 100 + len(self.waiting))
                    sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
    CPU + "max_batch_size: 4\n" + signature("INT32") + SEQUENCES + DECOUPLED,
)

CLASSIFIER = model(
    config=CPU
    + 'input { name: "IN" data_type: TYPE_FP32 dims: [3] }\n'
    + 'output { name: "OUT" data_type: TYPE_FP32 dims: [3] label_filename: "labels.txt" }\n'
) | {"labels.txt": "ant\nbee\ncat\n"}

# Adds 1 to the answer of the model that its parameter `callee` names.
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.call(each, **json.loads(each.parameters())) for each in requests]

    def call(self, request, callee):
        call = pb_utils.InferenceRequest(
            model_name=callee, inputs=request.inputs(), requested_output_names=[]
        )
        return answer(OUT=call.exec().output_tensors()[0].as_numpy() + 1)
"""

# Tells what it was told of its request.
DESCRIBER = model(
    """
    class TritonPythonModel:
        def execute(self, requests):
            return [answer(OUT=np.array([self.describe(each)], object)) for each in requests]

        def describe(self, request):
            told = json.loads(request.parameters())
            text = given(request)[0].decode()
            return json.dumps([text, request.request_id(), told, request.timeout()])
    """,
    CPU + signature("BYTES"),
)

# Tells the shape that it saw.
RESHAPED = model(
    """
    class TritonPythonModel:
        def execute(self, requests):
            return [answer(OUT=np.int32(given(each).shape)) for each in requests]
    """,
    CPU
    + 'input { name: "IN" data_type: TYPE_INT32 dims: [6] reshape { shape: [2, 3] } }\n'
    + 'output { name: "OUT" data_type: TYPE_INT32 dims: [1, 2] reshape { shape: [2] } }\n',
)

MODELS = {
    "obedient": OBEDIENT,
    "counter": COUNTER,
    "history": HISTORY,
    "transcriber": TRANSCRIBER,
    "classifier": CLASSIFIER,
    "reshaped": RESHAPED,
    "describer": DESCRIBER,
}


def upstream(server):
    return f"--upstream={server.address('grpc')}"


def sharing_upstream(server):
    return upstream(server), "--upstream-shm=true"


def shim(repository, into, address, *flags):
    command = [*STUBD, "shim", repository, "--into", into, "--address", address, *flags]
    subprocess.run(command, check=True)
    return into


def write_certificates(folder):
    """Paths: an authority `ca`, a `cert` and `key` that it signed, and an `other` authority."""
    pem = {name: folder / name for name in ("ca", "cert", "key", "other")}
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(pem["ca"])
    leaf.cert_chain_pems[0].write_to_path(pem["cert"])
    leaf.private_key_pem.write_to_path(pem["key"])
    trustme.CA().cert_pem.write_to_path(pem["other"])
    return pem


def pipeline(*steps, datatype="FP32", output=None):
    """An ensemble that passes IN through each model in turn."""
    names = ["IN", *(f"t{index}" for index in range(1, len(steps))), "OUT"]
    written = ", ".join(
        f'{{ model_name: "{step}" model_version: -1 input_map {{ key: "IN" value: "{source}" }} '
        f'output_map {{ key: "OUT" value: "{target}" }} }}'
        for step, source, target in zip(steps, names, names[1:], strict=False)
    )
    scheduling = f"ensemble_scheduling {{ step [{written}] }}"
    return {
        "config.pbtxt": f'platform: "ensemble" {signature(datatype, output=output)} {scheduling}',
        "1/.keep": "",
    }


class Stream:
    def __init__(self, client, headers):
        self.client, self._events = client, queue.Queue()
        client.start_stream(
            lambda result, error: self._events.put(error or result), headers=headers
        )

    def send(self, name, values, **options):
        self.client.async_stream_infer(name, tensors("grpc", IN=np.int32(values)), **options)

    def next(self):
        """A result, or an InferenceServerException."""
        return self._events.get(timeout=30)

    def outputs(self, count):
        events = [self.next() for _ in range(count)]
        assert not [event for event in events if isinstance(event, Exception)]
        return [event.as_numpy("OUT").ravel().tolist() for event in events]

    def send_sequence(self, name, sequence_id, values):
        for value in values:
            first, last = value == values[0], value == values[-1]
            self.send(
                name, [[value]], sequence_id=sequence_id, sequence_start=first, sequence_end=last
            )


@contextmanager
def open_stream(server, headers=None):
    """Cancels whatever is still under way at its end."""
    with tritonclient.grpc.InferenceServerClient(server.address("grpc")) as client:
        try:
            yield Stream(client, headers)
        finally:
            client.stop_stream(cancel_requests=True)


def with_parameters(**parameters):
    return {"parameters": parameters}
