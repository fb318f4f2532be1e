"""The search behind `stubd tune`."""
