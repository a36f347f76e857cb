"""A report as one HTML page that needs no script, no other file and no network."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from batchyard.console.messages import counted
from batchyard.report import columns
from batchyard.report.figures import add_figures, coloured
from batchyard.report.plots import add
from batchyard.report.tables import Column, Table, in_blocks

_PAGE_CHARACTERS = 145
_PLACE = ("cluster", "cluster.node.gpu", "resources.nodes", "resources.gpus_per_node", "resources.ranks_per_node")
_METHODS = {
    "step_time_ms": "Speeds leave out {warm_up}.",
    "speedup": "Speed-up is throughput over that of the fewest devices, and efficiency is its share of the ideal.",
    "cost": "Cost is the time that the run's attempts held their resources, at the site's rate.",
    "projected": "Projections are for {tokens} tokens at the measured speed, without start-up, validation or saving.",
}


def as_html(tables: Sequence[Table], skip: int | None, tokens: float | None) -> str:
    entries = [entry for table in tables for entry in table.entries]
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
    for table in tables:
        _add_section(add(body, "section"), table)

    found = {"projected" if name.startswith("projected_") else name for entry in entries for name in entry.metrics}
    warm_up = "the warm-up steps" if skip is None else f"the first {counted(skip, 'step')}"
    methods = " ".join(text for name, text in _METHODS.items() if name in found)
    add(add(body, "footer"), "p", f"{methods.format(warm_up=warm_up, tokens=f'{tokens or 0:,.0f}')} Made by batchyard.")
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _add_section(section: Element, table: Table) -> None:
    add(section, "h2", columns.plain(table.spec.title or table.kind.capitalize()))
    colours = []
    for entry, colour in coloured(table):
        colours += [colour] + [""] * len(entry.sets)
    for block in in_blocks(table.main_columns(), _width, _PAGE_CHARACTERS):
        _add_table(section, block, colours)
    if notes := table.notes():
        listed = add(section, "ul", class_="notes")
        for note in notes:
            add(listed, "li", note)
    add_figures(add(section, "div", class_="figures"), table)
    if details := [name for name in table.metric_names() if table.is_detail(name)]:
        add(section, "h3", "Details")
        for block in in_blocks(table.columns(details, with_settings=False), _width, _PAGE_CHARACTERS):
            _add_table(section, block, colours)
    for entry in table.entries:
        if entry.sentences:
            add(section, "h3", f"First sentences: {table.label(entry)}")
            keys = [key for key in ("source", "reference", "hypothesis") if key in entry.sentences[0]]
            _add_table(section, [Column(key, [columns.plain(row.get(key)) for row in entry.sentences]) for key in keys])
    _add_set_up(section, table)


def _width(column: Column) -> int:
    """In characters, with the space around it. A heading may take several lines."""
    return 2 + max(map(len, [*re.split(r"[ _]", column.heading), *column.cells]))


def _add_table(parent: Element, shown: Sequence[Column], colours: Sequence[str] = ()) -> None:
    table = add(add(parent, "div", class_="wide"), "table")
    headings, body = add(add(table, "thead"), "tr"), add(table, "tbody")
    kinds = ["number" if column.is_number else "id" if column.heading == "id" else "text" for column in shown]
    for column, kind in zip(shown, kinds, strict=True):
        # A long key may break at its underscores.
        add(headings, "th", column.heading.replace("_", "_\u200b"), class_=kind)
    for place, cells in enumerate(zip(*(column.cells for column in shown), strict=True)):
        row = add(body, "tr")
        for cell, kind in zip(cells, kinds, strict=True):
            add(row, "td", cell, class_=kind)
        if colours and colours[place]:
            row[0].set("style", f"--colour: {colours[place]}")


def _add_set_up(section: Element, table: Table) -> None:
    facts: dict[str, list[str]] = {}
    for entry in table.entries:
        shared = {key: entry.settings.get(key) for key in (*_PLACE, *table.spec.set_up)}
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
