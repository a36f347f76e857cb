"""Line and bar plots, as SVG elements of the page."""

import math
from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement

from batchyard.report.plots import BAR_COLOUR, IDEAL, MOST_MARKED, BarPlot, LinePlot, Plot

_WIDTH, _HEIGHT = 520, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 18, 10, 42
_ROW_HEIGHT, _MARGIN, _LONGEST_LABEL = 38, 24, 76


def add(parent: Element, tag: str, text: str | None = None, /, **attributes: Any) -> Element:
    """Add a child element and return it. All text enters a page here, and is escaped when the tree is written."""
    values = {name: f"{value:.1f}" if isinstance(value, float) else str(value) for name, value in attributes.items()}
    child = SubElement(parent, tag, {name.strip("_").replace("_", "-"): value for name, value in values.items()})
    child.text = text
    return child


def _ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Return round numbers that enclose a range, for the ticks of an axis."""
    if high - low <= 1e-9 * abs(high):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= 6)
    step = max(step, 1) if whole else step
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _tick_text(value: float) -> str:
    return f"{value:,.7g}" if abs(value) < 1e6 else f"{value:.3g}"


def add_plot(figure: Element, plot: Plot) -> None:
    if isinstance(plot, LinePlot):
        _add_lines(figure, plot)
    else:
        _add_bars(figure, plot)


def _add_lines(figure: Element, plot: LinePlot) -> None:
    xs, ys = zip(*(point for line in plot.lines for point in line.points), strict=True)
    log_axes = plot.log_axes
    x_ticks = sorted(set(xs)) if "x" in log_axes else _ticks(min(xs), max(xs), whole=plot.x_title == "step")
    y_ticks = _ticks(min(0, *ys) if plot.from_zero else min(ys), max(ys))
    if "y" in log_axes:
        y_ticks = [2**power for power in range(math.floor(math.log2(min(ys))), math.ceil(math.log2(max(ys))) + 1)]

    def share(value: float, ticks: Sequence[float], axis: str) -> float:
        first, at, last = map(math.log2 if axis in log_axes else float, (ticks[0], value, ticks[-1]))
        return (at - first) / (last - first or 1)

    def x_pixel(x: float) -> float:
        return _LEFT + share(x, x_ticks, "x") * (_WIDTH - _LEFT - _RIGHT)

    def y_pixel(y: float) -> float:
        return _HEIGHT - _BOTTOM - share(y, y_ticks, "y") * (_HEIGHT - _TOP - _BOTTOM)

    svg = add(figure, "svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    for y in y_ticks:
        add(svg, "line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y_pixel(y), y2=y_pixel(y), class_="grid")
        add(svg, "text", _tick_text(y), x=_LEFT - 8, y=y_pixel(y) + 4, text_anchor="end")
    for x in x_ticks:
        add(svg, "text", _tick_text(x), x=x_pixel(x), y=_HEIGHT - _BOTTOM + 18, text_anchor="middle")
    add(svg, "text", plot.x_title, x=(_WIDTH + _LEFT - _RIGHT) / 2, y=_HEIGHT - 5, class_="axis")
    add(svg, "text", plot.y_title, x=(_BOTTOM - _HEIGHT - _TOP) / 2, y=12, transform="rotate(-90)", class_="axis")
    legend = add(figure, "ul", class_="legend")
    for line in plot.lines:
        path, colour = " ".join(f"{x_pixel(x):.1f},{y_pixel(y):.1f}" for x, y in line.points), line.style.colour
        stroke = {"stroke": colour, "stroke_dasharray": " ".join(str(2 * dash) for dash in line.style.dashes) or "none"}
        add(add(svg, "polyline", points=path, **stroke), "title", line.label)
        for x, y in line.points if len(line.points) <= MOST_MARKED and line.style != IDEAL else ():
            add(svg, "circle", cx=x_pixel(x), cy=y_pixel(y), r=3, fill=colour)
        sample = add(add(legend, "li"), "svg", viewBox="0 0 28 8")
        add(sample, "line", x1=0, x2=28, y1=4, y2=4, stroke_width=3, **stroke)
        sample.tail = line.label


def _add_bars(figure: Element, plot: BarPlot) -> None:
    bars, has_intervals = plot.bars, plot.has_intervals
    values = [value for bar in bars for value in (bar.value, *(bar.interval or ())) if value is not None]
    ticks = _ticks(min(values) if has_intervals else min(0, *values), max(values))
    height = _ROW_HEIGHT * len(bars) + 24
    text_width = 16 + 7 * max(len(bar.text) for bar in bars if bar.value is not None)

    def x_pixel(value: float) -> float:
        return _MARGIN + (value - ticks[0]) / (ticks[-1] - ticks[0]) * (_WIDTH - _MARGIN - text_width)

    svg = add(figure, "svg", viewBox=f"0 0 {_WIDTH} {height + 18}", role="img")
    add(svg, "text", plot.x_title, x=_WIDTH / 2, y=height + 13, class_="axis")
    for tick in ticks:
        add(svg, "line", x1=x_pixel(tick), x2=x_pixel(tick), y1=0, y2=height - 20, class_="grid")
        add(svg, "text", _tick_text(tick), x=x_pixel(tick), y=height - 5, text_anchor="middle")
    for place, bar in enumerate(bars):
        row, y = add(svg, "g"), _ROW_HEIGHT * place + 25
        add(row, "title", f"{bar.label}: {bar.text}")
        label = bar.label if len(bar.label) <= _LONGEST_LABEL else f"{bar.label[: _LONGEST_LABEL - 1]}…"
        add(row, "text", label, x=_MARGIN, y=y - 12, class_="label")
        if bar.value is None:
            add(row, "text", bar.text, x=_MARGIN, y=y + 4, class_="absent")
            continue
        start, end = map(x_pixel, bar.interval or (bar.value if has_intervals else 0, bar.value))
        if has_intervals:
            add(row, "path", d=f"M{start:.1f} {y - 5}v10m0 -5H{end:.1f}m0 -5v10", stroke=BAR_COLOUR)
            add(row, "circle", cx=x_pixel(bar.value), cy=y, r=4, fill=BAR_COLOUR)
        else:
            add(row, "rect", x=min(start, end), y=y - 7, width=abs(end - start), height=14, rx=2, fill=BAR_COLOUR)
        add(row, "text", bar.text, x=max(start, end) + 8, y=y + 4, class_="value")
