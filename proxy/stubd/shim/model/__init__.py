"""The code of a shim, which `stubd shim` copies into each version's folder.

A shim runs inside Triton, so it may import only itself, NumPy and the standard library.
"""
