"""Corpus scores, their confidence intervals, and the paired test between two systems."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchyard.evaluation.judges import Judges
from batchyard.evaluation.measuring import Languages, TestSet, measure_systems
from batchyard.evaluation.metrics import Measured, References

# The same as sacreBLEU's, so that its command gives the same intervals and p-values.
RESAMPLES, SEED = 1000, 12345


def score(
    hypotheses: Sequence[str],
    references: References,
    metrics: Sequence[str],
    target_lang: Languages = "",
    intervals: bool = True,
    *,
    sources: Sequence[str] | None = None,
    spec: Judges | None = None,
) -> dict[str, Any]:
    """Score translations. Each metric gives NAME, NAME_signature, and its 95% interval as NAME_low and NAME_high."""
    scores: dict[str, Any] = {}
    for name in metrics:
        (measured,) = measure_systems(name, [hypotheses], TestSet(sources, references, target_lang), spec)
        scores[name] = measured.score
        if intervals:
            scores |= _interval(name, _resampled(measured))
        scores[f"{name}_signature"] = measured.signature
    return scores


def compare(
    baseline: Sequence[str],
    hypotheses: Sequence[str],
    references: References,
    metrics: Sequence[str],
    target_lang: Languages,
    *,
    sources: Sequence[str] | None = None,
    spec: Judges | None = None,
) -> dict[str, Any]:
    """Score `hypotheses` as `score` does, and add NAME_baseline, NAME_difference and the paired bootstrap's NAME_p."""
    scores: dict[str, Any] = {}
    for name in metrics:
        theirs, ours = measure_systems(name, [baseline, hypotheses], TestSet(sources, references, target_lang), spec)
        resampled, difference = _resampled(ours), ours.score - theirs.score
        gaps = np.abs(resampled - _resampled(theirs))
        # With their mean taken off, the gaps show what chance alone gives. Counting ties makes p 1 for equal systems.
        by_chance = int(np.sum(gaps - gaps.mean() >= abs(difference)))
        scores |= {name: ours.score, **_interval(name, resampled), f"{name}_signature": ours.signature}
        scores |= {f"{name}_baseline": theirs.score, f"{name}_difference": difference}
        scores[f"{name}_p"] = (by_chance + 1) / (RESAMPLES + 1)
    return scores


def sentence_scores(
    metric: str,
    sources: Sequence[str],
    hypotheses: Sequence[str],
    references: Sequence[str] | None,
    target_lang: Languages = "",
    spec: Judges | None = None,
) -> list[float]:
    """Score each hypothesis alone. `metric_of(metric).sign` says which way is better.

    The three lists are aligned. `references` may be None for a metric that needs none. A run gives its `spec`, which
    names the models of learned metrics. Those are loaded for each call, so give many sentences at once.
    """
    if not hypotheses:
        return []
    test_set = TestSet(sources, [references] if references else [], target_lang)
    (measured,) = measure_systems(metric, [hypotheses], test_set, spec, sentence_level=True)
    return [float(measured.from_totals(row)) for row in measured.statistics]


def _resampled(measured: Measured) -> np.ndarray:
    """Return the score of each bootstrap resample of the test set. Every system gets the same resamples."""
    random, count = np.random.default_rng(SEED), len(measured.statistics)
    draws = (np.bincount(random.choice(count, size=count), minlength=count) for _ in range(RESAMPLES))
    return np.array([measured.from_totals(np.einsum("i,ij", draw, measured.statistics)) for draw in draws])


def _interval(name: str, scores: np.ndarray) -> dict[str, float]:
    ordered, tail = np.sort(scores), RESAMPLES // 40
    return {f"{name}_low": float(ordered[tail]), f"{name}_high": float(ordered[-tail - 1])}
