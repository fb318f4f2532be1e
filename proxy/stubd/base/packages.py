"""Where stubd's other packages are installed."""

import importlib.util
from pathlib import Path


def package_folder(name: str) -> Path:
    """Finds a package without importing it, because the proxy never runs a stub's code."""
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent
