"""Large tensors to the upstream Triton and back, through its shared-memory extensions."""
