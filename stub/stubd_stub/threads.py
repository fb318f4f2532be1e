"""The thread budget: keeps the numeric libraries to this instance's share of the cores.

A library that is loaded later reads the share from a variable, and one that is loaded already is
told. A count that the user or the model has chosen is left alone.

The variables are set with `os.putenv`, so C code and child processes see them and `os.environ` does
not. Whatever is in `os.environ` is therefore a user's choice, and a model's
`os.environ.setdefault("OMP_NUM_THREADS", "4")` still takes effect.

This module must not import NumPy.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from stubd_shm.messages import THREAD_VARIABLES
from stubd_stub.import_hooks import after_import
from stubd_stub.native_pools import OPENMP_VARIABLE, loaded_pools

# How long a thread that has no work spins before it sleeps. The libraries' own defaults are 5 to
# 200 ms, for which an idle model would take the cores of a busy one.
_SPINNING = {
    # Turns of a loop. Against the default of 300,000, two busy torch encoders on two cores run 3.5
    # times as fast, and a lone one 9% slower. With no spinning at all, it is 38% slower.
    "GOMP_SPINCOUNT": "1000",
    "KMP_BLOCKTIME": "1",  # milliseconds, in Intel's and LLVM's OpenMP
    "OPENBLAS_THREAD_TIMEOUT": "19",  # log2 of clock cycles
}
_TORCH_VARIABLES = OPENMP_VARIABLE, "MKL_NUM_THREADS"
_STOP_SPINNING = "session.force_spinning_stop"  # as soon as ONNX Runtime's `run` returns


class ThreadBudget:
    def __init__(self) -> None:
        self.count = 1
        self._early_variables: set[str] = set()  # set when the template imported NumPy
        self._early_cores = self._most = sys.maxsize  # the template's affinity may be the model's
        self._chosen_pools: set[str] = set()  # the paths of libraries that the model has resized
        self._torch_count: int | None = None  # if the user or the model has chosen one
        self._set_torch_count: Any = None  # the real `torch.set_num_threads`
        self._is_held = False
        self._has_sized_session = False

    @property
    def has_fixed_pool(self) -> bool:
        """Whether a library has taken the count for good, so that `set_count` cannot reach it."""
        has_tensorflow = "tensorflow" in sys.modules and "TF_NUM_INTRAOP_THREADS" not in os.environ
        return self._has_sized_session or has_tensorflow

    def install(self) -> None:
        """In a template, before it imports NumPy. A template, which forks, keeps to one thread."""
        self._early_variables = os.environ.keys() & THREAD_VARIABLES
        self._early_cores = len(os.sched_getaffinity(0))
        if "OMP_WAIT_POLICY" not in os.environ:
            for name, value in _SPINNING.items():
                _suggest(name, value)
        _suggest(
            "ORT_DISABLE_TELEMETRY", 1
        )  # or ONNX Runtime's import starts a thread to upload it
        self._set_variables()
        after_import({"torch": self._watch_torch, "onnxruntime": self._watch_onnxruntime})

    def begin(self, count: int) -> None:
        """In a new stub, while it has only one thread."""
        if self._early_cores < len(os.sched_getaffinity(0)):
            self._most = self._early_cores
        self._is_held = False
        self.set_count(count)
        for pool in loaded_pools() if count > 1 else ():
            pool.end_threads()  # OpenBLAS starts them as it is resized, and most models need none

    def hold(self) -> None:
        """Keeps to one thread, so that the process can fork. Each child then calls `begin`.

        GNU OpenMP hangs in the child of a process that has used its threads. So even a count that
        the model gives torch takes effect only at `begin`.
        """
        self._is_held = True
        self.set_count(1)

    def set_count(self, count: int) -> None:
        """OpenMP keeps a count for each thread, so call this on the one that runs `execute`."""
        self._note_torch_count()
        count = min(count, self._most)
        previous, self.count = self.count, count
        self._set_variables()
        for pool in loaded_pools() if count != previous else ():
            if pool.size() != previous or self._is_set(pool.variables):
                self._chosen_pools.add(pool.path)
            elif pool.path not in self._chosen_pools:
                pool.resize(count)
        self._resize_torch()

    def _is_set(self, variables: tuple[str, ...]) -> bool:
        return any(name in os.environ or name in self._early_variables for name in variables)

    def _set_variables(self) -> None:
        # Not OPENBLAS_NUM_THREADS or MKL_NUM_THREADS, which would beat a model's OMP_NUM_THREADS.
        _suggest(OPENMP_VARIABLE, self.count)
        _suggest("TF_NUM_INTRAOP_THREADS", self.count)
        _suggest("TF_NUM_INTEROP_THREADS", max(self.count, 2))  # one op may wait for another

    def _watch_torch(self, torch: Any) -> None:
        if not hasattr(torch, "set_num_threads"):  # a module of the model's with the same name
            return
        self._set_torch_count = real = torch.set_num_threads

        @functools.wraps(real)
        def set_num_threads(count: int) -> None:
            if not self._is_held or count < 1:
                real(count)
            self._torch_count = count

        torch.set_num_threads = set_num_threads
        if self._is_held:
            self._note_torch_count()
            self._resize_torch()

    def _note_torch_count(self) -> None:
        """Keeps a count that torch got by a variable, or straight through OpenMP."""
        if self._set_torch_count is not None and self._torch_count is None:
            current = sys.modules["torch"].get_num_threads()
            if current != self.count or self._is_set(_TORCH_VARIABLES):
                self._torch_count = current

    def _resize_torch(self) -> None:
        if self._set_torch_count is not None:
            self._set_torch_count(1 if self._is_held else self._torch_count or self.count)

    def _watch_onnxruntime(self, onnxruntime: Any) -> None:
        """ONNX Runtime ignores OMP_NUM_THREADS and the CPU quota, and sizes a pool only once."""
        if not hasattr(onnxruntime, "InferenceSession"):
            return
        real = onnxruntime.InferenceSession.__init__

        @functools.wraps(real)
        def initialize(
            session: Any, path_or_bytes: Any, sess_options: Any = None, *rest: Any, **named: Any
        ) -> None:
            options = sess_options or onnxruntime.SessionOptions()
            if "ORT_INTRA_OP_NUM_THREADS" not in os.environ:
                self._has_sized_session |= not (options.intra_op_num_threads or self._is_held)
                options.intra_op_num_threads = options.intra_op_num_threads or self.count
            if "ORT_INTER_OP_NUM_THREADS" not in os.environ:
                options.inter_op_num_threads = options.inter_op_num_threads or self.count
            try:
                options.get_session_config_entry(_STOP_SPINNING)
            except RuntimeError:  # it has no such entry
                options.add_session_config_entry(_STOP_SPINNING, "1")
            real(session, path_or_bytes, options, *rest, **named)

        onnxruntime.InferenceSession.__init__ = initialize


def _suggest(variable: str, value: object) -> None:
    if variable not in os.environ:
        os.putenv(variable, str(value))


thread_budget = ThreadBudget()
