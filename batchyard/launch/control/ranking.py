"""Choose the best of several runs, if their figures can be compared."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from batchyard.console.messages import counted, warn
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.metrics import METRICS, metric_of, why_losses_differ


def best_of(rows: Sequence[dict[str, Any]], metric: str, option: str = "--best") -> dict[str, Any]:
    """Return the completed run with the best value of `metric`, among a report's rows that share one test set."""

    def has(row: dict[str, Any], name: str) -> bool:
        return row["state"] == "completed" and isinstance(row.get(name), int | float) and math.isfinite(row[name])

    left_out = [row["id"] for row in rows if row["state"] != "completed"]
    if not (ranked := [row for row in rows if has(row, metric)]):
        others = [name for name in METRICS if any(has(row, name) for row in rows)]
        fix = f"They have {', '.join(others)}." if others else "`status` shows how far they are."
        raise Refused(Problem(option, metric, "no completed run of these has it", fix))
    if left_out:
        reason = f"The ranking leaves out {counted(len(left_out), 'unfinished run')}, such as {left_out[0]}"
        warn(reason)
    by_set = {row.get("test_set") or row["id"]: row["id"] for row in reversed(ranked)}
    if len(by_set) > 1:
        one, other, *_ = sorted(by_set.values())
        reason = f"{one} and {other} were not scored on the same test set, so their {metric} does not rank them"
        fix = "Evaluate the models with one data.path and rank that sweep, or name a run by its id."
        raise Refused(Problem(option, metric, reason, fix))
    if metric == "eval_loss" and (why := why_losses_differ([row.get("loss_settings", {}) for row in ranked])):
        raise Refused(Problem(option, metric, f"these runs {why}", "Evaluate them, and rank them by chrf."))
    if count := metric_of(metric).tokens:
        _refuse_other_tokenizers(ranked, metric, count, option)
    return max(ranked, key=lambda row: metric_of(metric).sign * row[metric])


def default_metric(rows: Iterable[dict[str, Any]]) -> str | None:
    """Return chrF if the completed runs have it, or else the validation loss. Return None if it cannot rank them."""
    completed = [row for row in rows if row["state"] == "completed"]
    metric = "chrf" if any("chrf" in row for row in completed) else "eval_loss"
    try:
        best_of(completed, metric)
    except Refused:
        return None
    return metric


def _refuse_other_tokenizers(rows: Sequence[dict[str, Any]], metric: str, count: str, option: str) -> None:
    """Refuse to rank by a per-token metric if the tokenizers may differ, judging by their token counts."""
    models, counts = ({row.get(key) for row in rows} for key in ("model.name", count))
    if len(models) > 1 and (len(counts) > 1 or None in counts):
        reason = "is measured per token, and these models may not share a tokenizer"
        raise Refused(Problem(option, metric, reason, "Rank them by chrf or bits_per_byte."))
