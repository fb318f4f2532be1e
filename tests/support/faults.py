"""A model that fails in whichever way it is told to, and a client that sees every response."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from tritonclient.grpc import service_pb2

from tests.support.calls import Calls
from tests.support.models import model, parameter
from tests.support.server import is_alive
from tests.support.waiting import wait_until

# A request is a script: steps joined by commas, such as "hold:gate,segfault". It is answered with
# the stub's pid. The same steps run in `initialize` if the test has called `at_start`.
_FAULTY = """
import ctypes, fcntl, multiprocessing

KEPT = []
C = ctypes.PyDLL(None)  # its calls keep the GIL


def segfault():
    ctypes.string_at(1)


def deadlock():
    mark("at-deadlock", os.getpid())
    while True:
        C.pause()


def hold_gil(gate):
    mark(f"at-{gate}", os.getpid())
    os.mkfifo(SCRATCH / gate)
    C.open(bytes(SCRATCH / gate), os.O_RDONLY)  # until the test opens the other end


def devour():
    for _ in range(64):  # bounded, should no limit stop it
        KEPT.append(b"x" * (16 << 20))


def fork():
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    worker.daemon = True
    worker.start()
    mark("workers", worker.pid)


def lock():
    fcntl.flock(os.open(SCRATCH / "lock", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)


def fail(text):
    raise RuntimeError(text)


def call(name, *steps):
    script = pb_utils.Tensor("IN", np.array([[":".join(steps).replace("+", ",")]], object))
    response = pb_utils.InferenceRequest(
        model_name=name, inputs=[script], requested_output_names=["OUT"]
    ).exec()
    if response.has_error():
        fail("the callee said: " + response.error().message())


def run(script, sender=None):
    for index, step in enumerate(steps := script.split(",")):
        name, *arguments = step.split(":")
        if name == "thread":  # `execute` returns, and the rest goes on
            return threading.Thread(target=run, args=(",".join(steps[index + 1 :]), sender)).start()
        if name == "send":
            sender.send(answer(OUT=[[os.getpid()]]))
        elif name == "flood":  # one message, far longer than the ring
            outputs = {f"OUT{index}": np.ones((1, 1000)) for index in range(200)}
            sender.send(answer(**outputs))
        elif name == "keep":
            return KEPT.append(sender)
        else:
            STEPS[name](*arguments)
    if sender is not None:
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


STEPS = {
    "ok": lambda *tag: None,
    "hold": hold,
    "hold_gil": hold_gil,
    "deadlock": deadlock,
    "segfault": segfault,
    "abort": os.abort,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "os_exit": lambda code: os._exit(int(code)),
    "sys_exit": lambda code: sys.exit(int(code)),
    "raise": fail,
    "leak": lambda megabytes: KEPT.append(b"x" * (int(megabytes) << 20)),
    "lock": lock,
    "devour": devour,
    "fork": fork,
    "call": call,
}


class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]
        self.streams = pb_utils.using_decoupled_model_transaction_policy(
            json.loads(args["model_config"])
        )
        mark(f"started-{self.name}", os.getpid())
        run(os.environ.get("AT_START", "ok"))
        if (path := SCRATCH / f"at-start-{self.name}").is_symlink():
            run(os.readlink(path))
        mark(f"initialized-{self.name}", os.getpid())

    def execute(self, requests):
        scripts = [given(request).item().decode() for request in requests]
        for script in scripts:
            mark(f"ran-{self.name}", script)
        for request, script in zip(requests, scripts):
            run(script or "ok", request.get_response_sender() if self.streams else None)
        return None if self.streams else [answer(OUT=[[os.getpid()]]) for _ in requests]

    def finalize(self):
        mark(f"finalized-{self.name}", os.getpid())
"""
SIGNATURE = """
max_batch_size: 8
input { name: "IN" data_type: TYPE_STRING dims: [1] }
output { name: "OUT" data_type: TYPE_INT64 dims: [1] }
"""
STREAMS = "model_transaction_policy { decoupled: true }\n"
TWO = "instance_group { count: 2 kind: KIND_CPU }\n"


def faulty(config="", signature=SIGNATURE, **parameters):
    settings = "".join(parameter(key, value) for key, value in parameters.items())
    return model(_FAULTY, signature + config + settings)


def at_start(server, name, script):
    """What each new stub of the model does in `initialize`, from now on."""
    draft = server.scratch / "draft"
    draft.symlink_to(script)  # a file that it read would count as the model's data
    draft.rename(server.scratch / f"at-start-{name}")


def ask(server, name, script="ok", protocol="grpc", **options):
    """The pid of the stub that answered."""
    outputs = server.infer(name, protocol, options, IN=np.array([[script]], object))
    return int(outputs["OUT"].item())


def in_background(function, *arguments, **keywords):
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(function, *arguments, **keywords)
    finally:
        pool.shutdown(wait=False)


def wait_for_end(pid):
    wait_until(lambda: _has_ended(pid), f"process {pid} to end")


def _has_ended(pid):
    try:
        return not is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True


def kill(pid):
    """Returns once the proxy has reaped it."""
    psutil.Process(pid).kill()
    wait_until(lambda: not psutil.pid_exists(pid), f"process {pid} to be reaped")


def freeze(pid):
    process = psutil.Process(pid)
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, f"process {pid} to stop")


class Stream:
    """Requests that reach the server in the order sent, and end in any order."""

    def __init__(self, server):
        self._responses = {}  # by request id
        self._sent = 0
        self._calls = Calls(server, self._keep)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._calls.close()

    def send(self, name, script="ok"):
        """Gives the request's id."""
        self._sent += 1
        request = service_pb2.ModelInferRequest(model_name=name, id=str(self._sent))
        request.parameters["triton_enable_empty_final_response"].bool_param = True
        tensor = request.inputs.add(name="IN", datatype="BYTES", shape=[1, 1])
        tensor.contents.bytes_contents.append(script.encode())
        self._responses[request.id] = []
        self._calls.send(request)
        return request.id

    def wait_until_accepted(self):
        """Until the server has read all that was sent."""
        self.error(self.send("no_such_model"))

    def pids(self, request):
        """One for each answer so far."""
        contents = (each.infer_response.raw_output_contents for each in self._responses[request])
        return [int.from_bytes(each[0], "little") for each in contents if each]

    def error(self, request):
        """Waits for the request's ending, and gives its error or ''."""
        return wait_until(lambda: self._endings(request), "an ending")[0].error_message

    def finish(self):
        """Reads to the end, and checks that each request had one ending and nothing after it."""
        self._calls.wait_until_ended()
        for request, responses in self._responses.items():
            assert responses and self._endings(request) == responses[-1:], request

    def _endings(self, request):
        return [
            each
            for each in self._responses[request]
            if each.infer_response.parameters["triton_final_response"].bool_param
        ]

    def _keep(self, response):
        self._responses[response.infer_response.id].append(response)
