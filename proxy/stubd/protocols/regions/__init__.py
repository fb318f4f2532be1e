"""The shared-memory regions that clients register, on the host and on GPUs."""
