"""Decides which waiting requests run next, in which batch, and on which instance."""
