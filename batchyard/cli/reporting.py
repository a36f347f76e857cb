"""Make reports of runs. The states come from `launch/`, which `report/` may not import."""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

from batchyard.console.tables import terminal_width
from batchyard.launch.choice import winner
from batchyard.launch.status import Status
from batchyard.report.entries import Entry, read_run
from batchyard.report.rows import Row, as_rows
from batchyard.report.tables import Table, tabulate
from batchyard.report.text import as_text
from batchyard.runs import files
from batchyard.runs.folder import Run
from batchyard.spec.errors import Refused
from batchyard.spec.metrics import METRICS


def entries_of(found: Sequence[Status], skip: int | None = None) -> list[Entry]:
    entries = [read_run(status.run, status.state, status.reason, skip) for status in found]
    for entry, status in zip(entries, found, strict=True):
        entry.notes = [*status.warnings, *_choice_note(status.run), *entry.notes]
    return entries


def _choice_note(run: Run) -> list[str]:
    """Say which run a pipeline's `best:` chose for this one, once that is known."""
    with contextlib.suppress(Refused):
        stored = files.read_json(run.dir / "choice.json")
        if stored and (best := winner(run.root, stored["candidates"], stored["metric"])):
            return [f"it takes {best}, the best of {len(stored['candidates']):,} by {stored['metric']}"]
    return []


def resample(
    metric: str, baseline: list[str], hypotheses: list[str], references: list[str], language: str
) -> dict[str, Any] | None:
    """Run a paired bootstrap test of two systems. Return None if the metric needs a model or a missing package."""
    known = METRICS.get(metric)
    if not known or known.needs == "model" or known.checkpoint or not importlib.util.find_spec(known.package):
        return None
    from batchyard.evaluation import scores

    return scores.compare(baseline, hypotheses, [references], [metric], language)


def print_tables(tables: Sequence[Table], *, tests_anew: bool = False) -> None:
    print(as_text(tables, terminal_width(), tests_anew=tests_anew))


def print_report(found: Sequence[Status]) -> Iterator[Row]:
    """Print the runs' tables, and return their rows."""
    print()
    print_tables(tables := tabulate(entries_of(found)))
    return as_rows(tables)
