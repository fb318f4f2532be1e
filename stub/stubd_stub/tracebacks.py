"""A model's exception in words: short for the client, whole for the log."""

import os
import traceback

from stubd_stub.numpy_advice import numpy_advice

_OUR_FOLDER = os.path.dirname(__file__) + os.sep


def headline(error: BaseException) -> str:
    """Returns an exception's type and message. As in Triton, the type has no module."""
    summary, advice = _summary(error), _advice(error)
    return f"{summary.removesuffix('.')}. {advice}" if advice else summary


def model_traceback(error: BaseException) -> str:
    """The traceback from the model's first frame on."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = _model_frames(report.stack)
    return "".join([*report.format(), _advice(error)]).rstrip()


def location(error: BaseException, folder: str) -> tuple[str, int] | None:
    """The innermost file and line of an error that lie in the model's folder."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    for filename, line in reversed(places):
        if filename.startswith(folder + os.sep):
            return os.path.relpath(filename, os.path.dirname(folder)), line or 0
    return None


def _summary(error: BaseException) -> str:
    lines = traceback.format_exception_only(error)
    first = next(line for line in lines if not line.startswith(" "))
    return first.strip().removeprefix(f"{type(error).__module__}.")


def _advice(error: BaseException) -> str:
    """Returns advice on NumPy 2 for an error or its cause, as libraries wrap NumPy's errors."""
    chain = [error] if error.__cause__ is None else [error, error.__cause__]
    return next(filter(None, (numpy_advice(_summary(each)) for each in chain)), "")


def _model_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    return [frame for frame in stack if not frame.filename.startswith((_OUR_FOLDER, "<frozen "))]
