"""One network, served in the style that the parameter STYLE names. Only "helpers" needs stubd."""

import json

import numpy as np
import torch
from networks import build, capture

import triton_python_backend_utils as pb_utils

SIZES = 1, 2, 4, 8, 16, 24, 32  # as pb_utils.cuda_graphs chooses them


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        parameters = {key: value["string_value"] for key, value in config["parameters"].items()}
        torch.set_num_threads(1)
        self.network, self.most = build(parameters["NETWORK"]), config["max_batch_size"]
        self.respond = getattr(self, parameters["STYLE"])
        self.captured = {}
        if parameters["STYLE"] == "helpers":
            self.network = pb_utils.cuda_graphs(self.network, self.most)

    @torch.inference_mode()
    def execute(self, requests):
        return self.respond(requests)

    def plain(self, requests):
        return answers(requests, self.network(joined(requests)))

    def graphs(self, requests):
        batch = joined(requests)
        if not self.captured:
            for size in [*(each for each in SIZES if each < self.most), self.most]:
                inputs = batch.new_zeros(size, *batch.shape[1:])
                self.captured[size] = inputs, *capture(self.network, inputs)
        size = min(each for each in self.captured if each >= len(batch))
        inputs, graph, outputs = self.captured[size]
        inputs[: len(batch)].copy_(batch)
        graph.replay()
        return answers(requests, outputs[: len(batch)])

    def helpers(self, requests):
        batch = torch.from_dlpack(pb_utils.stack(requests, "INPUT", device=0))
        return pb_utils.split(requests, {"OUTPUT": self.network(batch)})


def joined(requests):
    arrays = [pb_utils.get_input_tensor_by_name(each, "INPUT").as_numpy() for each in requests]
    return torch.from_numpy(np.concatenate(arrays)).cuda()


def answers(requests, outputs):
    ends = np.cumsum([each.inputs()[0].shape()[0] for each in requests])
    return [
        pb_utils.InferenceResponse([pb_utils.Tensor("OUTPUT", rows)])
        for rows in np.split(outputs.cpu().numpy(), ends[:-1])
    ]
