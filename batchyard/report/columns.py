"""What metrics are called in a table, and how their values are written."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from batchyard.spec.metrics import CAVEATS, METRICS, Metric, metric_of


def _headings(name: str, metric: Metric) -> Iterator[tuple[str, str]]:
    """A score of translations may come with the base model's, its gain over that, and the gain's p-value."""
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
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def heading(name: str) -> str:
    return HEADLINES.get(name) or DETAILS.get(name, name)


def plain(value: Any) -> str:
    """A value as it would be typed, with nothing in it that a terminal would obey."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def rounded(value: float, digits: int = 4) -> str:
    """To that many significant digits, but with every digit before the point."""
    if isinstance(value, int):
        return f"{value:,}"
    if not math.isfinite(value) or abs(value) < 1e-4:
        return f"{value:.2g}"
    decimals = digits - 1 - math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    return f"{value:,.{max(0, decimals)}f}"


def in_words(count: float) -> str:
    """Write a large count as `--tokens` takes it, such as 15B."""
    size, letter = next((one for one in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")) if count >= one[0]), (1, ""))
    return f"{count / size:.4g}{letter}"


def cell(name: str, metrics: dict[str, Any]) -> str:
    value = metrics.get(name)
    if name in CAVEATS and name in metrics and value is None:
        return "unknown"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return plain(value)
    if name in _SHARES:
        spread = metrics.get(f"{name}_std")
        return f"{rounded(100.0 * value, 3)}%" + (f" ± {rounded(100.0 * spread, 2)}" if spread else "")
    if name in HEADLINES and name.endswith(("_difference", "_p")):
        digits = metric_of(name.removesuffix("_difference")).digits
        return f"{value:.3f}" if name.endswith("_p") else f"{value:+.{digits}f}"
    low, high = metrics.get(f"{name}_low"), metrics.get(f"{name}_high")
    if isinstance(low, int | float) and isinstance(high, int | float):
        return f"{rounded(value)} ({rounded(low)} to {rounded(high)})"
    spread = metrics.get(f"{name}_std")
    return rounded(value) + (f" ± {rounded(spread, 2)}" if isinstance(spread, int | float) else "")
