"""Checks of a generation run, made before it is submitted."""

from collections.abc import Iterator

from batchyard.data_tools.checks import check_data, describe_sources, found_once
from batchyard.data_tools.corpus import Corpus, content_key
from batchyard.evaluation.checks import check_metrics_installed
from batchyard.evaluation.system_checks import check_decoding, check_system
from batchyard.models.checks import check_installed
from batchyard.models.metric_inputs import needs_references
from batchyard.spec.data import DataSpec
from batchyard.spec.errors import Problem
from batchyard.spec.memo import remembered
from batchyard.spec.spec import FORMAT_VERSION, PlannedSpec


def check(spec: PlannedSpec) -> Iterator[Problem]:
    yield from check_installed("train", "torch", "transformers", "peft")
    if spec.data.random_examples or spec.data.task == "text":
        fix = "Set data.task to translation, completion or chat."
        yield Problem("data", None, "running text and random tokens have no sources to answer", fix)
        return
    summary, problems = check_data(spec, split=False)
    yield from check_system(spec, summary)
    yield from problems
    yield from describe_sources(spec, summary)
    yield from check_decoding(spec, takes_several=True)
    yield from check_metrics_installed(spec.metrics)
    if not all(target for _, target in spec.prompt.shot_pairs or ()):
        fix = "Name solved pairs as prompt.examples."
        yield Problem("prompt.shots", spec.prompt.shots, "are drawn from data that has no targets", fix)
    with_references = [name for name in spec.metrics if needs_references(name, spec)]
    if summary and with_references:
        data_json = spec.data.model_dump_json(exclude={"max_length"})
        if count := _without_reference(data_json, spec.fingerprints["data"], spec.root, not spec.dry_run):
            reason = f"needs references, and {count:,} of the {summary.examples:,} sources have none"
            other_way = ", or leave such sources out with data.optional_target=false" * (count < summary.examples)
            yield Problem("metrics", with_references[0], reason, f"Choose a metric that needs none{other_way}.")


@remembered
def _without_reference(data_json: str, fingerprint: str, root: str, remember: bool) -> int:
    """Count the examples that have no reference. With `remember`, the count is kept in the root's cache."""
    data = DataSpec.model_validate_json(data_json)
    key, corpus = ["no reference", content_key(data, fingerprint, FORMAT_VERSION)], Corpus(data, root, split=False)
    return found_once(key, corpus, remember, lambda examples: sum(not example.target for example in examples))
