"""The model that a run was trained from, for an evaluation to measure the gain against."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from batchyard.models.checks import check_model
from batchyard.models.locate import as_trained, model_maker
from batchyard.models.source import SUBMIT_AGAIN, ModelSource
from batchyard.runs.folder import Root
from batchyard.spec.errors import Problem
from batchyard.spec.spec import PlannedSpec


def check(spec: PlannedSpec) -> Iterator[Problem]:
    if spec.data.task == "text":
        yield Problem("data.task", "text", "the gain is measured on translations", "Use experiment=text-eval.")
    if model_maker(spec, Root(Path(spec.root))) and not _trained(spec).action.copies:
        yield from map(_of_baseline, check_model(with_base_model(spec), needs_gpu=False))
    else:
        reason = "is not a trained run, so its base model is not known"
        yield Problem("model.name", spec.model.name, reason, "Name a training run, or use experiment=mt-eval.", "model")


def _of_baseline(problem: Problem) -> Problem:
    """Submitting again would not help, as the baseline is the model as it was when training began."""
    if problem.fix != SUBMIT_AGAIN:
        return problem
    reason = "no longer holds the model that the run was trained from, so the gain cannot be measured"
    return dataclasses.replace(problem, reason=reason, fix="Put that model back, or use experiment=mt-eval.")


def with_base_model(spec: PlannedSpec) -> PlannedSpec:
    """In the evaluation's precision and quantization, so that only training sets the two apart."""
    trained = _trained(spec)
    # The evaluation's own tokenizer serves both models.
    own = spec.model.model_dump(include={"precision", "attention"}) | {"tokenizer": None}
    model = trained.model.model_copy(update={**own, "quantization": ModelSource(spec).quantization or "none"})
    return spec.model_copy(update={"model": model, "fingerprints": trained.fingerprints})


def _trained(spec: PlannedSpec) -> PlannedSpec:
    maker = model_maker(spec, root := Root(Path(spec.root)))
    assert maker is not None
    return as_trained(str(spec.model.name), maker, root)[1]
