"""Read a generation run's rows as examples: each source with its best output, or with its best and its worst."""

import math
from typing import Any

from batchyard.data_tools.readers.conversations import LeftOut
from batchyard.spec.data import DataSpec
from batchyard.spec.metrics import metric_of

_FIELDS = {"source", "reference", "outputs", "scores"}


def is_row(record: dict[str, Any]) -> bool:
    if not (isinstance(outputs := record.get("outputs"), list) and record.keys() >= _FIELDS):
        return False
    return all(isinstance(output, str) for output in outputs) and isinstance(record["scores"] or {}, dict)


def as_example(record: dict[str, Any]) -> dict[str, Any]:
    """Add the columns that readers look for. A translation's are its languages, so either direction can be read."""
    if not is_row(record):
        return record
    output = best_output(record)
    if "messages" in record:
        return record | {"messages": [*record["messages"], {"role": "assistant", "content": output}]}
    if "source_lang" in record:
        return record | {record["source_lang"]: record["source"], record["target_lang"]: output}
    return record | {"prompt": record["source"], "completion": as_completion(record, output)}


def as_completion(record: dict[str, Any], output: str) -> str:
    """Put back the space between a prompt and its output, which is stored without one."""
    return " " * (not record["source"][-1:].isspace()) + output


def best_output(record: dict[str, Any]) -> str:
    """Return the best output by the first metric, or else the first. Empty and truncated outputs rank last."""
    outputs = record["outputs"]
    name, scores = next(iter((record["scores"] or {}).items()), ("", [0] * len(outputs)))
    cut_short, sign = record.get("cut_short") or [False] * len(outputs), metric_of(name).sign
    ranked = zip(outputs, cut_short, scores, strict=True)
    return max(ranked, key=lambda one: (bool(one[0]), not one[1], sign * one[2]), default=[""])[0]


def best_and_worst(record: dict[str, Any], data: DataSpec) -> tuple[str, str]:
    """Return the chosen and the rejected output. A truncated one is never chosen, and an empty one is neither."""
    assert data.preferences
    asked, outputs, scored = data.preferences, record["outputs"], record["scores"] or {}
    if (name := asked.metric or next(iter(scored), "")) not in scored:
        fix = f"Set data.preferences.metric to {' or '.join(scored)}" if scored else "Generate with metrics=[chrf]"
        raise ValueError(f"has no {name or 'metric'} scores to rank its outputs by. {fix}")
    if not (isinstance(scored[name], list) and len(scored[name]) == len(outputs)):
        raise ValueError(f"does not have a score for each output under scores.{name}")
    candidates = list(zip(outputs, scored[name], record.get("cut_short") or [False] * len(outputs), strict=False))
    if asked.with_reference and record["reference"]:
        if name not in (record.get("reference_scores") or {}):
            raise ValueError("has no reference_scores, so its reference cannot be ranked. Generate with fresh=true")
        candidates.append((record["reference"].strip(), record["reference_scores"][name], False))
    elif len(outputs) < 2 and not asked.with_reference:
        fix = "Set data.preferences.with_reference=true, or generate with generation.num_return_sequences=4"
        raise ValueError(f"has one output, and a pair needs two. {fix}")
    sign = metric_of(name).sign
    ranked = [(sign * score, text, is_cut) for text, score, is_cut in candidates if text.strip() and _is_number(score)]
    best = max((one for one in ranked if not one[2]), key=lambda one: one[0], default=None)
    worst = min(ranked, key=lambda one: one[0], default=None)
    if not (best and worst) or best[0] == worst[0]:
        raise LeftOut(f"with no whole output that {name} ranks above another")
    if best[0] - worst[0] < asked.min_margin:
        raise LeftOut(f"with a margin below data.preferences.min_margin={asked.min_margin:g}")
    return best[1], worst[1]


def _is_number(score: Any) -> bool:
    return isinstance(score, int | float) and math.isfinite(score)
