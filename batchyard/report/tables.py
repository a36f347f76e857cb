"""Entries side by side: one table for each kind."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from batchyard.report import columns
from batchyard.report.entries import Entry
from batchyard.report.scaling import Study, add_scaling
from batchyard.report.settings import differing
from batchyard.runs import rates
from batchyard.spec.actions import TableSpec


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[str]
    is_number: bool = False


@dataclass(frozen=True)
class Table:
    kind: str
    entries: list[Entry]
    # The settings in which the entries differ.
    keys: list[str]
    studies: list[Study]

    @property
    def spec(self) -> TableSpec:
        """Give what the action says of its table, as the latest of these runs has it."""
        return self.entries[-1].table or TableSpec()

    def heading(self, name: str) -> str:
        return self.spec.columns.get(name) or columns.heading(name)

    def label(self, entry: Entry, keys: Sequence[str] | None = None) -> str:
        """What tells an entry from the others."""
        keys = self.keys if keys is None else keys
        words = [f"{self._short(key)}={columns.plain(entry.settings[key])}" for key in keys if key in entry.settings]
        return " ".join(words) or columns.plain(entry.id)

    def _short(self, key: str) -> str:
        last = key.rpartition(".")[2]
        is_clear = len(last) > 4 and sum(other.endswith(last) for other in self.keys) == 1
        return last if is_clear else key

    def metric_names(self) -> list[str]:
        lines = [metrics for _, metrics in self._lines()]
        found = dict.fromkeys(name for metrics in lines for name in metrics)
        intervals = {f"{name}_{end}" for name in found for end in ("low", "high", "std")}
        numeric = [name for name in found if name not in intervals and rates.column(lines, name)]
        own = [name for name in numeric if name not in columns.HEADLINES and name not in columns.DETAILS]
        ordered = dict.fromkeys((*self.spec.columns, *columns.HEADLINES, *own, *columns.DETAILS))
        return [name for name in ordered if name in found]

    def columns(self, names: Sequence[str], *, with_settings: bool = True) -> list[Column]:
        """An entry's sets are lines of their own below it."""
        lines = list(self._lines())

        def of_entries(heading: str, text: Callable[..., Any]) -> Column:
            return Column(heading, [columns.plain(text(entry)) if entry else "" for entry, _ in lines])

        found = [Column("id", [columns.plain(entry.id if entry else f"  {part['name']}") for entry, part in lines])]
        for key in self.keys if with_settings else ():
            found.append(of_entries(self._short(key), lambda entry, key=key: entry.settings.get(key)))
        if with_settings and any(entry.state not in ("completed", "log") for entry in self.entries):
            found.append(of_entries("state", lambda entry: entry.state))
        units = {entry.cost_unit for entry in self.entries if entry.cost_unit}
        devices = {entry.platform.get("device", "")[:3] for entry in self.entries} - {""}
        for name in names:
            heading, cells = self.heading(name), [columns.cell(name, metrics) for _, metrics in lines]
            heading = heading.replace("/GPU", "/rank") if devices == {"CPU"} else heading
            if name in ("cost", "projected_cost") and len(units) == 1:
                heading = f"{heading} ({min(units)})"
            elif name in ("cost", "projected_cost"):
                pairs = zip(cells, lines, strict=True)
                cells = [f"{cell} {entry.cost_unit or ''}" if cell and entry else cell for cell, (entry, _) in pairs]
            found.append(Column(columns.plain(heading), cells, is_number=True))
        return found

    def is_detail(self, name: str) -> bool:
        """Of an action that describes no table, all that it returns is of interest."""
        if self.entries[-1].table is None:
            return name in columns.DETAILS
        return name not in columns.HEADLINES and name not in self.spec.columns

    def main_columns(self) -> list[Column]:
        return self.columns([name for name in self.metric_names() if not self.is_detail(name)])

    def notes(self) -> list[str]:
        told = ((entry, note) for entry in self.entries for note in (entry.reason, *entry.notes) if note)
        return [columns.plain(f"{entry.id}: {note.rstrip('.')}.") for entry, note in told]

    def _lines(self) -> Iterator[tuple[Entry | None, dict[str, Any]]]:
        for entry in self.entries:
            yield entry, entry.metrics
            yield from ((None, part) for part in entry.sets)


def in_blocks(shown: Sequence[Column], width_of: Callable[[Column], int], room: float) -> list[list[Column]]:
    """A table that is too wide goes on below, with its first column again."""
    blocks = [[shown[0]]]
    for column in shown[1:]:
        if len(blocks[-1]) > 1 and sum(map(width_of, [*blocks[-1], column])) > room:
            blocks.append([shown[0]])
        blocks[-1].append(column)
    return blocks


def tabulate(entries: Sequence[Entry], tokens: float | None = None) -> list[Table]:
    """`tokens` asks what that many would take at each entry's speed."""
    if tokens:
        for entry in entries:
            entry.metrics |= _projection(entry, tokens)
    tables = []
    for kind in dict.fromkeys(entry.kind for entry in entries):
        alike = [entry for entry in entries if entry.kind == kind]
        tables.append(Table(kind, alike, differing([entry.settings for entry in alike]), add_scaling(alike)))
    return tables


def _projection(entry: Entry, tokens: float) -> dict[str, float]:
    tokens /= entry.sustained_share
    if not (speed := entry.throughput("tokens")):
        # A log does not say how many GPUs it ran on.
        per_gpu = entry.number("tokens_per_second_per_gpu")
        return {"projected_gpu_hours": tokens / per_gpu / 3600} if per_gpu else {}
    gpus = entry.devices if entry.settings.get("resources.gpus_per_node") else 0
    an_hour = {"projected_hours": 1, "projected_gpu_hours": gpus, "projected_cost": entry.cost_per_hour}
    return {name: amount * tokens / speed / 3600 for name, amount in an_hour.items() if amount}
