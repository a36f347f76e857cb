"""Which plots a table gets."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from batchyard.report import columns
from batchyard.report.plots import COLOURS, IDEAL, Bar, BarPlot, Line, LinePlot, Plot, Point, Styles, thinned
from batchyard.report.proposal import device_name
from batchyard.report.tables import Table
from batchyard.runs.rates import finite
from batchyard.spec.actions import PlotSpec
from batchyard.spec.metrics import METRICS, metric_of

_MOST_BARS = 40
_LOSSES = (
    PlotSpec(y="eval_loss", x="step", title="Validation loss"),
    PlotSpec(y="loss", x="step", title="Training loss"),
)
# Of each set of metrics, the first that some run has is plotted.
_SPEEDS = (
    {"tokens_per_second": "Speed", "tokens_per_second_per_gpu": "Speed of a device"},
    {"peak_memory_gib": "Peak memory of a device", "gpu_memory_gib": "Most GPU memory in use"},
    {"tflops_per_gpu": "Work rate of a device"},
    {"projected_cost": "Projected cost"},
)


def all_plots(table: Table, styles: Styles) -> list[Plot]:
    return [*scaling_plots(table, styles), *result_plots(table, styles), *speed_plots(table, styles)]


def result_plots(table: Table, styles: Styles) -> Iterator[Plot]:
    """Plot the scores, what the action asks for, and the losses."""
    own = table.spec.plots
    if table.comparison:
        yield from _scores(table, styles)
    else:
        for name in table.metric_names():
            is_score = name in METRICS and name != "eval_loss"
            has_interval = any(f"{name}_low" in entry.metrics for entry in table.entries)
            if (is_score or has_interval) and all(plot.y != name for plot in own):
                yield from _bars(table, name, table.heading(name), with_sets=True)
    for plot in (*own, *_LOSSES):
        title = plot.title or table.heading(plot.y)
        if plot.x is None:
            yield from _bars(table, plot.y, title)
        else:
            curves = (
                _curve(entry.sets, plot.x, plot.y) or _curve(entry.steps, plot.x, plot.y) for entry in table.entries
            )
            plotted = LinePlot(title, plot.x, table.heading(plot.y), [], plot.x != "step", "x" * plot.log_x)
            yield from _lines(table, styles, plotted, curves)


def speed_plots(table: Table, styles: Styles) -> Iterator[Plot]:
    for titles in _SPEEDS:
        if found := [name for name in titles if any(entry.number(name) for entry in table.entries)]:
            yield from _bars(table, found[0], titles[found[0]])
    use = LinePlot("GPU use on the first node", "minutes", "GPU use %", [])
    yield from _lines(table, styles, use, [entry.gpu_use for entry in table.entries])


def scaling_plots(table: Table, styles: Styles) -> Iterator[Plot]:
    for kind in ("strong", "weak"):
        if not (studies := [study for study in table.studies if study.kind == kind]):
            continue
        shown = studies[: len(COLOURS)]
        counts = sorted({point.entry.devices for study in shown for point in study.points})
        # Each study's speed-up is over its own smallest run.
        speedups: list[Line] = []
        for fewest in sorted({min(point.entry.devices for point in study.points) for study in shown}):
            ideal: list[Point] = [(count, count / fewest) for count in counts if count >= fewest]
            speedups.append(Line(f"ideal from {fewest}" if speedups else "ideal", IDEAL, ideal))
        efficiencies = [Line("ideal", IDEAL, [(count, 100) for count in counts])]
        for study in shown:
            label, style = study.label or "measured", styles["scaling", table.kind, study.label]
            speedups.append(Line(label, style, [(point.entry.devices, point.speedup) for point in study.points]))
            efficiencies.append(Line(label, style, [(at.entry.devices, 100 * at.efficiency) for at in study.points]))
        x_title = device_name(studies[0].points[0].entry)
        for name, unit, lines, log_axes in (("speed-up", "", speedups, "xy"), ("efficiency", " %", efficiencies, "x")):
            title = _titled(f"{kind.capitalize()} scaling: {name}", len(shown), len(studies))
            yield LinePlot(title, x_title, name + unit, lines, log_axes=log_axes)


def _titled(title: str, shown: int, of: int) -> str:
    return columns.plain(f"{title} (the first {shown} of {of:,})" if shown < of else title)


def _curve(rows: Iterable[dict[str, Any]], x: str, y: str) -> list[Point]:
    return sorted((row[x], row[y]) for row in rows if finite(row.get(x)) is not None and finite(row.get(y)) is not None)


def _lines(table: Table, styles: Styles, plot: LinePlot, curves: Iterable[Sequence[Point]]) -> Iterator[Plot]:
    # One at a time, as each may have a million points until it is thinned.
    drawn = ([point for point in points if point[0] > 0] if plot.log_axes else points for points in curves)
    thin = {place: thinned(points) for place, points in enumerate(drawn) if points}
    places = list(thin)
    if any(len(points) > 1 for points in thin.values()):
        shown = places[: len(COLOURS)]
        lines = [Line(table.labels.of(n), styles[table.entries[n].id], thin[n]) for n in shown]
        titles = _titled(plot.title, len(shown), len(places)), columns.plain(plot.x_title), columns.plain(plot.y_title)
        yield LinePlot(*titles, lines, plot.from_zero, plot.log_axes)


def _bar(label: str, name: str, metrics: dict[str, Any], absent: str) -> Bar:
    value, low, high, spread = (finite(metrics.get(name + end)) for end in ("", "_low", "_high", "_std"))
    interval = None if low is None or high is None else (low, high)
    if value is not None and spread is not None and name in METRICS:
        interval = (value - spread, value + spread)
    return Bar(label, value, columns.cell(name, metrics) or absent, interval)


def _bar_plot(title: str, x_title: str, bars: Sequence[Bar]) -> Iterator[Plot]:
    if any(bar.value is not None for bar in bars[:_MOST_BARS]):
        kinds = {"standard deviation" if "±" in bar.text else "95% interval" for bar in bars if bar.interval}
        x_title += f", with its {' or '.join(sorted(kinds))}" if kinds else ""
        yield BarPlot(_titled(title, _MOST_BARS, len(bars)), columns.plain(x_title), bars[:_MOST_BARS])


def _scores(table: Table, styles: Styles) -> Iterator[Plot]:
    """Plot each score on each test set, and by step where checkpoints were evaluated."""
    comparison = table.comparison
    assert comparison
    checkpoints = comparison.by_step()
    for digest, of_set in comparison.sets.items():
        for name in comparison.metrics:
            parts = ((system, system.scores.get((digest, name))) for system in comparison.systems)
            bars = [_bar(comparison.label(system), name, part.metrics, "not given") for system, part in parts if part]
            title = f"{table.heading(name)} on {of_set}"
            axis = columns.plain(table.heading(name)) + " (lower is better)" * metric_of(name).lower_is_better
            yield from _bar_plot(title, axis, bars)
            lines = []
            for label, steps in list(checkpoints.items())[: len(COLOURS)]:
                points = [(step, value) for step, one in steps if (value := one.value(digest, name)) is not None]
                lines += [Line(label, styles["by step", label], points)] if len(points) > 1 else []
            if lines:
                yield LinePlot(_titled(f"{title}, by step", len(COLOURS), len(checkpoints)), "step", axis, lines, False)


def _bars(table: Table, name: str, title: str, *, with_sets: bool = False) -> Iterator[Plot]:
    """Plot a metric as a bar for each run, or with `with_sets` for each of its test sets."""
    bars = []
    for place, entry in enumerate(table.entries):
        parts = [part for part in entry.sets if with_sets and name in part]
        for metrics in parts or [entry.metrics]:
            label = table.labels.of(place) + (f", {columns.plain(metrics['name'])}" if parts else "")
            bars.append(_bar(label, name, metrics, "not given" if entry.state in ("completed", "log") else entry.state))
    units = sorted({entry.cost_unit for entry in table.entries if entry.cost_unit}) if name == "projected_cost" else []
    # Two sites' units cannot share an axis.
    if len(units) < 2:
        yield from _bar_plot(title, table.heading(name) + "".join(f" ({unit})" for unit in units), bars)
