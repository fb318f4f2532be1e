"""Draws the ratios as horizontal bars, beside a line at Triton's own speed."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


# Text stays text, and the same results give the same file.
@matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "stubd"})
def draw(ratios: Mapping[str, float], path: Path) -> None:
    figure = Figure(figsize=(8, 0.6 + 0.25 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), list(ratios.values()), height=0.7, color="#3b82c4")
    axes.bar_label(bars, fmt="{:.1f}×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("stubd's speed, where Triton's is 1")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
