"""Corpus scores from sacreBLEU, on its 0-100 scale."""

from collections.abc import Callable, Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF, TER

_METRICS: dict[str, Callable[[], Any]] = {"bleu": BLEU, "chrf": CHRF, "chrf++": lambda: CHRF(word_order=2), "ter": TER}


def score(hypotheses: Sequence[str], references: Sequence[Sequence[str]], names: Sequence[str]) -> dict[str, Any]:
    metrics = {name: _METRICS[name]() for name in names}
    scores = {name: metric.corpus_score(hypotheses, references).score for name, metric in metrics.items()}
    return scores | {"signatures": {name: str(metric.get_signature()) for name, metric in metrics.items()}}
