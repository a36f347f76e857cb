"""Checks of an evaluation, made before it is submitted."""

from collections.abc import Iterable, Iterator

from batchyard.data_tools.checks import check_data, describe_sources
from batchyard.evaluation.base_model import check_baseline
from batchyard.evaluation.system_checks import check_decoding, check_system
from batchyard.models.checks import check_installed
from batchyard.models.overlap import check_overlap
from batchyard.spec.errors import Problem
from batchyard.spec.metrics import metric_of
from batchyard.spec.spec import PlannedSpec


def check(spec: PlannedSpec) -> Iterator[Problem]:
    yield from check_installed("train", "torch", "transformers", "peft")
    if spec.data.random_examples:
        yield Problem("data.random_examples", spec.data.random_examples, "random tokens cannot be scored")
    summary, problems = check_data(spec, split=False)
    yield from check_system(spec, summary)
    yield from problems
    yield from check_baseline(spec)
    yield from describe_sources(spec, summary)
    yield from check_overlap(spec) if summary or spec.awaited else ()
    if spec.data.task == "text":
        return
    yield from check_metrics_installed(spec.metrics)
    if spec.prompt.shots and not spec.prompt.examples and not spec.inherit:
        reason = "these pairs are drawn from the test set, and are then not scored"
        fix = "Name other pairs as prompt.examples."
        yield Problem("prompt.shots", spec.prompt.shots, reason, fix, "shots", "warning")
    yield from check_decoding(spec)


def check_metrics_installed(metrics: Iterable[str]) -> Iterator[Problem]:
    return check_installed("score", *dict.fromkeys(["sacrebleu", *(metric_of(name).package for name in metrics)]))
