"""Which plots a table gets."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from batchyard.report import columns
from batchyard.report.entries import Entry
from batchyard.report.plots import COLOURS, Bar, Line, Point, add, bar_plot, line_plot
from batchyard.report.settings import differing
from batchyard.report.tables import Table
from batchyard.runs.rates import finite
from batchyard.spec.metrics import TRANSLATION_METRICS

_MOST_BARS = 40
_GREY = "#8a94a0"
# Of each set of metrics, the first that some run has is plotted.
_BARS = (
    {
        "tokens_per_second": "Speed, in tokens a second",
        "tokens_per_second_per_gpu": "Speed, in tokens a second on each GPU",
        "records_per_second": "Speed, in records a second",
        "output_tokens_per_second": "Speed, in output tokens a second",
    },
    {"peak_memory_gib": "Peak memory of a device, in GiB", "gpu_memory_gib": "Most GPU memory in use, in GiB"},
    {"tflops_per_gpu": "Work rate of a device, in TFLOP/s"},
    {"projected_cost": "Projected cost"},
    {"perplexity": "Perplexity (lower is better)"},
    {"auroc": "AUROC"},
)


def coloured(table: Table) -> Iterator[tuple[Entry, str]]:
    return zip(table.entries, itertools.cycle(COLOURS))


def add_figures(parent: Element, table: Table) -> None:
    for kind in ("strong", "weak"):
        _scaling(parent, table, kind)
    for titles in _BARS:
        if found := [name for name in titles if any(entry.number(name) for entry in table.entries)]:
            _bars(parent, table, found[0], titles[found[0]], with_sets=found[0] == "perplexity")
    for name in table.metric_names():
        has_interval = name != "perplexity" and any(f"{name}_low" in entry.metrics for entry in table.entries)
        if has_interval or name.removesuffix("_difference") in TRANSLATION_METRICS:
            _bars(parent, table, name, columns.plain(table.heading(name)), with_sets=True)
    for name, title in (("output_tokens_per_second", "Output tokens a second"), ("ttft_ms_p50", "First token, in ms")):
        _lines(
            parent, table, title, "concurrency", [_curve(entry.sets, "concurrency", name) for entry in table.entries]
        )
    for name, title in (("loss", "Training loss"), ("eval_loss", "Validation loss")):
        _lines(parent, table, title, "step", [_curve(entry.steps, "step", name) for entry in table.entries])
    _lines(
        parent, table, "GPU use on the first node, in percent", "minutes", [entry.gpu_use for entry in table.entries]
    )


def _figure(parent: Element, title: str, shown: int, of: int) -> Element:
    figure = add(parent, "figure")
    add(figure, "figcaption", f"{title} (the first {shown} of {of:,})" if shown < of else title)
    return figure


def _curve(rows: Sequence[dict[str, Any]], x: str, y: str) -> list[Point]:
    return sorted((row[x], row[y]) for row in rows if finite(row.get(x)) is not None and finite(row.get(y)) is not None)


def _lines(parent: Element, table: Table, title: str, x_name: str, curves: Sequence[Sequence[Point]]) -> None:
    pairs = zip(coloured(table), curves, strict=True)
    lines = [Line(table.label(entry), colour, points) for (entry, colour), points in pairs if points]
    if any(len(line.points) > 1 for line in lines):
        figure, doubling = _figure(parent, title, len(COLOURS), len(lines)), "x" if x_name == "concurrency" else ""
        line_plot(figure, lines[: len(COLOURS)], x_name, from_zero=x_name != "step", doubling=doubling)


def _bars(parent: Element, table: Table, name: str, title: str, *, with_sets: bool) -> None:
    bars = []
    for entry, colour in coloured(table):
        parts = [part for part in entry.sets if with_sets and name in part]
        for metrics in parts or [entry.metrics]:
            label = table.label(entry) + (f", {columns.plain(metrics['name'])}" if parts else "")
            value, low, high = (finite(metrics.get(name + end)) for end in ("", "_low", "_high"))
            text = columns.cell(name, metrics) or ("not given" if entry.state in ("completed", "log") else entry.state)
            interval = None if low is None or high is None else (low, high)
            bars.append(Bar(label, colour, value, text, interval))
    units = sorted({entry.cost_unit for entry in table.entries if entry.cost_unit}) if name == "projected_cost" else []
    # Two sites' units cannot share an axis.
    if any(bar.value is not None for bar in bars[:_MOST_BARS]) and len(units) < 2:
        title += ", with its 95% interval" * any(bar.interval for bar in bars) + "".join(f", in {u}" for u in units)
        bar_plot(_figure(parent, title, _MOST_BARS, len(bars)), bars[:_MOST_BARS])


def _scaling(parent: Element, table: Table, kind: str) -> None:
    if not (studies := [study for study in table.studies if study.kind == kind]):
        return
    keys = differing([study.points[0].entry.settings for study in studies])
    shown = list(zip(studies, COLOURS, strict=False))
    counts = sorted({point.entry.devices for study, _ in shown for point in study.points})
    speedups = [Line("ideal", _GREY, [(count, count / counts[0]) for count in counts], dashed=True)]
    efficiencies = [Line("ideal", _GREY, [(count, 100) for count in counts], dashed=True)]
    for study, colour in shown:
        label = table.label(study.points[0].entry, keys) if keys else "measured"
        speedups.append(Line(label, colour, [(point.entry.devices, point.speedup) for point in study.points]))
        efficiencies.append(Line(label, colour, [(at.entry.devices, 100 * at.efficiency) for at in study.points]))
    x_name = "GPUs" if studies[0].points[0].entry.settings["resources.gpus_per_node"] else "ranks"
    for title, lines, doubling in (("speed-up", speedups, "xy"), ("efficiency, in percent", efficiencies, "x")):
        figure = _figure(parent, f"{kind.capitalize()} scaling: {title}", len(shown), len(studies))
        line_plot(figure, lines, x_name, from_zero=True, doubling=doubling)
