"""Draws groups of runs as lines with bands, with one colour and marker for each variant."""

import itertools
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter, NullLocator

from softmax_lab.studies.estimates import Estimate, range_of
from softmax_lab.studies.labels import LINES_IN_A_PANEL
from softmax_lab.studies.tables import one_line

Line = Mapping[Any, Estimate]

_PANEL_INCHES = (3.9, 2.9)
_MOST_COLUMNS = 3
_MOST_MARKERS = 12
"""A line with more points than this gets only a few markers."""
_LEGEND_CHARACTER_INCHES, _LEGEND_ROW_INCHES, _LEGEND_WRAP = 0.075, 0.21, 56
_MARKERS, _DASHES = "os^Dv<>PXp", ("-", "--", "-.", ":")
_STYLES: list[dict[str, Any]] = [
    {
        "color": color,
        "marker": _MARKERS[(index + lap) % len(_MARKERS)],
        "linestyle": _DASHES[(index + lap) % len(_DASHES)],
        # Markers are hollow and differ in shape, so that lines which coincide all show.
        "markerfacecolor": "none",
        "markersize": 6,
        "linewidth": 1.3,
    }
    for lap in range(6)
    for index, color in enumerate(mpl.color_sequences["tab10"])
]
_GUIDES: dict[str, dict[str, Any]] = {
    "Training length": {"color": "0.35", "linestyle": (0, (6, 3)), "linewidth": 0.9},
    "Chance": {"color": "0.35", "linestyle": (0, (1, 2)), "linewidth": 0.9},
}
_BANDS = "Means over seeds, with 95% intervals that are clipped to the range of the seeds."


class Plot(NamedTuple):
    """One quantity against another.

    Attributes:
        lines: For each group, its estimate at each x.
        speeds: Where each line is one point whose x is a speed, the estimates of those.
        train_lengths, chances: By the index of a group, the x and the y at which to draw a guide.
    """

    x_label: str
    metric: str
    lines: Sequence[Line]
    log_x: bool = False
    speeds: Sequence[Estimate | None] | None = None
    train_lengths: Mapping[int, float] = {}
    chances: Mapping[int, float] = {}


def figure(plots: Sequence[Plot], names: Sequence[tuple[str, str]]) -> Figure:
    """Each plot in one panel or more, over a legend. `names` has each group's title and label."""
    labels = list(dict.fromkeys(label for _, label in names))
    styles = dict(zip(labels, _STYLES, strict=False))
    panels = [
        (plot, title, members) for plot in plots for title, members in _panels(plot, names, styles)
    ]
    drawn = {names[index][1] for _, _, members in panels for index in members}
    entries = {_wrapped(label): style for label, style in styles.items() if label in drawn - {""}}
    guides = [any(plot.train_lengths for plot in plots), any(plot.chances for plot in plots)]
    entries |= dict(itertools.compress(_GUIDES.items(), guides))

    per_plot = math.ceil(len(panels) / len(plots))
    columns = per_plot if per_plot > 1 else len(plots)
    columns = 2 if columns == 4 else min(max(columns, 1), _MOST_COLUMNS)
    rows, width = math.ceil(len(panels) / columns), max(columns * _PANEL_INCHES[0], 5.8)
    longest = max((len(line) for text in entries for line in text.splitlines()), default=0)
    across = max(1, int(width / (0.8 + _LEGEND_CHARACTER_INCHES * longest)))
    tallest = max((text.count("\n") + 1 for text in entries), default=0)
    legend_height = _LEGEND_ROW_INCHES * (math.ceil(len(entries) / across) * tallest + 1)
    whole = Figure(figsize=(width, rows * _PANEL_INCHES[1] + legend_height), layout="constrained")

    numbered = enumerate(panels, start=1)
    for _, own in itertools.groupby(numbered, key=lambda panel: id(panel[1][0])):
        row: list[Axes] = []
        for place, (plot, title, members) in own:
            axes = whole.add_subplot(rows, columns, place, sharey=row[0] if row else None)
            axes.set_title(_wrapped(title))
            _draw(axes, plot, {index: styles[names[index][1]] for index in members})
            row.append(axes)
        _scale_y(row[0], plot)
    if entries:
        handles = [Line2D([], [], label=text, **style) for text, style in entries.items()]
        heading = f"The first {len(styles)} of {len(labels)}" if len(labels) > len(styles) else None
        options = {"ncols": across, "title": heading, "frameon": False, "handlelength": 3}
        whole.legend(handles=handles, loc="outside lower center", **options)
    if any(y.n > 1 for plot in plots for line in plot.lines for y in line.values()):
        whole.suptitle(_BANDS, fontsize="small", color="0.35")
    return whole


