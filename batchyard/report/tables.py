"""Set entries side by side, in one table for each action or kind of log."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batchyard.console.messages import counted
from batchyard.console.tables import Column
from batchyard.report import columns, systems
from batchyard.report.entries import Entry
from batchyard.report.grids import Grid
from batchyard.report.labels import Labels
from batchyard.report.means import averaged
from batchyard.report.scaling import Study, add_scaling
from batchyard.report.settings import differing
from batchyard.report.significance import Resample
from batchyard.runs import rates
from batchyard.spec.actions import TableSpec
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.metrics import TRANSLATION_METRICS, is_function, metric_of

# The figures that are shown beside a score NAME or in its place, such as NAME_baseline.
_SCORE_ENDINGS = ("baseline", "difference", "p", "mean", "best")


@dataclass(frozen=True)
class Table:
    kind: str
    entries: list[Entry]
    # The settings in which the entries differ.
    keys: list[str]
    studies: list[Study]
    comparison: systems.Comparison | None = None
    # The options of `report`.
    tokens: float | None = None
    skip: int | None = None
    mean_over: Sequence[str] = ()
    resample: Resample | None = None

    @property
    def spec(self) -> TableSpec:
        """The action's description of its table, as the latest of these runs has it."""
        return self.entries[-1].table or TableSpec()

    @property
    def title(self) -> str:
        return columns.plain(self.spec.title or self.kind.capitalize())

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels([entry.settings for entry in self.entries], [entry.id for entry in self.entries])

    def heading(self, name: str) -> str:
        tokens = columns.short_count(self.tokens or 0)
        heading = self.spec.columns.get(name) or columns.heading(name)
        heading = metric_of(name).title if heading == name and not name.startswith("eval_") else heading
        heading = f"{heading} for {tokens} tokens" if name.startswith("projected_") and self.tokens else heading
        return heading.replace("/GPU", "/rank") if "/GPU" in heading and self._ran_on_cpus else heading

    @functools.cached_property
    def _ran_on_cpus(self) -> bool:
        return {entry.platform.get("device", "")[:3] for entry in self.entries} - {""} == {"CPU"}

    def metric_names(self) -> list[str]:
        """Return the names of the entries' metrics, in the order of the columns."""
        lines = [metrics for _, metrics in _lines(self.entries)]
        found = dict.fromkeys(name for metrics in lines for name in metrics)
        intervals = {f"{name}_{end}" for name in found for end in ("low", "high", "std")}
        others = [name for name in found if name not in (*intervals, *columns.HEADLINES, *columns.DETAILS)]
        own = [name for name in others if any(rates.finite(line.get(name)) is not None for line in lines)]
        ordered = dict.fromkeys((*self.spec.columns, *columns.HEADLINES, *own, *columns.DETAILS))
        return [name for name in ordered if name in found]

    def is_detail(self, name: str) -> bool:
        """Tell whether a metric is left out of the main table. An action with no `table` shows all its own metrics."""
        if self.entries[-1].table is None:
            return name in columns.DETAILS
        is_score = self.comparison is not None and name in self.comparison.metrics
        stem, _, ending = name.rpartition("_")
        is_score |= ending in _SCORE_ENDINGS and (stem in TRANSLATION_METRICS or is_function(stem))
        return name not in columns.HEADLINES and name not in self.spec.columns and not is_score

    def figures(self, names: Sequence[str], entries: Sequence[Entry]) -> list[Column]:
        """Return a column for each of these metrics that some entry has, without lines for the entries' sets."""
        lines = [(entry, entry.metrics) for entry in entries]
        return [self._column(name, lines) for name in names if any(name in entry.metrics for entry in entries)]

    def _column(self, name: str, lines: Sequence[tuple[Entry | None, dict[str, Any]]]) -> Column:
        heading, cells = self.heading(name), columns.cells(name, [metrics for _, metrics in lines])
        units = {entry.cost_unit for entry in self.entries if entry.cost_unit}
        if name in ("cost", "projected_cost") and len(units) == 1:
            heading = f"{heading} ({min(units)})"
        elif name in ("cost", "projected_cost"):
            pairs = zip(cells, lines, strict=True)
            cells = [f"{cell} {entry.cost_unit or ''}" if cell and entry else cell for cell, (entry, _) in pairs]
        return Column(columns.plain(heading), cells, is_number=True)

    def states(self, entries: Sequence[Entry]) -> list[Column]:
        """Return a column of how many runs each mean is of, and one of states, each only where it is informative."""
        counts = Column("runs", [str(len(entry.runs)) for entry in entries], is_number=True)
        states = Column("state", [entry.state for entry in entries])
        is_amiss = any(entry.state not in ("completed", "log") for entry in entries)
        return [counts] * any(len(entry.runs) > 1 for entry in entries) + [states] * is_amiss

    def grid(self, title: str, names: Sequence[str], lead: Sequence[Column] | None = None) -> Grid:
        """Lay out some metrics. Each of an entry's sets that has one of them gets a line below the entry."""
        lines = [(entry, part) for entry, part in _lines(self.entries) if entry or part.keys() & names]

        def spread(column: Column, is_first: bool = False) -> Column:
            own = iter(column.cells)
            cells = [next(own) if entry else columns.plain(f"  {part['name']}") * is_first for entry, part in lines]
            return Column(column.heading, cells, column.is_number)

        lead = [*self.labels.columns(), *self.states(self.entries)] if lead is None else lead
        figures = [self._column(name, lines) for name in names]
        return Grid(title, [spread(column, column is lead[0]) for column in lead], figures)

    def main_names(self) -> list[str]:
        return [name for name in self.metric_names() if not self.is_detail(name)]

    def main_grid(self) -> Grid:
        """Lay out the terminal's table, which has the ids that other commands take."""
        names = [Column("name", self.labels.names)] if any(self.labels.names) else []
        is_of_means = any(len(entry.runs) > 1 for entry in self.entries) and self.labels.are_enough
        ids = [] if is_of_means else [Column("id", [columns.plain(entry.id) for entry in self.entries])]
        lead = [*names, *ids, *self.labels.key_columns(), *self.states(self.entries)]
        grid = self.grid(self.title, self.main_names(), lead)
        # Only what names a row is repeated where the table is split.
        repeated = len(names + ids) if ids else len(lead)
        return Grid(self.title, grid.columns[:repeated], grid.columns[repeated:], self.notes())

    def notes(self) -> list[str]:
        found = ((entry, note) for entry in self.entries for note in (entry.reason, *entry.notes) if note)
        return [columns.plain(f"{entry.id}: {note.rstrip('.')}.") for entry, note in found] + self.labels.notes

    def about_speeds(self) -> str:
        warm_up = "the warm-up steps" if self.skip is None else f"the first {counted(self.skip, 'step')}"
        return f"Speeds leave out {warm_up}."


