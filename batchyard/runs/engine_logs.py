"""Read the training steps out of a Primus, Megatron-LM or TorchTitan log."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean

Row = dict[str, float]

# Averages leave out the first steps, as Primus's own do.
WARM_UP_STEPS = 2

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NUMBER = r"\s*([-+]?(?:\d+(?:,\d{3})*(?:\.\d+)?(?:[eE][-+]?\d+)?|(?i:nan|inf)))"
_PERCENTAGES = ("mfu", "memory_share")
_PEAKS = ("memory_gib", "memory_share")

# Where Primus writes `instant/average` or `instant (avg average)`, the first number is the step's own.
_MEGATRON = {
    "step": r"\biteration\s+(\d+)\s*/\s*\d+\s*\|",
    "loss": rf"\blm loss:{_NUMBER}",
    "step_time_ms": rf"elapsed time per iteration \(ms\):{_NUMBER}",
    "tokens_per_second_per_gpu": rf"(?:\(tokens/s/GPU\)|tokens/s/GPU inst/harmonic mean):{_NUMBER}",
    "tflops_per_gpu": rf"\(TFLOP/s/GPU\):{_NUMBER}",
    # Primus divides by 1024 ** 3 and writes GB. Its `rocm mem` figures are repeated from an earlier step.
    "memory_gib": rf"hip mem usage/free/total/usage_ratio:{_NUMBER}Gi?B",
    "memory_share": rf"hip mem usage/free/total/usage_ratio:\s*(?:[\d.]+Gi?B/){{3}}{_NUMBER}%",
}
_TORCHTITAN = {
    "step": r"(?<!validate )\bstep:\s*(\d+)\s+loss:.*\btps:",
    # A pipeline stage other than the last has no loss, and prints a negative one.
    "loss": rf"\bloss:(?!\s*-){_NUMBER}",
    "tokens_per_second_per_gpu": rf"\btps:{_NUMBER}",
    "tflops_per_gpu": rf"\btflops:{_NUMBER}",
    "mfu": rf"\bmfu:{_NUMBER}%",
    "memory_gib": rf"\bmemory:{_NUMBER}GiB",
    "memory_share": rf"\bmemory:\s*[\d.]+GiB\({_NUMBER}%\)",
}


def read_line(line: str) -> Row | None:
    """Return the figures of a line that reports a training step, or None. `mfu` and `memory_share` are shares of 1."""
    line = _COLOUR.sub("", line)
    for patterns in (_MEGATRON, _TORCHTITAN):
        if step := re.search(patterns["step"], line):
            found = {name: re.search(pattern, line) for name, pattern in patterns.items()}
            return {name: _number(name, match[1]) for name, match in found.items() if match} | {"step": int(step[1])}
    return None


def _number(name: str, text: str) -> float:
    return float(text.replace(",", "") + ("e-2" if name in _PERCENTAGES and text[-1].isdigit() else ""))


def read_steps(path: Path) -> list[Row]:
    """Return one row for each step of a log, in order, with only the figures that its lines hold.

    Where several ranks report a step, the row has their largest memory and the mean of all else.
    """
    readings: dict[float, list[Row]] = defaultdict(list)
    with path.open(encoding="utf-8", errors="replace") as log:
        for line in log:
            # Without its end, a killed job's last line may stop in the middle of a number.
            if not line.endswith("\n") and re.search(r"[\d.,][eE]?[-+]?$", line):
                line = re.sub(r"\S+$", "", line)
            if (row := read_line(line)) and row not in readings[row["step"]]:
                readings[row["step"]].append(row)
    return [_combine(rows) | {"step": step} for step, rows in sorted(readings.items())]


def _combine(rows: list[Row]) -> Row:
    values: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: max(seen) if name in _PEAKS or len(set(seen)) == 1 else fmean(seen) for name, seen in values.items()}
