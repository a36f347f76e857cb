"""Show what runs have cost, how much of it was lost, and what the queue may still cost."""

import argparse
import contextlib
import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from batchyard.cli.arguments import add_shared
from batchyard.console import tables
from batchyard.console.messages import as_text, warn
from batchyard.console.tables import Column
from batchyard.launch.control.select import select_runs
from batchyard.launch.control.usage import Charge, usage_of
from batchyard.launch.status import statuses
from batchyard.runs.folder import Root
from batchyard.spec import keys
from batchyard.spec.errors import Refused

_AMOUNTS = {
    "spent": "SPENT",
    "failed": "FAILED",
    "repeated": "REPEATED",
    "queued": "QUEUED\nAT MOST",
    "queued_with_requeues": "WITH ALL\nREQUEUES",
}
_BALANCE_SECONDS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "any_runs", "json")
    parser.add_argument("--by", choices=["experiment", "name", "run"], default="experiment", help="what a row adds up")


def run(options: argparse.Namespace) -> int:
    root = Root.locate(options.root)
    usage = usage_of(root, statuses(select_runs(root, None)))
    chosen = {run_id for name in options.runs for run_id in _ids_called(name, root, usage.charges)}
    for note in usage.notes:
        warn(note)
    rows = _rows([charge for charge in usage.charges if not options.runs or charge.run_id in chosen], options.by)
    if options.json:
        print(json.dumps(rows))
        return 0
    by_account = defaultdict(list)
    for row in rows:
        by_account[row["cluster"], row["account"], row["unit"]].append(row)
    parts = [_table(own, options.by) for own in by_account.values()]
    parts += filter(None, map(_balance, dict.fromkeys(row["cluster"] for row in rows)))
    print("\n\n".join(parts) or f"{'None of these' if options.runs else f'No run in {root.dir}'} has had a Slurm job.")
    return 0


def _ids_called(name: str, root: Root, charges: Sequence[Charge]) -> set[str]:
    """Return the ids of the runs that a name means, with those that have been removed."""
    sweeps = ((sweep_id, root.sweep_record(sweep_id)) for sweep_id in reversed(root.sweep_ids()))
    submitted = next((sweep["runs"] for sweep_id, sweep in sweeps if name in (sweep_id, sweep.get("name"))), ())
    removed = {charge.run_id for charge in charges if name in (charge.name, charge.run_id)}.union(submitted)
    removed.difference_update(root.run_ids())
    try:
        return removed.union(one.id for one in select_runs(root, name))
    except Refused:
        if not removed:
            raise
        return removed


def _rows(charges: Sequence[Charge], by: str) -> list[dict[str, Any]]:
    """Add up the charges of each experiment, name or run on each account. The costliest comes first."""
    groups = defaultdict(list)
    for charge in charges:
        experiment, cluster = re.sub(r"-[0-9a-f]{10}(-\d+)?$", "", charge.run_id), charge.cluster
        label = {"experiment": experiment, "name": charge.name or experiment, "run": charge.run_id}[by]
        groups[label, cluster.name, cluster.account, cluster.billing.unit].append(charge)
    rows = [
        dict(zip((by, "cluster", "account", "unit"), key, strict=True))
        | ({"name": own[-1].name} if by == "run" else {})
        | {"runs": len({charge.run_id for charge in own})}
        | {amount: round(sum(getattr(charge, amount) for charge in own), 6) for amount in _AMOUNTS}
        for key, own in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["spent"])


def _table(rows: list[dict[str, Any]], by: str) -> str:
    first = rows[0]
    if len(rows) > 1:
        rows = [*rows, {by: "total"} | {name: sum(row[name] for row in rows) for name in ("runs", *_AMOUNTS)}]
    largest = max(row[amount] for row in rows for amount in ("spent", "queued"))
    style = tables.number_format([float(largest)])
    figures = [Column("RUNS", [f"{row['runs']:,}" for row in rows], is_number=True)]
    for amount, heading in _AMOUNTS.items():
        figures.append(Column(heading, [format(row[amount], style) for row in rows], is_number=True))
    fields = ("name", "run") if by == "run" else (by,)
    labels = [Column(field.upper(), [tables.one_line(row.get(field)) for row in rows]) for field in fields]
    lead, *ids = (column for column in labels if any(column.cells))
    width = tables.terminal_width() - tables.table_width([*ids, *figures]) - len(tables.GAP)
    title = f"{first['cluster']}{', account ' + first['account'] if first['account'] else ''}, in {first['unit']}:"
    return "\n".join([tables.one_line(title), *tables.lines_of([tables.shortened(lead, width), *ids, *figures])])


def _balance(cluster: str) -> str | None:
    """Return the output of the site's balance command.

    The command comes from the profile as it is today, and never from a run folder, which someone else may have written.
    """
    from batchyard.launch.compose.composer import Composer

    command = None
    with contextlib.suppress(Refused):
        if cluster in (composer := Composer()).groups["cluster"]:
            command = keys.get(composer.base({"cluster": cluster}), "cluster.billing.balance_command")
    if not command:
        return None
    try:
        done = subprocess.run(
            ["bash", "-c", str(command)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=_BALANCE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return as_text(f"`{command}` did not answer in {_BALANCE_SECONDS} s.")
    if done.returncode == 127:
        return as_text(f"The site's balance command, `{command}`, is not on this machine.")
    return as_text(f"$ {command}\n{done.stdout.rstrip()}", colours=True)
