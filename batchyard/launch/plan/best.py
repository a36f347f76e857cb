"""Find the metric by which `best:NAME` ranks its candidates, and check that they can be compared."""

import contextlib
from collections.abc import Hashable, Sequence

from batchyard.data_tools.corpus import Corpus
from batchyard.data_tools.fingerprints import fingerprint
from batchyard.launch.compose.pipeline import Reference
from batchyard.models.fingerprints import of_files
from batchyard.models.source import tokenizer_files
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import Problem, Refused, RunError
from batchyard.spec.metrics import METRICS, why_losses_differ
from batchyard.spec.spec import PlannedSpec

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def deciding_metric(reference: Reference, candidates: Sequence[PlannedSpec]) -> str:
    """Return the metric that ranks the candidates. Raises `Refused` unless it measures the same thing for all."""
    name, metric = reference.name, _own_figure(candidates[0]) or candidates[0].trainer.deciding_score

    def refusal(reason: str, fix: str = "", *, check: str = "") -> Refused:
        return Refused(Problem(reference.key, str(reference), reason, fix, check))

    if any(_own_figure(spec) or spec.shell_line for spec in candidates):
        if len(figures := set(map(_own_figure, candidates))) > 1:
            raise refusal(f"the runs of {name} differ in the figure that they are ranked by")
        if None in figures:
            fix = f"Name a figure of its result.json as pipeline.{name}.command.maximize or .minimize."
            raise refusal(f"{name} does not say which figure to choose by", fix)
        return metric
    for spec in candidates:
        if not spec.action.trains or ("data" in spec.action.reads and not spec.data.validation):
            fix = "Give it data.validation." if spec.action.trains else "Choose among runs that train."
            raise refusal(f"{name} has no validation figure to choose by", fix)
        if spec.trainer.deciding_score != metric:
            raise refusal(f"the runs of {name} differ in trainer.metric_for_best_model")
    if "best" in candidates[0].skip_checks:
        return metric
    if metric == "eval_loss" and (why := why_losses_differ([spec.loss_settings for spec in candidates])):
        fix = "Choose by their translations, with trainer.metric_for_best_model=chrf."
        raise refusal(f"the runs of {name} {why}", fix, check="best")
    by_data = {spec.data.model_dump_json(exclude={"max_length"}): spec for spec in candidates}
    if len(by_data) > 1 and len(set(map(_validated_on, by_data.values())) - {None}) > 1:
        reason = f"the runs of {name} validate on different examples, so their figures cannot be compared"
        raise refusal(reason, "Give them the same files as data.validation.", check="best")
    if metric in METRICS and METRICS[metric].tokens and len(set(map(_vocabulary, candidates)) - {None}) > 1:
        reason = f"the runs of {name} have different tokenizers, so their losses cannot be compared"
        raise refusal(reason, "Choose by their translations, with trainer.metric_for_best_model=chrf.", check="best")
    return metric


def _own_figure(spec: PlannedSpec) -> str | None:
    return next(filter(None, (section.ranked_by() for section in spec.own_sections)), None)


def _validated_on(spec: PlannedSpec) -> Hashable:
    """Return a value that is equal for runs with the same validation examples, or None if those cannot be read."""
    data = spec.data
    if source := data.validation_source:
        files = fingerprint(DataSpec(sources=[source]), spec.root)
        return files, data.source_lang, data.target_lang, data.both_directions
    if data.names_any(spec.awaited):
        return data.model_dump_json(exclude={"max_length"})
    with contextlib.suppress(RunError, OSError):
        return frozenset((one.source, one.target) for one in Corpus(data, spec.root, split=True) if one.held_out)
    return None


def _vocabulary(spec: PlannedSpec) -> str | None:
    folder = tokenizer_files(spec) if "model" in spec.action.reads else None
    found = [folder / name for name in _VOCABULARIES if (folder / name).exists()] if folder else []
    return of_files(found[:1], spec.root, remember=False) if found else None
