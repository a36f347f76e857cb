"""The rows of a generation run as examples: each source with its best output."""

from typing import Any

from batchyard.spec.metrics import metric_of

_FIELDS = {"source", "reference", "outputs", "scores"}


def as_example(record: dict[str, Any]) -> dict[str, Any]:
    """Add the columns that readers look for. A pair's are its languages, so it can be learned in either direction."""
    if "outputs" not in record or not (record.keys() >= _FIELDS and isinstance(record["outputs"], list)):
        return record
    output = best_output(record)
    if "messages" in record:
        return record | {"messages": [*record["messages"], {"role": "assistant", "content": output}]}
    if "source_lang" in record:
        return record | {record["source_lang"]: record["source"], record["target_lang"]: output}
    # Outputs are stored without the space that parts them from their prompt.
    return record | {"prompt": record["source"], "completion": " " * (not record["source"][-1:].isspace()) + output}


def best_output(record: dict[str, Any]) -> str:
    """Give the best by the first metric, or else the first. Those that are empty or were cut short come last."""
    outputs = record["outputs"]
    name, scores = next(iter(record["scores"].items()), ("", [0] * len(outputs)))
    cut_short, sign = record.get("cut_short") or [False] * len(outputs), metric_of(name).sign
    ranked = zip(outputs, cut_short, scores, strict=True)
    return max(ranked, key=lambda one: (bool(one[0]), not one[1], sign * one[2]), default=[""])[0]
