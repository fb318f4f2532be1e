"""Recognises the errors of code that was written for NumPy 1, which is what Triton has."""

import re
import sys

# NumPy keeps a list of most names that 2.0 removed. These went without an entry, or later.
_UNLISTED_NAMES = """
    AxisError ComplexWarning ModuleDeprecationWarning NAN RankWarning TooHardError
    VisibleDeprecationWarning MAXDIMS bool8 bytes0 chararray compat cumproduct disp in1d int0 math
    msort object0 product row_stack str0 trapz uint0 void0
"""
_MISSING_NAME = re.compile(
    r"module 'numpy' has no attribute '(\w+)'|cannot import name '(\w+)' from 'numpy'"
)
_MESSAGES = "|".join(
    [
        r"was removed (from .* )?in (the )?NumPy 2",
        r"only 0-dimensional arrays can be converted to Python scalars",
        r"format: a (real )?number is required, not numpy\.ndarray",
        r"'numpy\.\w+' object has no attribute '(itemset|newbyteorder|ptp|tostring)'",
        r"(No module named|from|module) 'numpy\.(compat|core|lib)\b",
        r"data type '(float_|complex_|string_|unicode_|longfloat|cfloat)' not understood",
        r"(reshape|percentile|quantile|save)\(\) got an unexpected keyword argument "
        r"'(newshape|interpolation|fix_imports)'",
        r"Unable to avoid copy while creating an array",
        r"The binary mode of fromstring is removed",
        r"Python integer -?\d+ out of bounds for u?int",
        r"can_cast\(\) does not support Python",
        r"Calling nonzero on 0d arrays is not allowed",
        r"The truth value of an empty array is ambiguous",
        r"Calling np\.sum\(generator\) is deprecated",
        # A package that was compiled for NumPy 1.
        r"numpy\.dtype size changed|_ARRAY_API not found|compiled using NumPy 1",
        r"numpy\.core\.\w+ failed to import",
    ]
)


def numpy_advice(message: str) -> str:
    """Returns advice for an error with this message, or "" if NumPy 2 is not its cause."""
    np = sys.modules.get("numpy")
    if np is None or np.__version__.startswith("1."):
        return ""
    if missing := _MISSING_NAME.search(message):
        removed = *getattr(np, "__expired_attributes__", ()), *_UNLISTED_NAMES.split()
        if (missing[1] or missing[2]) not in removed:
            return ""
    elif not re.search(_MESSAGES, message):
        return ""
    return (
        f"This model runs on NumPy {np.__version__}, and may have been written for NumPy 1. To pin "
        "that, put the line numpy<2 in a requirements.txt in the model's folder, and start the "
        "server with --install-requirements. With EXECUTION_ENV_PATH, install 'numpy<2' in that "
        "environment instead."
    )
