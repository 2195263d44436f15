"""Curves as SVG images. Their titles and legend are the page's, so no user's text enters one."""

import base64
import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

# Told apart with the common kinds of colour blindness, on a light page and on a dark one.
_COLOURS = ("#3b7dd8", "#e08214", "#1a9e77", "#cc5fa0", "#8c6fd6", "#56b4e9", "#b5652b", "#8a929c")
_DASHES = ("solid", "dashed", "dotted")
_MOST_POINTS, _MOST_MARKERS = 300, 16
_GREY = "#808893"
_STYLE = {
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), _GREY),
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **{"axes.grid": True, "axes.grid.axis": "y", "grid.alpha": 0.22, "ytick.left": False, "font.size": 9},
    **{"lines.linewidth": 1.6, "lines.markersize": 3.5, "svg.hashsalt": "tune"},
}


def look_of(index: int) -> tuple[str, str]:
    """A run's colour and kind of line, by names that CSS has too."""
    return _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]


def chart(curves: Mapping[int, Sequence[Sequence[float]]], from_zero: bool) -> str:
    """A data URL, from the (step, value) pairs of each run by its index."""
    with matplotlib.rc_context({**matplotlib.rcParamsDefault, **_STYLE}):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.2, 2.5))
        axes = figure.add_axes((0.15, 0.18, 0.81, 0.78), xlabel="step")
        for index, points in curves.items():
            # The mean of each stretch, since a long run's noise would fill the whole chart.
            stretches = np.array_split(np.array(points, dtype=float), min(len(points), _MOST_POINTS))
            steps, means = np.array([stretch.mean(axis=0) for stretch in stretches]).T
            colour, dash = look_of(index)
            axes.plot(steps, means, color=colour, linestyle=dash, marker="o" if len(points) <= _MOST_MARKERS else "")
        if from_zero:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}"))
        image = io.BytesIO()
        figure.savefig(image, format="svg", transparent=True, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
