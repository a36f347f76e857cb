"""A report as data: one row for each run or log, and those rows as JSON and CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from batchyard.report.entries import Entry
from batchyard.report.tables import Table
from batchyard.runs import files

Row = dict[str, Any]


def _names(entry: Entry, keys: Sequence[str]) -> Row:
    return {"id": entry.id, **{key: entry.settings.get(key) for key in keys}, "state": entry.state}


def _row(entry: Entry, keys: Sequence[str]) -> Row:
    names = _names(entry, keys)
    rest: Row = {"cost_unit": entry.cost_unit, "reason": entry.reason or None, "notes": entry.notes}
    rest |= {"runs": [run.id for run in entry.members]} if entry.members else {}
    taken = {*names, *rest, "set"}
    metrics = {f"metric.{name}" if name in taken else name: value for name, value in entry.metrics.items()}
    return names | metrics | rest | ({"sets": entry.sets} if entry.sets else {})


def _with_keys(tables: Sequence[Table]) -> list[tuple[Entry, list[str]]]:
    action = ["action"] if len(tables) > 1 else []
    name = ["name"] if any("name" in entry.settings for table in tables for entry in table.entries) else []
    return [(entry, name + action + table.keys) for table in tables for entry in table.entries]


def as_rows(tables: Sequence[Table]) -> Iterator[Row]:
    """Yield each entry's row, with what tells whether its figures can be ranked against another's."""
    for entry, keys in _with_keys(tables):
        test_set = {"test_set": digest} if (digest := entry.test_set()) else {}
        yield _row(entry, keys) | test_set | ({"loss_settings": entry.loss_settings} if entry.loss_settings else {})


def as_json(tables: Sequence[Table]) -> str:
    return json.dumps(files.without_nan(list(as_rows(tables))))


def as_csv(tables: Sequence[Table]) -> str:
    rows, header = [], ["id"]
    for entry, keys in _with_keys(tables):
        names, row = _names(entry, keys), _row(entry, keys) | {"notes": "; ".join(entry.notes)}
        header += names
        rows.append(row)
        if entry.sets:
            del row["sets"]
        for part in entry.sets:
            rows.append({"set": part["name"]} | {key: part[key] for key in part if key != "name"} | names)
    header = list(dict.fromkeys(header + [key for row in rows for key in row]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, header))
    writer.writerows([_csv_cell(row.get(key)) for key in header] for row in rows)
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    """Return a value for a CSV cell. Text that a spreadsheet would take for a formula gets an apostrophe first."""
    if isinstance(value, dict | list) or (isinstance(value, float) and not math.isfinite(value)):
        value = json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r\n]|\s*[-=+@＝＋－＠]", value) else value
