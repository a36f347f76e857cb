"""Join runs' states, which the launcher knows, to the report on them."""

import math
import shutil
import sys
from collections.abc import Sequence

from batchyard.launch.status import Status
from batchyard.report.entries import Entry, read_run
from batchyard.report.tables import Table, tabulate
from batchyard.report.text import as_text


def entries_of(found: Sequence[Status], skip: int | None = None) -> list[Entry]:
    return [read_run(status.run, status.state, status.reason, skip) for status in found]


def print_tables(tables: Sequence[Table]) -> None:
    print(as_text(tables, shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf))


def print_report(found: Sequence[Status]) -> None:
    print()
    print_tables(tabulate(entries_of(found)))
