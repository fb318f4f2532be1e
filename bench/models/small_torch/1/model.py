import time

import numpy as np
import torch

import triton_python_backend_utils as pb_utils

WIDTH = 1024  # 4 MiB of weights


class TritonPythonModel:
    def initialize(self, args):
        began = time.perf_counter()
        self.layer = torch.nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        torch.nn.init.eye_(self.layer.weight)
        self.seconds = np.float32([time.perf_counter() - began])

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        given = pb_utils.get_input_tensor_by_name(request, "INPUT").as_numpy()
        outputs = {"OUTPUT": self.layer(torch.tensor(given)).numpy(), "INITIALIZE": self.seconds}
        wanted = request.requested_output_names()
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, outputs[name]) for name in wanted])
