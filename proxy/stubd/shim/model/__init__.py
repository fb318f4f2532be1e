"""The code of a shim, which `stubd shim` copies into each version's folder.

It runs in Triton's Python backend, so it may import only itself, NumPy and the standard library.
"""
