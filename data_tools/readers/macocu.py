"""Select MaCoCu's best pairs, by the harmonic mean of its two scores."""

import heapq
import math
from collections.abc import Callable
from typing import Any

from batchyard.data_tools.readers.reading import Reading, Records
from batchyard.spec.errors import RunError

_SCORES = ("bicleaner_ai_score", "bleualign_score")


def _score(record: dict[str, Any], names: list[str]) -> float | None:
    try:
        one, other = (float(str(record[name]).replace(",", ".")) for name in names)
    except (ValueError, KeyError):
        return None
    if not math.isfinite(one + other):
        return None
    return 2 * one * other / (one + other) if one > 0 and other > 0 else 0.0


def best(records: Callable[[Reading], Records], top: int, where: str, reading: Reading) -> Records:
    """Yield the `top` best records in file order.

    A first pass finds the lowest score to keep. Of two records with equal scores, the earlier wins.
    """
    ranking = Reading(reading.source, reading.data, reading.root, reading.purpose)
    spelt = {name.strip().lower(): name for name in next(records(ranking), (0, {}))[1]}
    if not spelt.keys() >= set(_SCORES):
        raise RunError(f"data.top needs MaCoCu's columns {' and '.join(_SCORES)}, which {where} lacks. Leave it out.")
    names = [spelt[name] for name in _SCORES]
    scored = ((_score(record, names), -place) for place, (_, record) in enumerate(records(ranking)))
    lowest = min(heapq.nlargest(top, (rank for rank in scored if rank[0] is not None)), default=(0.0, 0))
    for place, (number, record) in enumerate(records(reading)):
        if (score := _score(record, names)) is None:
            reading.dropped["without a score for data.top"] += 1
        elif (score, -place) < lowest:
            reading.dropped[f"below the best {top:,} (data.top)"] += 1
        else:
            yield number, record