def _panels(
    plot: Plot, names: Sequence[tuple[str, str]], styles: Mapping[str, Any]
) -> list[tuple[str, list[int]]]:
    """Each panel's title and the indices of its groups. A crowded one is dealt out over several."""
    by_title: dict[str, list[int]] = {}
    for index, (title, label) in enumerate(names):
        if plot.lines[index] and label in styles:
            by_title.setdefault(title, []).append(index)
    most = len(styles) if plot.speeds else LINES_IN_A_PANEL
    return [
        (title, part.tolist())
        for title, members in by_title.items()
        for part in np.array_split(members, math.ceil(len(members) / most))
    ]


def _draw(axes: Axes, plot: Plot, styles: Mapping[int, dict[str, Any]]) -> None:
    """The lines of one panel, each with its band, and the guides."""
    axes.set(xlabel=_readable(plot.x_label), ylabel=_readable(plot.metric))
    axes.set_xscale("log" if plot.log_x else "linear")
    places = sorted({x for index in styles for x in plot.lines[index]})
    for turn, (index, style) in enumerate(styles.items()):
        x, color = list(plot.lines[index]), style["color"]
        mean, low, high = np.array([(y.mean, *y.band) for y in plot.lines[index].values()]).T
        gap = max(1, len(x) // (4 * len(styles)))
        marked = None if len(x) <= _MOST_MARKERS else (turn * gap, len(styles) * gap)
        axes.plot(x, mean, **style, markevery=marked)
        if len(x) > 1:
            axes.fill_between(x, low, high, color=color, alpha=0.1, lw=0)
        else:
            axes.vlines(x, low, high, color, lw=0.8, alpha=0.6)
        if plot.speeds and (speed := plot.speeds[index]):
            axes.hlines(mean, *speed.band, color, lw=0.8, alpha=0.6)
    for length in {plot.train_lengths[index] for index in styles if index in plot.train_lengths}:
        axes.axvline(length, **_GUIDES["Training length"], zorder=1)
    for y in {plot.chances[index] for index in styles if index in plot.chances}:
        axes.axhline(y, **_GUIDES["Chance"], zorder=1)
    if plot.log_x:  # The default labels are formulas, and those are turned off.
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xticks(_spaced(places))
    else:
        axes.locator_params(axis="x", nbins=5)


def _spaced(places: Sequence[float]) -> list[float]:
    """As many of these ticks as fit on a logarithmic axis, from the last one down."""
    least, kept = (places[-1] / places[0]) ** (1 / 7), [places[-1]]
    for place in reversed(places[:-1]):
        if kept[-1] / place >= least:
            kept.append(place)
    return kept


def _scale_y(axes: Axes, plot: Plot) -> None:
    """Makes the axis logarithmic for an unbounded metric whose values span a factor of five."""
    ends = [end for line in plot.lines for y in line.values() for end in (y.worst, y.best)]
    ends = list(filter(math.isfinite, ends))
    is_unbounded = math.isinf(range_of(plot.metric)[1]) and "entropy" not in plot.metric
    if ends and is_unbounded and 0 < 5 * min(ends) < max(ends):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=False))


def _readable(name: str) -> str:
    """A metric's name as an axis label.

    >>> _readable("valid/ndcg_at_10")
    'Validation NDCG at 10'
    """
    spelt = {"valid": "validation", "train": "training", "bleu": "BLEU", "ndcg": "NDCG"}
    text = " ".join(spelt.get(word, word) for word in re.split("[/_]", name))
    return text[:1].upper() + text[1:]


def _wrapped(text: str) -> str:
    """Whole on up to three lines. Beyond that, the middle is left out."""
    text, most = one_line(text), 3 * _LEGEND_WRAP - 20
    text = text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"
    return textwrap.fill(text, _LEGEND_WRAP)
