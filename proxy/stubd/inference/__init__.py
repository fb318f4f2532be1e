"""Requests, responses and models, and the gateway that joins them, whatever the protocol."""
