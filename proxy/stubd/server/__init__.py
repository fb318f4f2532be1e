"""Puts the other packages together into a running server."""
