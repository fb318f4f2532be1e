"""Shared memory: the named segments, the heap of large tensors, and each GPU's pool."""
