"""One model's stubs: how many there are, and how they start, warm up and are replaced."""
