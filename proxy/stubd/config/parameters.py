"""Finds the keys under `parameters` that are probably misspellings of those that stubd reads."""

import difflib
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from stubd.base.schemas import ModelConfig
from stubd.config.faults import Fault, Faults

_OF_EVERY_MODEL = """
    EXECUTE_TIMEOUT_SECONDS INITIALIZE_TIMEOUT_SECONDS MAX_MEMORY_MB MAX_REQUESTS SPARE_INSTANCES
    MAX_CONCURRENT_EXECUTES ISOLATE_ERRORS EXECUTION_ENV_PATH FORCE_CPU_ONLY_INPUT_TENSORS
    STALL_SECONDS THREADS_PER_INSTANCE BATCH_BY_SIZE SHARE_WEIGHTS MIN_INSTANCES MAX_INSTANCES
    SCALE_DOWN_SECONDS
"""
_BY_BACKEND = {
    "python": "",
    "onnxruntime": """
        intra_op_thread_count inter_op_thread_count execution_mode enable_mem_arena
        enable_mem_pattern
    """,
    "pytorch": """
        INTRA_OP_THREAD_COUNT INTER_OP_THREAD_COUNT NUM_THREADS NUM_INTEROP_THREADS INFERENCE_MODE
        DISABLE_OPTIMIZED_EXECUTION DISABLE_CUDNN MODEL_CLASS TORCH_COMPILE_OPTIONAL_PARAMETERS
    """,
    "tensorflow": "TF_SIGNATURE_DEF TF_GRAPH_TAG TF_NUM_INTRA_THREADS TF_NUM_INTER_THREADS",
}
_LEAST_LIKENESS = 0.85  # MAX_REQUEST has 0.96 with MAX_REQUESTS, and MAX_RESULTS has 0.78


def misspelt_parameters(config: ModelConfig, code: Iterable[Path]) -> Faults:
    """Yields a warning for each likely misspelling, unless a file in `code` names that key."""
    if config.backend not in _BY_BACKEND:  # its code is elsewhere, or it is an ensemble
        return
    known = f"{_OF_EVERY_MODEL} {_BY_BACKEND[config.backend]}".split()
    unused = {name.upper(): name for name in known if name not in config.parameters}
    suspects = {
        key: unused[nearest]
        for key in sorted(config.parameters.keys() - set(known))
        if (nearest := _nearest(key, unused))
    }
    for file in code if suspects else ():
        with suppress(OSError):
            text = file.read_text(encoding="latin-1")
            for key in list(suspects):
                if re.search(rf"(?<!\w){re.escape(key)}(?!\w)", text):
                    del suspects[key]
    for key, meant in suspects.items():
        yield Fault(
            ("parameters", key),
            f"parameter {key} of model '{config.name}' is unknown to stubd, and the model's code "
            f"does not name it. Did you mean {meant}?",
        )


def _nearest(key: str, names: Iterable[str]) -> str | None:
    key = re.sub(r"[-. ]", "_", key.strip().upper())
    close = difflib.get_close_matches(key, names, n=1, cutoff=_LEAST_LIKENESS)
    # Such as EXECUTE_TIMEOUT, which lacks only the last word.
    shortened = [name for name in names if "_" in key and name.rpartition("_")[0] == key]
    return next(iter(close + shortened), None)
