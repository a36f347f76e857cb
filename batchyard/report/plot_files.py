"""Plots as SVG and PDF for print, drawn by Matplotlib at the width of a paper's column."""

import io
import itertools
import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter

from batchyard.report.figures import all_plots
from batchyard.report.plots import BAR_COLOUR, COLOURS, MOST_MARKED, BarPlot, LinePlot, Styles
from batchyard.report.tables import Table

_INCHES, _LABEL_CHARACTERS = 3.3, 52
# Each colour has a marker, so that curves can be told apart in grey too.
_MARKERS = dict(zip(COLOURS, "os^DvPX*", strict=True))
_STYLE: Any = {
    "font.size": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e1e4e8",
    # Publishers refuse the default, Type 3.
    "pdf.fonttype": 42,
    # A user's dollar signs stay text.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.hashsalt": "batchyard",
}
# Without a date, the same runs give the same bytes.
_FORMATS = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def as_files(tables: Sequence[Table]) -> tuple[dict[str, bytes], bool]:
    """Return each plot's files by name, and whether the font lacked a character. Titles are left to captions."""
    found, styles = dict[str, bytes](), Styles()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kind, plot in ((table.kind, plot) for table in tables for plot in all_plots(table, styles)):
            figure = _lines(plot) if isinstance(plot, LinePlot) else _bars(plot)
            stem = re.sub(r"\W+", "-", f"{kind} {plot.title}".lower().replace("+", "p"))[:60].strip("-")
            stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
            stem = next(one for one in stems if f"{one}.svg" not in found)
            for suffix, metadata in _FORMATS.items():
                figure.savefig(content := io.BytesIO(), format=suffix, metadata={"Title": plot.title, **metadata})
                found[f"{stem}.{suffix}"] = content.getvalue()
    return found, any("missing from" in str(warning.message) for warning in caught)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _LABEL_CHARACTERS)


def _lines(plot: LinePlot) -> Figure:
    labels = [_wrapped(line.label) for line in plot.lines]
    columns = 2 if max(map(len, labels)) < _LABEL_CHARACTERS // 2 - 4 else 1
    legend_lines = sum(label.count("\n") + 1 for label in labels) / columns
    figure = Figure((_INCHES, 2.2 + 0.15 * legend_lines), layout="constrained")
    axes, curves = figure.subplots(), []
    for line in plot.lines:
        marker = _MARKERS.get(line.style.colour, "")
        every = 1 if len(line.points) <= MOST_MARKED else len(line.points) // 8
        looks: Any = {"color": line.style.colour, "linestyle": (0, line.style.dashes) if line.style.dashes else "-"}
        curves += axes.plot(*zip(*line.points, strict=True), lw=1.1, marker=marker, ms=3, markevery=every, **looks)
    xs = sorted({x for line in plot.lines for x, _ in line.points})
    if "x" in plot.log_axes:
        axes.set_xscale("log", base=2)
        axes.set_xticks(xs, [f"{x:,g}" for x in xs])
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=plot.x_title == "step"))
    if "y" in plot.log_axes:
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    elif plot.from_zero:
        axes.update_datalim([(xs[0], 0)])
        axes.autoscale_view()
        axes.set_ylim(bottom=min(0, *(y for line in plot.lines for _, y in line.points)))
    axes.set(xlabel=plot.x_title, ylabel=plot.y_title)
    axes.grid(axis="y")
    figure.legend(curves, labels, loc="outside lower center", ncols=columns)
    return figure


def _bars(plot: BarPlot) -> Figure:
    texts = [_wrapped(f"{bar.label}: {bar.text}") for bar in plot.bars]
    lines = max(text.count("\n") + 1 for text in texts)
    figure = Figure((_INCHES, 0.55 + (0.21 + 0.12 * lines) * len(texts)), layout="constrained")
    axes = figure.subplots()
    for place, (bar, text) in enumerate(zip(plot.bars, texts, strict=True)):
        at: Any = {"xycoords": ("axes fraction", "data"), "xytext": (2, 5), "textcoords": "offset points"}
        axes.annotate(text, (0, place), fontsize=7, va="bottom", **at)
        if bar.value is not None and plot.has_intervals:
            axes.plot(bar.interval or (), [place] * len(bar.interval or ()), "|-", color=BAR_COLOUR, lw=1, ms=5)
            axes.plot(bar.value, place, "o", color=BAR_COLOUR, ms=3.5)
        elif bar.value is not None:
            axes.barh(place, bar.value, 0.3 / lines**0.5, color=BAR_COLOUR)
    axes.set(ylim=(len(texts) - 0.7, -0.8), yticks=[], xlabel=_wrapped(plot.x_title))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.7g}"))
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    return figure
