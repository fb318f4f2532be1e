"""Steps aside when stubd is installed in the Python that Triton's own models run in.

Triton puts its module of this name at the end of `sys.path`, so ours is found first. Its stub then
mixes its native classes with ours, and the whole server aborts.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

_NAME = "triton_python_backend_utils"


def hand_over_to_triton() -> None:
    """Puts Triton's own module in `sys.modules`, which is what the running import then gives."""
    ours = os.path.realpath(os.path.dirname(os.path.dirname(__file__)))
    spec = PathFinder.find_spec(
        _NAME, [path for path in sys.path if os.path.realpath(path) != ours]
    )
    if spec is None or spec.loader is None:
        raise ImportError(f"this is Triton's stub, but Triton's own {_NAME} is not on sys.path")
    module = sys.modules[_NAME] = module_from_spec(spec)
    spec.loader.exec_module(module)
