"""Puts the stand-in for a GPU into every Python that has this folder on its PYTHONPATH.

Nothing is imported until a process asks for one of NVIDIA's libraries, or imports a framework.
"""

import ctypes
import importlib
import os
import sys
from importlib.machinery import PathFinder

_LIBRARIES = {"libcuda.so.1": "stand_in_driver", "libnvidia-ml.so.1": "stand_in_nvml"}
_FRAMEWORKS = {"torch": "stand_in_torch", "onnxruntime": "stand_in_onnxruntime"}


class _Library(ctypes.CDLL):
    def __new__(cls, name, mode=0, *arguments, **keywords):
        if name not in _LIBRARIES:
            return super().__new__(cls)
        if mode & os.RTLD_NOLOAD and "stand_in_device" not in sys.modules:
            raise OSError(f"{name} is not loaded")
        return importlib.import_module(_LIBRARIES[name]).LIBRARY


class _Frameworks:
    """Gives a framework that was built for the CPU a GPU, as soon as it has been imported."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in _FRAMEWORKS or (spec := PathFinder.find_spec(name)) is None:
            return None
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run(module), __import__(_FRAMEWORKS[name]))
        return spec


ctypes.CDLL = _Library
sys.meta_path.insert(0, _Frameworks)
