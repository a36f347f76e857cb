"""A report as one HTML page that needs no script, no other file and no network."""

import dataclasses
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from batchyard.console.messages import counted
from batchyard.console.tables import Column
from batchyard.report import columns, figures
from batchyard.report.grids import Grid, grouped, split_mark
from batchyard.report.labels import short_path
from batchyard.report.plots import Plot, Styles
from batchyard.report.proposal import COSTS, cost_grid, scaling_grids
from batchyard.report.scores import scores_grid
from batchyard.report.sentences import sentence_grids
from batchyard.report.svg import add, add_plot
from batchyard.report.tables import Table

_PAGE_CHARACTERS, _WIDEST_TEXT = 145, 40
_PLACE = ("cluster", "cluster.node.gpu", "resources.nodes", "resources.gpus_per_node", "resources.ranks_per_node")
_OF_SCALING = ("scaling", "speedup", "efficiency")


def by_purpose(tables: Sequence[Table]) -> list[Table]:
    """Sort tables by what the runs were for: scores first, then scaling, then any other figures."""
    return sorted(tables, key=lambda table: (not table.comparison, not table.studies, table.entries[-1].table is None))


def as_html(tables: Sequence[Table]) -> str:
    entries = [run for table in tables for entry in table.entries for run in entry.runs]
    names = list(dict.fromkeys(entry.settings.get("experiment") or entry.kind for entry in entries))
    title = columns.plain(f"Report: {', '.join(names[:3])}" + ", …" * (len(names) > 3))
    page = Element("html", lang="en")
    head, body = add(page, "head"), add(page, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "title", title)
    add(head, "style", Path(__file__).with_name("page.css").read_text(encoding="utf-8"))

    header = add(body, "header")
    add(header, "h1", title)
    facts = [counted(len(entries), "run"), time.strftime("%d %B %Y")]
    for unit in dict.fromkeys(entry.cost_unit for entry in entries if entry.cost_unit):
        total = sum(entry.number("cost") or 0 for entry in entries if entry.cost_unit == unit)
        facts.append(f"{columns.rounded(total)} {unit} spent")
    add(header, "p", " · ".join(facts))
    styles, tables = Styles(), by_purpose(tables)
    for table in tables:
        _add_results(body, table, styles)
    for table in tables:
        _add_sentences(body, table)
    for table in tables:
        _add_details(add(body, "section"), table, styles)
    add(add(body, "footer"), "p", "Made by batchyard.")
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _speeds(table: Table) -> list[str]:
    return [name for name in table.main_names() if name in columns.SPEEDS and name not in table.spec.columns]


def _results(table: Table) -> list[str]:
    return [name for name in table.main_names() if name not in (*_speeds(table), *COSTS, *_OF_SCALING)]


def _is_about_speed(table: Table) -> bool:
    """Tell whether the runs were timed and not scored, as in a benchmark."""
    return bool(table.studies or (_speeds(table) and set(_results(table)) <= {"loss", "trainable_share"}))


def _add_results(body: Element, table: Table, styles: Styles) -> None:
    if not (table.main_names() or table.notes()):
        return
    add(section := add(body, "section"), "h2", table.title)
    if table.comparison:
        _add_grid(section, scores_grid(table, tests_anew=True))
    elif not _is_about_speed(table):
        _add_grid(section, table.grid("", _results(table)))
    for grid in scaling_grids(table):
        _add_grid(section, grid)
    if notes := table.notes():
        listed = add(section, "ul", class_="notes")
        for note in notes:
            add(listed, "li", note)
    _add_plots(section, figures.scaling_plots(table, styles))
    if _is_about_speed(table):
        _add_speeds(section, table, styles)
    else:
        _add_plots(section, figures.result_plots(table, styles))


def _add_speeds(section: Element, table: Table, styles: Styles) -> None:
    in_studies = {point.entry.id for study in table.studies for point in study.points}
    if (names := _speeds(table)) and any(entry.id not in in_studies for entry in table.entries):
        _add_grid(section, dataclasses.replace(table.grid("Speed", names), caption=[table.about_speeds()]))
    if cost := cost_grid(table):
        _add_grid(section, cost)
    _add_plots(section, figures.speed_plots(table, styles))


