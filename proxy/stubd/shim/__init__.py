"""Shims: small Python-backend models with which a Triton calls this server's models."""
