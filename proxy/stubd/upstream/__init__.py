"""A Triton behind this server (`--upstream`): its models, served as if they were local ones."""
