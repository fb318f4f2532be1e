"""Draws sampled stacks as SVG. py-spy draws only one process, idle stacks and all."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from html import escape

from stubd.base.log import printable

_WIDTH, _ROW, _LETTER = 1200, 18, 7.3  # pixels
_NARROWEST = 0.5


def flame_graph(title: str, stacks: Mapping[tuple[str, ...], int]) -> str:
    """Callers are above what they call, and a box's width is its share of the samples."""
    samples = Counter[tuple[str, ...]]()  # under each start of a stack
    for stack, count in stacks.items():
        for depth in range(len(stack) + 1):
            samples[(title, *stack[:depth])] += count
    height = _ROW * max(map(len, samples), default=1)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        f'font-family="monospace" font-size="12">\n{"".join(_boxes(samples))}</svg>\n'
    )


def _boxes(samples: Counter[tuple[str, ...]]) -> Iterator[str]:
    total = max(samples.values(), default=1)
    free: dict[tuple[str, ...], float] = {(): 0.0}  # where the next box under each one begins
    for path in sorted(samples):
        width = _WIDTH * samples[path] / total
        x = free[path] = free[path[:-1]]
        free[path[:-1]] += width
        if width >= _NARROWEST:
            label = printable(path[-1]).encode(errors="backslashreplace")
            words, y = label.decode(), _ROW * (len(path) - 1)
            yield (
                f"<g><title>{escape(words)}: {samples[path] / total:.1%}</title>"
                f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_ROW}" stroke="white" '
                f'fill="hsl({zlib.crc32(label) % 50}, 85%, 68%)"/>'
                f'<text x="{x + 3:.1f}" y="{y + 13}">{escape(words[: int(width / _LETTER)])}</text>'
                "</g>\n"
            )
