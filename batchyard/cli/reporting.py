"""Make reports of runs. The states come from `launch/`, which `report/` may not import."""

import importlib.util
from collections.abc import Sequence
from typing import Any

from batchyard.console.tables import terminal_width
from batchyard.launch.status import Status
from batchyard.report.entries import Entry, read_run
from batchyard.report.tables import Table, tabulate
from batchyard.report.text import as_text
from batchyard.spec.metrics import METRICS


def entries_of(found: Sequence[Status], skip: int | None = None) -> list[Entry]:
    entries = [read_run(status.run, status.state, status.reason, skip) for status in found]
    for entry, status in zip(entries, found, strict=True):
        entry.notes = [*status.warnings, *entry.notes]
    return entries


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


def print_report(found: Sequence[Status]) -> None:
    print()
    print_tables(tabulate(entries_of(found)))
