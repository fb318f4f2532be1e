"""Python stacks as records hold them, and the frame in them that a model's author should see."""

from __future__ import annotations

import os
import re
import tokenize
from typing import TypedDict

_HEADING = re.compile(r"(Current thread|Thread|Stack)\b(.*?) ?\(most recent call first\):")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_STUB_CODE = re.compile(r"^<frozen |/(stubd_stub|stubd_shm)/(?!backends/)")
_LONGEST_SOURCE = 300


class Frame(TypedDict):
    file: str
    line: int
    function: str
    source: str | None


class Thread(TypedDict):
    name: str
    current: bool  # whether it is the one that brought the death about
    frames: list[Frame]  # outermost first


def parse_faulthandler(text: str, *, self_inflicted: bool) -> list[Thread]:
    """Parses stacks. Unless `self_inflicted`, the "current" thread only took a signal."""
    threads: list[Thread] = []
    for line in text.splitlines():
        if heading := _HEADING.fullmatch(line):
            name = re.sub(r"^0x0+", "0x", heading[2].strip().removeprefix("called sys.exit"))
            current = self_inflicted and heading[1] != "Thread"
            threads.append({"name": name, "current": current, "frames": []})
        elif threads and (found := _FRAME.fullmatch(line)):
            file, function = _unescaped(found[1]), _unescaped(found[3])
            number = int(found[2]) if found[2].isdecimal() else 0
            frame = Frame(file=file, line=number, function=function, source=None)
            threads[-1]["frames"].insert(0, frame)
    return threads


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(min(int(found[1][1:], 16), 0x10FFFF)), text)


def is_stub_code(frame: Frame) -> bool:
    return _STUB_CODE.search(frame["file"]) is not None


def is_model_code(frame: Frame, model_folder: str) -> bool:
    inside = frame["file"].removeprefix(model_folder + os.sep)
    return inside != frame["file"] and "site-packages" not in inside


def by_interest(threads: list[Thread], model_folder: str) -> list[Thread]:
    """Sorts threads: the one that died, those in a model's hook, then others in its code."""

    def rank(thread: Thread) -> tuple[bool, ...]:
        own = [each["function"] for each in thread["frames"] if is_model_code(each, model_folder)]
        in_hook = any(name.endswith(("execute", "initialize", "finalize")) for name in own)
        return thread["current"], in_hook, bool(own)

    return sorted(threads, key=rank, reverse=True)


def culprit(thread: Thread, model_folder: str) -> Frame | None:
    """Returns the innermost frame of the model's code, or else of a library that it runs."""
    frames = thread["frames"]
    own = [frame for frame in frames if is_model_code(frame, model_folder)]
    if not own and thread["current"]:
        own = [frame for frame in frames if not is_stub_code(frame)]
    return own[-1] if own else None


def add_source_lines(threads: list[Thread]) -> None:
    """Adds each frame's source. `linecache` is avoided, as it would keep an edited file."""
    frames = [frame for thread in threads for frame in thread["frames"]]
    files = {path: _lines_of(path) for path in {frame["file"] for frame in frames}}
    for frame in frames:
        lines = files[frame["file"]]
        if 0 < frame["line"] <= len(lines):
            frame["source"] = lines[frame["line"] - 1].strip()[:_LONGEST_SOURCE]


def _lines_of(path: str) -> list[str]:
    if not os.path.isfile(path):
        return []
    try:
        with tokenize.open(path) as file:
            return file.readlines()
    except (OSError, SyntaxError, ValueError):
        return []
