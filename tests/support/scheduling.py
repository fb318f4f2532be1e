"""Requests and configs for the classes that schedule without I/O, and clients for real servers."""

import queue
import sys
from concurrent.futures import Future

from google.protobuf import text_format
from tritonclient.grpc import InferResult
from tritonclient.grpc._utils import _get_inference_request
from tritonclient.utils import InferenceServerException

from stubd.base.schemas import config_pb
from stubd.config.defaults import fill_defaults
from stubd.inference.envelope import Envelope
from stubd.inference.request import Request
from tests.support.calls import Calls
from tests.support.models import model, signature
from tests.support.server import tensors

_NO_OPTIONS = {"model_version": "", "request_id": "", "sequence_id": 0, "priority": 0}
_NO_OPTIONS |= {"sequence_start": False, "sequence_end": False}
_NO_OPTIONS |= dict.fromkeys(["outputs", "timeout", "parameters"])


def config_of(text):
    config = text_format.Parse(text, config_pb.ModelConfig())
    fill_defaults(config, "m")
    return config


class Probe(Request):
    """A request that keeps its responses."""

    def __init__(self, now_ns=0, rows=1, width=1, **fields):
        super().__init__()
        self.responses = []
        self.received_ns, self.rows, self.batch_shape = now_ns, rows, width
        self.inputs = [("IN", "UINT8", (rows, width), bytes(rows * width))]
        self.envelope = Envelope(
            **{key: fields.pop(key) for key in Envelope._fields & fields.keys()}
        )
        for name, value in fields.items():
            setattr(self, name, value)

    def deliver(self, response):
        self.responses.append(response)


def lines_run(work):
    """How many lines of Python `work` runs: a measure of time that no load on the machine moves."""
    count = 0

    def trace(_frame, _event, _argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def outputs_of(result):
    return {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}


def send(client, name, options=None, **arrays):
    """A future of the outputs of a gRPC request. Its `call` can cancel it."""
    future = Future()

    def done(result, error):
        future.set_exception(error) if error else future.set_result(outputs_of(result))

    future.call = client.async_infer(name, tensors("grpc", **arrays), done, **options or {})
    return future


def _result_of(response):
    if response.error_message:
        return InferenceServerException(response.error_message)
    return InferResult(response.infer_response)


class Stream:
    """Requests that reach the server in the order of their sending, and results as they end."""

    def __init__(self, server):
        self._results = queue.Queue()
        self._calls = Calls(server, lambda response: self._results.put(_result_of(response)))

    def send(self, name, options=None, **arrays):
        fields = _NO_OPTIONS | (options or {})
        wants_final = fields.pop("enable_empty_final_response", False)
        request = _get_inference_request(name, tensors("grpc", **arrays), **fields)
        if wants_final:
            request.parameters["triton_enable_empty_final_response"].bool_param = True
        self._calls.send(request)

    def next(self):
        """The next result, or error."""
        return self._results.get(timeout=30)

    def values(self, count, name="OUT"):
        results = [self.next() for _ in range(count)]
        assert not any(isinstance(each, Exception) for each in results), list(map(str, results))
        return [each.as_numpy(name).tolist() for each in results]

    def cancel(self):
        self._calls.close()

    def sync(self):
        """Returns once the server has read all that was sent. No other result may come first."""
        self.send("no-such-model")
        assert "no-such-model" in str(self.next())


def declare(role, *names, datatype="INT64", more=""):
    fields = f"data_type: TYPE_{datatype} dims: -1 {more}"
    return "".join(f'{role} {{ name: "{name}" {fields} }}\n' for name in names)


def ensemble(*steps, io=None, more=""):
    """An ensemble's files. A step is "model reads writes": a tensor each, or maps as A=x,B=y."""

    def maps(field, default, text):
        pairs = (pair.split("=") if "=" in pair else (default, pair) for pair in text.split(","))
        return " ".join(f'{field} {{ key: "{key}" value: "{value}" }}' for key, value in pairs)

    config = f'platform: "ensemble" {more}\n'
    config += io or declare("input", "IN") + declare("output", "OUT")
    config += "ensemble_scheduling {\n"
    for target, reads, writes in map(str.split, steps):
        name, _, version = target.partition(":")
        config += f'step {{ model_name: "{name}" model_version: {version or -1} '
        config += f"{maps('input_map', 'IN', reads)} {maps('output_map', 'OUT', writes)} }}\n"
    return {"config.pbtxt": config + "}\n"}


def adding(amount, config="", version="1"):
    """A model that adds to its input in place. A negative one holds it at a gate of its name."""
    code = f"""
    class TritonPythonModel:
        def initialize(self, args):
            self.name = args["model_name"]
            mark(f"started-{{self.name}}", os.getpid())

        def execute(self, requests):
            for request in requests:
                mark(f"ran-{{self.name}}", os.getpid())
                if given(request).flat[0] < 0:
                    hold(self.name)
                given(request)[...] += {amount}
            return [answer(OUT=given(request)) for request in requests]

        def finalize(self):
            mark(f"stopped-{{self.name}}", os.getpid())
    """
    return model(code, signature("INT64") + config, version)


def control(server, action, name, **parameters):
    """Loads or unloads a model, and gives the reply."""
    return server.post(f"/v2/repository/models/{name}/{action}", {"parameters": parameters})


def index(server, name):
    return [row for row in server.post("/v2/repository/index").json() if row["name"] == name]
