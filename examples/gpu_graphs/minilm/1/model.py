"""Sentence embeddings in half precision. Each batch is joined on the GPU and runs as one graph."""

import json

import torch
from transformers import AutoModel

import triton_python_backend_utils as pb_utils

PADDING = 0  # the token that fills a text up to its 128 places


class TritonPythonModel:
    def initialize(self, args):
        on_gpu = args["model_instance_kind"] == "GPU"
        self.gpu = int(args["model_instance_device_id"]) if on_gpu else None
        self.encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
        if on_gpu:
            self.encoder.to(f"cuda:{self.gpu}").half()
        max_batch_size = json.loads(args["model_config"])["max_batch_size"]
        self.embed = pb_utils.cuda_graphs(self.forward, max_batch_size)
        # The first call captures the graphs, so no client waits for that.
        self.embed(torch.ones(1, 128, dtype=torch.int64, device=self.encoder.device))

    def forward(self, tokens):
        """Nothing here reads a value on the host, which a graph could not repeat."""
        # A token out of range would be a device-side assert, which costs the stub its life.
        tokens = tokens.clamp(0, self.encoder.config.vocab_size - 1)
        is_text = tokens != PADDING
        # Given a mask of two axes, transformers may look at its values to see if it is needed.
        states = self.encoder(tokens, attention_mask=is_text[:, None, None, :]).last_hidden_state
        return torch.nn.functional.normalize((states.float() * is_text[..., None]).sum(1))

    def execute(self, requests):
        tokens = torch.from_dlpack(pb_utils.stack(requests, "TOKENS", device=self.gpu))
        return pb_utils.split(requests, {"EMBEDDING": self.embed(tokens)})
