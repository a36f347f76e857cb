"""The few of a run's metrics that are shown when it ends. `report` has them all."""

from typing import Any

from batchyard.spec.metrics import CAVEATS, TRANSLATION_METRICS, functions_among, metric_of

_SCORES = TRANSLATION_METRICS | {"perplexity": "Perplexity", "bits_per_byte": "Bits per byte"}
_SPEED = {
    "tokens_per_second": "{:,.0f} tokens/s",
    "step_time_ms": "{:,.0f} ms a step",
    "peak_memory_gib": "{:.1f} GiB at most",
    "mfu": "{:.1%} MFU",
}


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, float)}


def _scores(numbers: dict[str, float]) -> dict[str, str]:
    """Return the title of each score that a run may have, including its user's own metrics."""
    own = (name.removeprefix("eval_") if "loss" in numbers else name for name in functions_among(numbers))
    return _SCORES | {name: metric_of(name).title for name in own}


def _has_known_metrics(numbers: dict[str, float]) -> bool:
    """Tell whether a run has a speed or a score. If it has neither, all its numbers are shown."""
    return bool(numbers.keys() & {"tokens_per_second", *_scores(numbers)})


def result_line(metrics: dict[str, Any]) -> str:
    """Return a run's main metrics as one line of `name=value`."""
    numbers = _numbers(metrics)
    names = ("eval_loss", "loss", "tokens_per_second", *_scores(numbers)) if _has_known_metrics(numbers) else numbers
    figures = {name: f"{numbers[name]:.4g}" for name in names if name in numbers} | caveats(metrics)
    return " ".join(f"{name}={figure}" for name, figure in figures.items())


def caveats(metrics: dict[str, Any]) -> dict[str, str]:
    """Return the counts that qualify a run's scores, such as `cut_short`, as text by name."""
    return {name: "unknown" if metrics[name] is None else str(metrics[name]) for name in CAVEATS if name in metrics}


def result_rows(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    """Return a run's main metrics as rows of a title and a text."""
    numbers = _numbers(metrics)
    if not _has_known_metrics(numbers):
        return [(name, f"{value:.4g}") for name, value in numbers.items()]
    rows, scores = [], _scores(numbers)
    for name, label in ({"loss": "loss"} | scores).items():
        if (after := numbers.get(f"eval_{name}")) is not None:
            before, digits = numbers.get(f"eval_{name}_before"), 4 if name == "loss" else metric_of(name).digits
            change = (
                f"{after:.{digits}f}" if before is None else f"{before:.{digits}f} before, {after:.{digits}f} after"
            )
            rows.append((f"Validation {label}", change))
    if "loss" in numbers:
        rows.append(("Last step's loss", f"{numbers['loss']:.4g}"))
    if "best_step" in metrics:
        rows.append(("Best step", str(metrics["best_step"])))
    for name in (name for name in scores if name in numbers):
        low, high = numbers.get(f"{name}_low"), numbers.get(f"{name}_high")
        interval = "" if low is None or high is None else f" ({low:.4g} to {high:.4g})"
        gain, p = numbers.get(f"{name}_difference"), numbers.get(f"{name}_p")
        on_base = "" if gain is None else f", {gain:+.{metric_of(name).digits}f} on the baseline"
        on_base += "" if gain is None or p is None else f" (p = {p:.3g})"
        rows.append((scores[name], f"{numbers[name]:.4g}{interval}{on_base}"))
    rows += [(CAVEATS[name].capitalize(), count) for name, count in caveats(metrics).items()]
    if speed := [text.format(numbers[name]) for name, text in _SPEED.items() if name in numbers]:
        rows.append(("Speed", ", ".join(speed)))
    return rows
