"""Finds the faults of a model repository, for `stubd check`."""
