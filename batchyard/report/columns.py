"""What metrics are called in a table, and how their values are written."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from batchyard.console.messages import as_text
from batchyard.console.tables import number_format
from batchyard.spec.metrics import CAVEATS, METRICS, Metric, metric_of


def _headings(name: str, metric: Metric) -> Iterator[tuple[str, str]]:
    """Yield a metric's headings: its own, and for a score of translations its base, gain and p-value."""
    yield name, metric.title
    if metric.needs != "model":
        yield f"{name}_baseline", f"{metric.title} base"
        yield f"{name}_difference", f"{metric.title} {'change' if metric.lower_is_better else 'gain'}"
        yield f"{name}_p", "p"


# In the order of a table's columns. A metric that is in neither list is shown under its own name.
HEADLINES = {
    "tokens_per_second": "tokens/s",
    "tokens_per_second_per_gpu": "tokens/s/GPU",
    "trainable_share": "trainable",
    "scaling": "scaling",
    "speedup": "speed-up",
    "efficiency": "efficiency",
    "tflops_per_gpu": "TFLOP/s/GPU",
    "mfu": "MFU",
    "step_time_ms": "step ms",
    "peak_memory_gib": "peak GiB",
    "memory_share": "memory",
    "loss": "loss",
    **dict(heading for name, metric in METRICS.items() for heading in _headings(name, metric)),
    **CAVEATS,
    "gpu_use_percent": "GPU use %",
    "gpu_energy_kwh": "GPU kWh",
    "cost": "cost",
    "projected_hours": "hours",
    "projected_gpu_hours": "GPU-hours",
    "projected_cost": "cost",
}
# Left out of the terminal's table and Markdown's.
DETAILS = {
    "steps": "steps",
    "examples": "examples",
    "cut_short_baseline": "cut short, base",
    "tokens": "tokens",
    "eval_tokens": "validation tokens",
    "tokens_per_step": "tokens a step",
    "parameters": "parameters",
    "eval_loss_before": "validation loss before",
    "time_to_first_step_s": "first step after s",
    "peak_tflops": "assumed peak TFLOP/s",
    "hours": "hours",
    "gpu_hours": "GPU-hours",
    "gpu_power_w": "W/GPU",
    "gpu_memory_gib": "GPU GiB in use",
    "host_cpu_percent": "host CPU %",
    "host_memory_gib": "host GiB in use",
}
SPEEDS = (
    "tokens_per_second", "tokens_per_second_per_gpu", "tflops_per_gpu", "mfu", "step_time_ms", "peak_memory_gib",
    "memory_share", "gpu_use_percent",
)  # fmt: skip
_SHARES = ("efficiency", "mfu", "memory_share", "trainable_share", "data_wait_share")


def heading(name: str) -> str:
    return HEADLINES.get(name) or DETAILS.get(name, name)


def plain(value: Any) -> str:
    """Write a value as it would be typed, with control characters spelt out."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return as_text(text)


def rounded(value: float, digits: int = 4) -> str:
    """Write a number to `digits` significant digits, but with every digit before the point."""
    return format(value, number_format([value], digits))


def short_count(count: float) -> str:
    """Write a large count as `--tokens` takes it, such as 15B."""
    size, letter = next((one for one in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")) if count >= one[0]), (1, ""))
    return f"{count / size:.4g}{letter}"


def cells(name: str, rows: Sequence[dict[str, Any]]) -> list[str]:
    """Write a metric's value in each row, with its interval or deviation. All get the same number of decimals."""
    scale, digits = (100.0, 3) if name in _SHARES else (1, 4)

    def numbers(key: str) -> list[Any]:
        return [scale * row[key] if type(row.get(key)) in (int, float) else None for row in rows]

    values, lows, highs, spreads = (numbers(name + end) for end in ("", "_low", "_high", "_std"))
    style = number_format((value for value in values if value is not None), digits)
    spread_style = number_format((spread for spread in spreads if spread is not None), 2)
    if name in HEADLINES and name.endswith(("_difference", "_p")):
        lows, spreads = [None] * len(rows), [None] * len(rows)
        style = ".3f" if name.endswith("_p") else f"+.{metric_of(name.removesuffix('_difference')).digits}f"
    texts = []
    for row, value, low, high, spread in zip(rows, values, lows, highs, spreads, strict=True):
        if value is None:
            texts.append("unknown" if name in CAVEATS and name in row and row[name] is None else plain(row.get(name)))
        elif low is not None and high is not None:
            texts.append(f"{value:{style}} ({low:{style}} to {high:{style}})")
        else:
            sign = "%" * (name in _SHARES)
            texts.append(f"{value:{style}}{sign}" + ("" if spread is None else f" ± {spread:{spread_style}}"))
    return texts


def cell(name: str, metrics: dict[str, Any]) -> str:
    return cells(name, [metrics])[0]