def _add_sentences(body: Element, table: Table) -> None:
    if table.comparison and (grids := list(sentence_grids(table.comparison))):
        add(section := add(body, "section", class_="sentences"), "h2", "Translations")
        for grid in grids:
            _add_grid(section, grid, max_width=float("inf"))


def _add_details(section: Element, table: Table, styles: Styles) -> None:
    add(section, "h2", f"{table.title}: details")
    if (table.comparison or _is_about_speed(table)) and _results(table):
        _add_grid(section, table.grid("Results by run", _results(table)))
    if _is_about_speed(table):
        _add_plots(section, figures.result_plots(table, styles))
    else:
        _add_speeds(section, table, styles)
    details = [name for name in table.metric_names() if table.is_detail(name) and name not in COSTS]
    details += [name for name in _speeds(table) if table.studies]
    if details:
        _add_grid(section, table.grid("Other figures", details, table.labels.columns()))
    lead = [column for column in table.labels.columns() if column.heading != "id"]
    ids = Column("id", [columns.plain(" ".join(run.id for run in entry.runs)) for entry in table.entries])
    rest = [key for key in table.keys if key not in (*table.labels.keys, "name")]
    settings = [
        Column(key, [columns.plain(short_path(one.settings.get(key))) for one in table.entries]) for key in rest
    ]
    _add_grid(section, Grid("Runs", lead or [ids], [ids] * bool(lead) + table.states(table.entries) + settings))
    _add_set_up(section, table)


def _add_plots(section: Element, plots: Iterable[Plot]) -> None:
    if plots := list(plots):
        parent = add(section, "div", class_="figures")
        for plot in plots:
            add(figure := add(parent, "figure"), "figcaption", plot.title)
            add_plot(figure, plot)


def _width(column: Column) -> int:
    """Return a column's width in characters, with its padding. Headings and long texts may wrap."""
    return 2 + min(_WIDEST_TEXT, max(map(len, [*re.split(r"[ _]", column.heading), *column.cells])))


def _add_grid(parent: Element, grid: Grid, max_width: float = _PAGE_CHARACTERS) -> None:
    if grid.title:
        add(parent, "h3", grid.title)
    for block in grid.blocks(_width, max_width):
        _add_table(parent, block)
    if grid.caption:
        add(parent, "p", " ".join(grid.caption), class_="caption")


def _add_table(parent: Element, shown: Sequence[Column]) -> None:
    table = add(add(parent, "div", class_="wide"), "table")
    head, body = add(table, "thead"), add(table, "tbody")
    if any(column.group for column in shown):
        row = add(head, "tr", class_="groups")
        for group in grouped(shown):
            add(row, "th", group[0].group, colspan=len(group))
    kinds, headings = ["number" if column.is_number else "text" for column in shown], add(head, "tr")
    for column, kind in zip(shown, kinds, strict=True):
        # A long key may break at its underscores.
        add(headings, "th", column.heading.replace("_", "_\u200b"), class_=kind)
    for place in range(len(shown[0].cells)):
        row = add(body, "tr")
        for column, kind in zip(shown, kinds, strict=True):
            text, mark = split_mark(column.cells[place]) if column.is_number else (column.cells[place], "")
            cell = add(row, "td", text, class_=kind + " best" * (place in column.best), dir="auto")
            if mark:
                add(cell, "sup", mark)


def _add_set_up(section: Element, table: Table) -> None:
    facts: dict[str, list[str]] = {}
    for entry in table.entries:
        shared = {key: short_path(entry.settings.get(key)) for key in (*_PLACE, *table.spec.set_up)}
        named = [entry.metrics, *entry.sets]
        signatures = {name: text for part in named for name, text in part.items() if name.endswith("_signature")}
        for name, value in (shared | entry.platform | signatures).items():
            if value and name not in table.keys:
                facts.setdefault(name, []).append(columns.plain(value))
    if facts:
        add(section, "h3", "Set-up")
        listed = add(section, "dl")
        for name, values in facts.items():
            add(pair := add(listed, "div"), "dt", columns.plain(name))
            add(pair, "dd", ", ".join(dict.fromkeys(values)))
