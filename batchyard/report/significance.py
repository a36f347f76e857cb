"""Test whether a system's score differs from the baseline's by more than chance."""

from collections.abc import Callable
from typing import Any, NamedTuple

from batchyard.report.scored_on import Scored, aligned
from batchyard.report.systems import Comparison, System

LEVEL = 0.05
# Takes a metric, the baseline's and a system's translations, the references and their language. Gives NAME_p and so on.
Resample = Callable[[str, list[str], list[str], list[str], str], dict[str, Any] | None]


class Test(NamedTuple):
    difference: float
    p: float


def paired_test(
    comparison: Comparison, system: System, digest: str, metric: str, resample: Resample | None
) -> Test | None:
    """Test a system against the baseline, or return None if it cannot be tested.

    Of a mean of several runs, the weakest test counts. Without `resample`, only the tests that the runs stored are
    used.
    """
    ours, baseline = system.scores[digest, metric], comparison.baseline
    theirs = baseline.scores.get((digest, metric)) if baseline else None
    stored = ours.metrics.get(f"{metric}_baseline")
    if f"{metric}_p" in ours.metrics and (not baseline or (theirs and theirs.metrics[metric] == stored)):
        return Test(ours.metrics[metric] - ours.metrics[f"{metric}_baseline"], ours.metrics[f"{metric}_p"])
    if not (resample and theirs):
        return None
    tests = [
        _resampled(before, after, metric, resample)
        for before in theirs.runs or [theirs]
        for after in ours.runs or [ours]
    ]
    if len(known := [test for test in tests if test]) < len(tests):
        return None
    weakest = max(known, key=lambda test: test.p)
    return weakest if len({test.difference > 0 for test in known}) == 1 else Test(0, 1)


def _resampled(theirs: Scored, ours: Scored, metric: str, resample: Resample) -> Test | None:
    before, after = aligned(theirs, ours)
    baseline, hypotheses = ([row["hypothesis"] for row in rows] for rows in (before, after))
    references, language = [row["reference"] for row in after], ours.languages[-1] if ours.languages else ""
    found = resample(metric, baseline, hypotheses, references, language) if after else None
    return Test(found[f"{metric}_difference"], found[f"{metric}_p"]) if found else None
