"""Find and check the baseline model that an evaluation is compared with."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from batchyard.data_tools.checks import check_data
from batchyard.evaluation.baseline_settings import ORIGIN, PARENT, BaselineSpec
from batchyard.evaluation.system_checks import check_system
from batchyard.models.ancestry import ancestry
from batchyard.models.checks import check_model
from batchyard.models.locate import as_trained, model_maker
from batchyard.models.overlap import check_overlap
from batchyard.models.source import SUBMIT_AGAIN, ModelSource
from batchyard.runs.folder import Root
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.spec import PlannedSpec

# The prefix of the baseline's own entries in `spec.fingerprints`.
_PINNED = "baseline_"


def with_gain(spec: PlannedSpec) -> PlannedSpec:
    """Return the spec with `baseline.name=parent`, which `mt-gain` implies, unless it already names a baseline."""
    return spec if BaselineSpec.of(spec).name else spec.model_copy(update={"baseline": BaselineSpec(name=PARENT)})


def baseline_of(spec: PlannedSpec) -> PlannedSpec | None:
    """Return a copy of the spec whose model is the baseline, in the same precision, or None if there is no baseline."""
    baseline, precision = BaselineSpec.of(spec), {"precision": spec.model.precision}
    data = {key: value for key, value in spec.fingerprints.items() if key == "data"}
    if named := baseline.second_model():
        pins = {key.removeprefix(_PINNED): one for key, one in spec.fingerprints.items() if key.startswith(_PINNED)}
        plain = spec.peft.model_copy(update={"method": "none"})
        return spec.model_copy(
            update={"model": named.model_copy(update=precision), "peft": plain, "fingerprints": pins | data}
        )
    if not baseline.is_ancestor:
        return None
    trained = _first_run(spec) if baseline.name == ORIGIN else _trained(spec)
    # The two models should differ only by training, so both use the evaluation's tokenizer and quantization.
    same = {
        "attention": spec.model.attention,
        "tokenizer": None,
        "quantization": ModelSource(spec).quantization or "none",
    }
    model = trained.model.model_copy(update=precision | same)
    return spec.model_copy(update={"model": model, "fingerprints": trained.fingerprints | data})


def _trained(spec: PlannedSpec) -> PlannedSpec:
    """Return the spec of the run that trained the evaluated model. Its `model` is the `parent` baseline."""
    maker = model_maker(spec, root := Root(Path(spec.root)))
    if maker is None or (trained := as_trained(spec.model.run_name, maker, root)[1]).action.copies:
        raise _no_ancestor(spec)
    return trained


def _first_run(spec: PlannedSpec) -> PlannedSpec:
    """Return the spec of the first run in the evaluated model's ancestry. Its `model` is the `origin` baseline."""
    if not (chain := list(ancestry(spec.model.name, Root(Path(spec.root)), spec.awaited))):
        raise _no_ancestor(spec)
    run, first = chain[-1]
    if first is None:
        reason = f"is not known, as the folder of {run.id} is gone"
        raise Refused(Problem("baseline.name", ORIGIN, reason, "Put that run back, or name the model itself."))
    if not first.model.name or "model" not in first.action.reads:
        raise _no_ancestor(spec)
    return first


def _no_ancestor(spec: PlannedSpec) -> Refused:
    reason = "is not a trained run, so its base model is not known"
    fix = "Name a training run, or the other model as baseline.name."
    return Refused(Problem("model.name", spec.model.name, reason, fix, "model"))


def check(spec: PlannedSpec) -> Iterator[Problem]:
    """Check the baseline that `mt-gain` implies. A named one is checked with the rest of the evaluation."""
    return iter(()) if BaselineSpec.of(spec).name else check_baseline(with_gain(spec))


def check_baseline(spec: PlannedSpec) -> Iterator[Problem]:
    """Check the baseline's keys, and that its model can be loaded and can translate the test set."""
    baseline = BaselineSpec.of(spec)
    if baseline.revision and not baseline.second_model():
        fix = "Name a model on the Hub as baseline.name."
        yield Problem("baseline.revision", baseline.revision, "has no effect", fix)
    if baseline.name and spec.data.task == "text":
        yield Problem("data.task", "text", "the gain is measured on translations", "Use experiment=text-eval alone.")
        return
    try:
        base = baseline_of(spec)
    except Refused as refusal:
        yield from refusal.problems
        return
    if base and baseline.is_ancestor:
        yield from map(_of_ancestor, check_model(base, needs_gpu=False))
    elif base:
        found = [*check_system(base, check_data(base, split=False)[0], needs_gpu=False), *check_overlap(base)]
        yield from (_of_baseline(problem, baseline) for problem in (*found, *_check_prompt(base)))


def _check_prompt(base: PlannedSpec) -> Iterator[Problem]:
    """Warn if the baseline was trained with a different prompt from the one that this evaluation uses."""
    if not (maker := model_maker(base, root := Root(Path(base.root)))):
        return
    trained = as_trained(base.model.run_name, maker, root)[1]
    theirs, ours = (one.prompt.model_dump(include={"templates", "chat_template", "system"}) for one in (trained, base))
    if trained.data.task == base.data.task == "translation" and not base.data.is_mixed and theirs != ours:
        reason = "was trained with another prompt than this evaluation gives it"
        fix = "For its own, evaluate it alone and use `compare`."
        yield Problem("model.name", base.model.name, reason, fix, "model", "warning")


def _of_ancestor(problem: Problem) -> Problem:
    """Reword "the model has changed" for an ancestor, where the usual advice to submit again would not help.

    The baseline must be the model as it was when training began.
    """
    if problem.fix != SUBMIT_AGAIN:
        return problem
    reason = "no longer holds the model that the run was trained from, so the gain cannot be measured"
    return dataclasses.replace(problem, reason=reason, fix="Put that model back, or use experiment=mt-eval.")


def _of_baseline(problem: Problem, baseline: BaselineSpec) -> Problem:
    """Report a problem under `baseline.name`, since the checks found it in a copy of the spec as the model's."""
    if problem.level == "unchecked":
        return problem
    about = "" if problem.key == "model.name" else f"{problem.key}: " * bool(problem.key)
    return dataclasses.replace(problem, key="baseline.name", value=baseline.name, reason=about + problem.reason)
