"""One stub process as the proxy sees it: its start, its channel, its batches and its death."""
