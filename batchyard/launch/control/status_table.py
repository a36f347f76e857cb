"""The table that `status` prints, fitted to the terminal."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from batchyard.console import tables
from batchyard.console.tables import Column, one_line
from batchyard.launch.control.tree import as_tree
from batchyard.launch.status import Status
from batchyard.spec.durations import to_rough_text

_SETTING = re.compile(r"(?:^| )([\w.]+)=")
_HASH = re.compile(r"[^ ]+-(?=[0-9a-f]{10}(-\d+)?$)")
_MOST_IDS_IN_A_NOTE = 3
_SHORTEST_TEXT = 11
_DAY = 24 * 3600


def status_text(found: Sequence[Status], width: float) -> str:
    """Return the runs as tables, followed by their warnings. Sweeps over different keys get a table each."""
    by_id, trees = {status.id: status for status in found}, list[dict[str, str]]()
    for run_id, branch in as_tree({status.id: status.after for status in found}).items():
        trees += [] if branch else [{}]
        trees[-1][run_id] = branch
    groups: dict[frozenset[str], dict[str, str]] = defaultdict(dict)
    for tree in trees:
        groups[frozenset(key for run_id in tree for key in _swept_values(by_id[run_id]))] |= tree
    parts = ["\n".join(_table([by_id[one] for one in group], [*group.values()], width)) for group in groups.values()]
    warnings = [(status, f"{warning.rstrip('.')}.") for status in found for warning in status.warnings]
    return "\n".join(["\n\n".join(parts), *_notes(warnings, width)])


def _table(rows: Sequence[Status], branches: Sequence[str], width: float) -> Iterator[str]:
    """Yield the lines of a table that fits `width`, giving up the least useful parts first."""
    columns = _columns(rows, branches)

    def is_too_wide() -> bool:
        return tables.table_width(list(columns.values())) > width

    reasons = columns.pop("REASON", None) if is_too_wide() else None
    if is_too_wide():
        columns = {name: tables.with_folded_heading(column) for name, column in columns.items()}
    if is_too_wide():
        # Every command takes the hash alone.
        columns["ID"] = Column("ID", [_HASH.sub("", cell) for cell in columns["ID"].cells])
    if is_too_wide():
        columns.pop("JOB", None)
    if is_too_wide() and "NAME" in columns and len(set(columns["NAME"].cells)) == 1:
        yield tables.shortened(columns.pop("NAME"), width - 1).cells[0] + ":"
    whole = dict(columns)
    texts = [name for name in columns if name == "NAME" or (name.endswith("=") and not columns[name].is_number)]
    for most in range(int(min(width, max((columns[name].width for name in texts), default=0))), _SHORTEST_TEXT, -1):
        if is_too_wide():
            columns |= {name: tables.shortened(whole[name], most) for name in texts}
    # The columns that still do not fit go in a further block, beside the ids again.
    blocks: list[list[Column]] = [[]]
    for column in columns.values():
        if len(blocks[-1]) > 1 and tables.table_width([*blocks[-1], column]) > width:
            blocks.append([columns["ID"]])
        blocks[-1].append(column)
    yield "\n\n".join("\n".join(tables.lines_of(block)) for block in blocks)
    yield from _notes([(row, row.reason) for row in rows if row.reason] if reasons else [], width)


def _columns(rows: Sequence[Status], branches: Sequence[str]) -> dict[str, Column]:
    """Return the columns that are not empty, each under its heading, or under `KEY=` for a swept key."""
    names, ids = [one_line(row.name) for row in rows], [row.id for row in rows]
    lead = names if any(names) else ids
    lead[:] = [branch + text for branch, text in zip(branches, lead, strict=True)]
    loss_format = tables.number_format(row.loss for row in rows if row.loss is not None)
    fixed = [
        Column("NAME", names),
        Column("ID", ids),
        Column("STATE", [row.state for row in rows]),
        Column("JOB", [one_line(row.job_id) for row in rows]),
        Column("STEP", list(map(_step, rows)), is_number=True),
        Column("LOSS", ["" if row.loss is None else format(row.loss, loss_format) for row in rows], is_number=True),
        Column("TIME", list(map(_time, rows))),
    ]
    values = list(map(_swept_values, rows))
    keys = list(dict.fromkeys(key for own in values for key in own))
    columns = {column.heading: column for column in fixed}
    for key in keys:
        cells = [one_line(own.get(key)) for own in values]
        columns[f"{key}="] = tables.settings_column(tables.short_heading(key, keys), cells)
    columns["REASON"] = Column("REASON", [one_line(row.reason) for row in rows])
    return {name: column for name, column in columns.items() if any(column.cells)}


def _swept_values(status: Status) -> dict[str, str]:
    """Return a run's swept values by key. An unnamed shell line has its text as one."""
    if status.shell_line and (status.point.startswith("command.line=") or not (status.point or status.name)):
        return {"command.line": status.point.removeprefix("command.line=") or status.shell_line}
    _, *parts = _SETTING.split(status.point)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _step(status: Status) -> str:
    return "" if status.step is None else f"{status.step}" + f"/{status.total}" * bool(status.total)


def _time(status: Status) -> str:
    if status.seconds_left is not None:
        return f"{to_rough_text(status.seconds_left)} left"
    if status.expected_start is None:
        return ""
    wait = status.expected_start - time.time()
    style = "%H:%M" if wait < _DAY / 2 else "%a %H:%M" if wait < 6 * _DAY else "%d %b"
    return f"starts {time.strftime(style, time.localtime(status.expected_start))}"


def _notes(notes: Sequence[tuple[Status, str]], width: float) -> Iterator[str]:
    """Yield each text once, with the runs that it is about."""
    ids = defaultdict(list)
    for status, text in notes:
        ids[text].append(status.id)
    for text, own in ids.items():
        more = f" and {len(own) - _MOST_IDS_IN_A_NOTE:,} more" * (len(own) > _MOST_IDS_IN_A_NOTE)
        yield tables.wrapped(one_line(f"{', '.join(own[:_MOST_IDS_IN_A_NOTE])}{more}: {text}"), width)
