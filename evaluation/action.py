"""The `evaluation` action: translate test sets and score them, or measure perplexity on text."""

import statistics
from collections.abc import Iterator
from typing import Any

from batchyard.data_tools.corpus import submitted_corpus
from batchyard.data_tools.examples import Example
from batchyard.data_tools.mixture import Mixture
from batchyard.evaluation import perplexity
from batchyard.evaluation.base_model import baseline_of, with_gain
from batchyard.evaluation.baseline_settings import BaselineSpec
from batchyard.evaluation.own_metrics import try_own_metrics
from batchyard.evaluation.scores import compare, score
from batchyard.evaluation.sharding import run_sharded
from batchyard.evaluation.shared_translations import SharedTranslations
from batchyard.evaluation.system import System, set_of, warn_of_cut_short
from batchyard.evaluation.translator import Translation
from batchyard.hpc_tech import devices
from batchyard.models.overlap import seen_in_training
from batchyard.models.source import ModelSource
from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec


def evaluate_gain(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    """Evaluate as `mt-gain` does: against the model that the run was trained from, unless a baseline is named."""
    return evaluate(with_gain(spec), context)


def evaluate(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    """Score the model on each test set. Rank 0 returns the run's result, and the other ranks an empty dict."""
    context.begin("starting")
    device, base = devices.connect(spec, context), baseline_of(spec)
    source = ModelSource(spec).open(needs_hub=base is not None and not ModelSource(base).is_here)
    corpus, system = submitted_corpus(spec, split=False), System(source, device, context)
    examples = list(system.without_shots(corpus))
    if spec.data.task == "text":
        sets = perplexity.measure(system.model, system.encoder, examples, context)
    else:
        try_own_metrics(spec, examples)
        tokenizer = system.tokenizer if BaselineSpec.of(spec).is_ancestor else None
        baseline = System(ModelSource(base).open(), device, context, tokenizer) if base else None
        sets = _translate_and_score(system, baseline, examples, spec, context)
    if context.rank != 0:
        return {}
    dropped = corpus.dropped + system.dropped
    for reason, count in dropped.items():
        print(f"Left out: {count:,} {reason}.")
    seen = seen_in_training(spec, examples)
    for row in sets:
        row["seen_in_training"] = seen.among(one for one in examples if set_of(one, corpus.mixture) == row["name"])
    named = {"baseline": base.model.name} if base else {}
    return _combined(sets, spec) | named | {"seen_in_training": seen.among(examples), "dropped": dict(dropped)}


def _combined(sets: list[dict[str, Any]], spec: PlannedSpec) -> dict[str, Any]:
    """Merge the test sets' results into one: summed counts, the unweighted mean of each score, and `sets`."""
    if len(sets) == 1:
        return {key: value for key, value in sets[0].items() if key != "name"}
    names = ("perplexity", "bits_per_byte") if spec.data.task == "text" else spec.metrics
    scores = [key for name in names for key in (name, f"{name}_baseline", f"{name}_difference") if key in sets[0]]
    totals = {key: sum(row[key] for row in sets) for key in sets[0] if all(type(row[key]) is int for row in sets)}
    return totals | {name: statistics.fmean(row[name] for row in sets) for name in scores} | {"sets": sets}


def _translate_and_score(
    system: System, baseline: System | None, examples: list[Example], spec: PlannedSpec, context: Context
) -> list[dict[str, Any]]:
    """Translate the examples, write `predictions.jsonl`, and return a row of scores for each test set on rank 0.

    Work item `i` is the system's translation of example `i`, and item `len(examples) + i` is the baseline's. Only one
    of the two models is in memory at a time.
    """
    if not examples:
        raise RunError("every test pair is shown in the prompt as a few-shot example. Name others as prompt.examples.")
    count, mixture, cache = len(examples), Mixture(spec.data), baseline and SharedTranslations(baseline)
    names = [set_of(example, mixture) for example in examples]
    sets = {name: [index for index in range(count) if names[index] == name] for name in dict.fromkeys(names)}

    def translate(indices: list[int]) -> Iterator[tuple[int, Translation]]:
        assigned, translating = {index: examples[index % count] for index in indices}, system.outputs
        if cache and indices[0] >= count:
            system.unload()
            translating = cache.outputs
        yield from ((index, outputs[0]) for index, outputs in translating(assigned))

    groups = system.groups(examples)
    groups += [[count + index for index in group] for group in (baseline.groups(examples) if baseline else ())]
    found = run_sharded(groups, spec.generation.batch_size, translate, context)
    for one in filter(None, (system, baseline)):
        one.unload()
    if cache and (reused := sum(context.peers.gather(cache.reused))) and context.rank == 0:
        print(f"{reused:,} of the baseline's {count:,} translations were made by another run.")
    if context.rank != 0:
        return []

    context.begin("scoring")
    translations = [Translation(*found[index]) for index in range(count)]
    of_baseline = [Translation(*found[index]) for index in range(count, len(found))]
    rows = [
        {"source": example.source, "reference": example.target, "hypothesis": translation.text}
        | ({"set": name} if len(sets) > 1 else {})
        | ({"baseline": of_baseline[index].text} if of_baseline else {})
        for index, (example, translation, name) in enumerate(zip(examples, translations, names, strict=True))
    ]
    files.write_text(context.run.predictions_file, files.as_json_lines(rows))
    warn_of_cut_short(translations, spec)
    warn_of_cut_short(of_baseline, spec, " of the baseline")

    def scores_of(members: list[int]) -> dict[str, Any]:
        language = mixture.languages_of(examples[members[0]])[1]
        hypotheses, references = ([rows[index][side] for index in members] for side in ("hypothesis", "reference"))
        counts = {"examples": len(members), "cut_short": sum(translations[index].cut_short for index in members)}
        options: dict[str, Any] = {"sources": [rows[index]["source"] for index in members], "spec": spec}
        if of_baseline:
            before = [of_baseline[index].text for index in members]
            counts["cut_short_baseline"] = sum(of_baseline[index].cut_short for index in members)
            return counts | compare(before, hypotheses, [references], spec.metrics, language, **options)
        return counts | score(hypotheses, [references], spec.metrics, language, **options)

    return [{"name": name, **scores_of(members)} for name, members in sets.items()]
