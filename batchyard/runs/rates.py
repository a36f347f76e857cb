"""Compute speed and peak memory from a run's steps, in the same way for actions and for reports."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any

from batchyard.runs import files
from batchyard.runs.folder import Run

Step = Mapping[str, Any]

# An outside engine prints rates, and Primus's own average is their plain mean.
_MEANS = ("step_time_ms", "tokens_per_second", "tokens_per_second_per_gpu", "tflops_per_gpu", "mfu")
_PEAKS = {"peak_memory_gib": "peak_memory_gib", "memory_gib": "peak_memory_gib", "memory_share": "memory_share"}
_AMOUNTS = {"tokens", "records", "tflop", "data_wait_ms"}
_READ = {*_MEANS, *_PEAKS, *_AMOUNTS}
# The figures that depend on which steps count.
SPEEDS = (*_MEANS, "records_per_second", "records_per_second_per_gpu", "data_wait_share")


def steps_on(run: Run, ranks: int) -> Iterator[dict[str, Any]]:
    """Yield the rows of `metrics.jsonl` since the run last ran on a different number of ranks."""
    moved_at = 0
    for attempt in run.attempts():
        placement = (attempt.read("started") or {}).get("placement")
        if placement and placement["nodes"] * placement["ranks_per_node"] != ranks:
            moved_at = max(moved_at, attempt.progress().get("saved_step", 0))
    return (row for row in files.JsonLines(run.metrics_file) if row["step"] > moved_at)


def rates_of(steps: Iterable[Step], ranks: int = 1) -> dict[str, float]:
    """Return the steps' speeds and peak memory, in one pass. Their `tokens`, `records` and `tflop` count all ranks."""
    # Arrays, since a run may have a million steps.
    values, timed, times = (defaultdict[str, "array[float]"](lambda: array("d")) for _ in range(3))
    for row in steps:
        milliseconds = finite(row.get("step_time_ms"))
        for name in row.keys() & _READ:
            if (value := finite(row[name])) is None:
                continue
            if name not in _AMOUNTS:
                values[name].append(value)
            elif milliseconds:
                timed[name].append(value)
                times[name].append(milliseconds)
    rates = {name: fmean(values[name]) for name in _MEANS if name in values}
    rates |= {peak: max(values[name]) for name, peak in _PEAKS.items() if name in values}
    per_second = {name: 1000 * sum(timed[name]) / sum(times[name]) for name in timed}
    for unit in (unit for unit in ("tokens", "records") if unit in per_second):
        rates |= {f"{unit}_per_second": per_second[unit], f"{unit}_per_second_per_gpu": per_second[unit] / ranks}
    if "tflop" in per_second:
        rates["tflops_per_gpu"] = per_second["tflop"] / ranks
    if "data_wait_ms" in per_second:
        rates["data_wait_share"] = per_second["data_wait_ms"] / 1000
    return rates


def column(steps: Iterable[Step], name: str) -> list[float]:
    return [value for row in steps if (value := finite(row.get(name))) is not None]


def finite(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value if is_number and math.isfinite(value) else None
