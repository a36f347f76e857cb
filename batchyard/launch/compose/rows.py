"""Read `sweep.rows`, the points that are listed one by one, from a list, a YAML file or a table."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchyard.console.messages import warn
from batchyard.data_tools.readers import Reading, tables
from batchyard.launch.compose.composer import Point
from batchyard.launch.compose.overrides import kinds_at, parse_value
from batchyard.spec import keys
from batchyard.spec.data import DataSpec, SourceSpec
from batchyard.spec.errors import Problem, Refused, RunError
from batchyard.spec.paths import absolute
from batchyard.spec.yaml_files import read_yaml


def read_rows(rows: Any, groups: Mapping[str, list[str]]) -> list[Point]:
    if rows is None:
        return [{}]
    table = rows
    if isinstance(rows, str):
        path = absolute(rows)
        is_yaml = path.suffix.lower() in (".yaml", ".yml")
        table = read_yaml(path, lambda key: kinds_at(f"sweep.rows.{key}")) if is_yaml else _read_table(path, groups)
    if not table or not isinstance(table, list) or not all(isinstance(row, dict) for row in table):
        fix = "Give a list of rows, or a CSV or YAML file of them."
        raise Refused(Problem("sweep.rows", rows, "holds no rows of keys and values", fix))
    return [dict(keys.leaves(row)) for row in table]


def _has_keys(cells: list[str]) -> bool:
    """Tell whether at least half of the cells are config keys. A misspelt one gets its own message later."""
    names = [name for cell in cells if (name := cell.strip())]
    return bool(names) and 2 * sum(bool(keys.types_of(name)) and " " not in name for name in names) >= len(names)


def _looks_like_keys(cells: list[str]) -> bool:
    return any(cells) and all(re.fullmatch(r"([a-z][\w.]*|\w+\.[A-Za-z][\w.]*)?", cell.strip()) for cell in cells)


def _read_lines(path: Path) -> list[tuple[int, list[str]]]:
    """Return the line number and cells of the header and of each row that is not blank."""
    reading = Reading(SourceSpec(), DataSpec(), "")
    try:
        found = (tables.first_line_with(test, path, reading, ",;\t|") for test in (_has_keys, _looks_like_keys))
        if not (header := next(filter(None, found), None)):
            fix = "Begin it with a line such as: trainer.seed,trainer.learning_rate"
            raise Refused(Problem("sweep.rows", path, "has no header of keys", fix))
        # In a table of data a quote may belong to a sentence. Here it always means CSV quoting.
        lines = [(header.line, header.names), *tables.rows(path, header._replace(quoted=True), reading)]
    except RunError as error:
        raise Refused(Problem("sweep.rows", None, _reworded(str(error)))) from None
    for warning in reading.warnings:
        warn(_reworded(warning))
    return [(line, [cell.strip() for cell in row]) for line, row in lines if "".join(row).strip()]


def _reworded(message: str) -> str:
    return re.sub(r"set data\.encoding[=\w-]*", "save it as UTF-8", message)


def _read_table(path: Path, groups: Mapping[str, list[str]]) -> list[Point]:
    """Read a table's rows as points. The header holds the keys, and an empty cell leaves its key unset."""
    table = _read_lines(path)
    header, rows = table[0][1], list[Point]()
    if any(key and header.count(key) > 1 for key in header):
        raise Refused(Problem("sweep.rows", path, "its header names a key twice"))
    for line, cells in table[1:]:
        if (named := [*filter(None, cells)]) and named == [*filter(None, header)]:
            continue
        if any("." in cell and cell in header for cell in cells):
            raise Refused(Problem("sweep.rows", path, f"line {line} is another header", "Keep one, with all the keys."))
        row = {}
        for key, cell in itertools.zip_longest(header, cells, fillvalue=""):
            if not cell:
                continue
            if not key:
                raise Refused(Problem("sweep.rows", path, f"line {line} has {cell!r} under no key of the header"))
            if (axis := parse_value(key, cell, groups)).count != 1:
                fix = "A cell holds one value: write decimals with a point, and put 'quotes' around text with commas."
                raise Refused(Problem("sweep.rows", path, f"line {line} has {cell!r} under {key}", fix))
            row[key] = axis.first
        rows.append(row)
    return rows
