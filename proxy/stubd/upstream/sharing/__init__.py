"""Passes large tensors to the upstream Triton and back through shared memory."""
