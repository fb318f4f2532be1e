import os

import numpy as np
import torch

import triton_python_backend_utils as pb_utils

WIDTH, LAYERS = 4096, 16  # 1 GiB of weights


class TritonPythonModel:
    def initialize(self, args):
        self.layers = [torch.full((WIDTH, WIDTH), 1 / WIDTH) for _ in range(LAYERS)]

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        """Gives its pid. If the input is as wide as a layer, it first reads every weight."""
        if pb_utils.get_input_tensor_by_name(request, "INPUT").as_numpy().size == WIDTH:
            values = torch.ones(WIDTH)
            for layer in self.layers:
                values = layer @ values
            assert torch.allclose(values, torch.ones(WIDTH))
        pid = np.array([os.getpid()], dtype=np.int64)
        return pb_utils.InferenceResponse([pb_utils.Tensor("OUTPUT", pid)])