def _lines(entries: Sequence[Entry]) -> list[tuple[Entry | None, dict[str, Any]]]:
    return [line for entry in entries for line in ((entry, entry.metrics), *((None, part) for part in entry.sets))]


def tabulate(
    entries: Sequence[Entry],
    tokens: float | None = None,
    *,
    skip: int | None = None,
    mean_over: Sequence[str] = (),
    baseline: str | None = None,
    resample: Resample | None = None,
) -> list[Table]:
    """Make the tables. `tokens` asks what that many would take at each entry's speed, and `baseline` is a run's id."""
    if tokens:
        for entry in entries:
            entry.metrics |= _projection(entry, tokens)
    entries, tables = averaged(entries, mean_over) if mean_over else entries, []
    for kind in dict.fromkeys(entry.kind for entry in entries):
        alike = [entry for entry in entries if entry.kind == kind]
        keys, shown = differing([entry.settings for entry in alike]), list((alike[-1].table or TableSpec()).columns)
        comparison = systems.compare(alike, shown, baseline)
        tables.append(Table(kind, alike, keys, add_scaling(alike), comparison, tokens, skip, mean_over, resample))
    if baseline and not any(table.comparison and table.comparison.baseline for table in tables):
        raise Refused(Problem("--baseline", baseline, "has no scores", "Name a completed evaluation."))
    return tables


def _projection(entry: Entry, tokens: float) -> dict[str, float]:
    """Return the hours, GPU-hours and cost of that many tokens at an entry's speed."""
    tokens /= entry.sustained_share()
    if not (speed := entry.throughput("tokens")):
        # A log does not say how many GPUs it ran on.
        per_gpu = entry.number("tokens_per_second_per_gpu")
        return {"projected_gpu_hours": tokens / per_gpu / 3600} if per_gpu else {}
    gpus = entry.devices if entry.settings.get("resources.gpus_per_node") else 0
    per_hour = {"projected_hours": 1, "projected_gpu_hours": gpus, "projected_cost": entry.cost_per_hour}
    return {name: amount * tokens / speed / 3600 for name, amount in per_hour.items() if amount}
