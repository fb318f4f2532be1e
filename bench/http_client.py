"""KServe v2 inference over HTTP, for checking answers."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import deserialize_bytes_tensor, np_to_triton_dtype, triton_to_np_dtype

from bench.servers import Server
from bench.workload import Tensors, Workload

HEADER_LENGTH = "Inference-Header-Content-Length"


@dataclass(frozen=True)
class HttpClient:
    binary_input: bool = True
    binary_output: bool = True

    def ask(self, server: Server, workload: Workload) -> list[Tensors]:
        responses = []
        for parameters in workload.parameters():
            body, headers = self.encode(workload, parameters)
            reply, content = server.request("POST", infer_path(workload), body, headers)
            responses.append(decode(content, int(reply.get(HEADER_LENGTH, len(content)))))
        return responses

    def encode(
        self, workload: Workload, parameters: dict[str, Any], request_id: str = ""
    ) -> tuple[bytes, dict[str, str]]:
        inputs = workload.inputs()
        output = {"name": workload.output_name, "parameters": {"binary_data": self.binary_output}}
        request = {
            **({"id": request_id} if request_id else {}),
            "inputs": [self._describe(name, values) for name, values in inputs.items()],
            "outputs": [output],
            "parameters": parameters,
        }
        header = json.dumps(request, separators=(",", ":"), default=bytes.decode).encode()
        if not self.binary_input:
            return header, {"Content-Type": "application/json"}
        body = b"".join([header, *(values.tobytes() for values in inputs.values())])
        return body, {HEADER_LENGTH: str(len(header))}

    def _describe(self, name: str, values: NDArray[Any]) -> dict[str, Any]:
        tensor = {"name": name, "datatype": np_to_triton_dtype(values.dtype), "shape": values.shape}
        if self.binary_input:
            return tensor | {"parameters": {"binary_data_size": values.nbytes}}
        return tensor | {"data": values.ravel().tolist()}


def infer_path(workload: Workload) -> str:
    return f"/v2/models/{workload.model}/infer"


def decode(content: bytes, header_length: int) -> Tensors:
    tensors = {}
    offset = header_length
    for output in json.loads(content[:header_length])["outputs"]:
        dtype = triton_to_np_dtype(output["datatype"])
        strings = output["datatype"] == "BYTES"
        if "data" in output:
            data = [text.encode() for text in output["data"]] if strings else output["data"]
            values = np.array(data, dtype)
        else:
            raw = content[offset : offset + output["parameters"]["binary_data_size"]]
            offset += len(raw)
            values = deserialize_bytes_tensor(raw) if strings else np.frombuffer(raw, dtype)
        tensors[output["name"]] = values.reshape(output["shape"])
    return tensors
