"""Locate and check, before the queue, what metrics need: checkpoints, a user's functions and known languages."""

import importlib.util
from collections.abc import Iterable, Iterator

from batchyard.data_tools.mixture import Mixture
from batchyard.hpc_tech.side_environments import make_ready
from batchyard.models import comet_checkpoints
from batchyard.models.checks import check_installed
from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.functions import why_not_callable_with, why_unusable
from batchyard.spec.metrics import checkpoint_name, is_function, metric_of
from batchyard.spec.spec import PlannedSpec, Spec

_ARGUMENTS = ("sources", "hypotheses", "references")


def locate_checkpoints(spec: Spec, root: str, problems: list[Problem]) -> keys.Tree:
    """Return the checkpoints' full names, and their versions, which join the run's id."""
    names, versions = dict(spec.metric_models), {}
    for metric in spec.learned_metrics:
        try:
            found = comet_checkpoints.find(metric, checkpoint_name(metric, names), online=spec.cluster.internet)
            comet_checkpoints.require_files(found, online=spec.cluster.internet)
        except Refused as refusal:
            problems += refusal.problems
        else:
            names[metric], versions[metric] = found.name, found.version(root, remember=not spec.dry_run)
    return {"metric_models": names, "fingerprints": versions}


def check_metrics(spec: PlannedSpec) -> Iterator[Problem]:
    """Check the metrics of any action that uses them."""
    metrics = spec.used_metrics
    yield from check_functions(metrics, "metrics")
    for metric in sorted(spec.metric_models.keys() - set(spec.metrics)):
        reason, fix = f"has no effect, as metrics lacks {metric}", f"Add metrics=[{','.join([*spec.metrics, metric])}]."
        yield Problem(f"metric_models.{metric}", None, reason, fix, "metrics", "warning")
    located = [metric for metric in spec.learned_metrics if metric in spec.fingerprints]
    if located and make_ready(spec, "comet") and spec.cluster.internet and not spec.dry_run:
        # Download now, since a rank goes offline once its own model is cached.
        for metric in located:
            comet_checkpoints.download(_checkpoint(metric, spec))
    if "wrong_language" in metrics and "data" in spec.action.reads:
        yield from check_installed("score", "py3langid")
        parts = [part for part in Mixture(spec.data).parts.values() if part.task != "text"]
        for language in sorted({part.target_lang for part in parts if part.task in ("chat", "completion")}):
            reason = f"wrong_language counts the replies that are not in {language}, which data.target_lang names"
            yield Problem("", None, reason, level="note")
        backward = [part.source_lang for part in parts if part.both_directions]
        yield from check_languages([*(part.target_lang for part in parts), *backward], "metrics")


def _checkpoint(metric: str, spec: PlannedSpec) -> comet_checkpoints.Checkpoint:
    return comet_checkpoints.find(metric, spec.metric_models[metric], spec.fingerprints[metric], online=False)


def needs_references(metric: str, spec: PlannedSpec) -> bool:
    """Return whether a metric cannot score without references. For a learned metric, its checkpoint decides."""
    if metric in spec.learned_metrics and metric in spec.fingerprints:
        return _checkpoint(metric, spec).needs_references
    return metric_of(metric).needs == "references"


def check_functions(metrics: Iterable[str], key: str) -> Iterator[Problem]:
    for name in filter(is_function, metrics):
        if reason := why_unusable(name):
            yield Problem(key, name, reason, check="metrics")
        elif reason := why_not_callable_with(name, len(_ARGUMENTS)):
            yield Problem(key, name, reason, f"A metric is given ({', '.join(_ARGUMENTS)}).", "metrics")


def check_languages(languages: Iterable[str], key: str) -> Iterator[Problem]:
    if importlib.util.find_spec("py3langid"):
        from batchyard.data_tools.wrong_language import label_of

        for language in sorted({one for one in languages if one and not label_of(one)}):
            reason = f"py3langid does not know the language {language}, so every output would count as wrong"
            yield Problem(key, "wrong_language", reason, "Leave this metric out.", "metrics")
