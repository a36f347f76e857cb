"""Write a model's outputs for each source, and score each one."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from batchyard.data_tools.corpus import submitted_corpus
from batchyard.data_tools.examples import Example
from batchyard.data_tools.mixture import Mixture
from batchyard.evaluation.own_metrics import try_own_metrics
from batchyard.evaluation.scores import sentence_scores
from batchyard.evaluation.sharding import run_sharded
from batchyard.evaluation.system import System, set_of, warn_of_cut_short
from batchyard.evaluation.translator import Translation, in_batches
from batchyard.hpc_tech import devices
from batchyard.models.source import ModelSource
from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.spec.errors import RunError
from batchyard.spec.metrics import metric_of
from batchyard.spec.spec import PlannedSpec

# Large, because a learned metric loads its model again for each batch.
_OUTPUTS_SCORED_AT_ONCE = 4096
# One source's scores: for each metric, a number for each output.
Scores = dict[str, list[float]]


def generate(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    """Write `generations.jsonl`. Rank 0 returns the counts and mean scores, and the other ranks an empty dict."""
    context.begin("starting")
    device = devices.connect(spec, context)
    corpus, system = submitted_corpus(spec, split=False), System(ModelSource(spec).open(), device, context)
    if not (examples := list(system.without_shots(corpus))):
        raise RunError("every source is shown in the prompt as a few-shot example. Name others as prompt.examples.")
    try_own_metrics(spec, examples)
    # Work item `i` generates the outputs of example `i`, and item `count + i` scores them.
    count, groups = len(examples), system.groups(examples)
    total = count * (2 if spec.metrics else 1)

    def write(indices: list[int]) -> Iterator[tuple[int, Any]]:
        return system.outputs({index: examples[index] for index in indices})

    found = run_sharded(groups, spec.generation.batch_size, write, context, total=total)
    system.unload()
    outputs = [[Translation(*one) for one in found[index]] for index in range(count)]
    size = max(1, _OUTPUTS_SCORED_AT_ONCE // spec.generation.num_return_sequences)

    def score_outputs(indices: list[int]) -> Iterator[tuple[int, Any]]:
        for batch in in_batches(indices, size):
            with context.busy("scoring"):
                scored = _scored([(examples[index - count], outputs[index - count]) for index in batch], spec)
            yield from zip(batch, scored, strict=True)

    if spec.metrics:
        # A metric may score differently with a reference than without, so the two kinds never share a batch.
        kinds = itertools.product(groups, (True, False))
        later = [[count + index for index in group if bool(examples[index].target) is has] for group, has in kinds]
        found = run_sharded(later, size, score_outputs, context, total=total, done=found)
    if context.rank != 0:
        return {}

    context.begin("writing")
    scores: list[Scores] = [found.get(count + index, {}) for index in range(count)]
    rows = (_row(*entry, corpus.mixture) for entry in zip(examples, outputs, scores, strict=True))
    files.write_text(context.run_dir / str(spec.action.data_file), files.as_json_lines(rows))
    everything, dropped = [one for own in outputs for one in own], corpus.dropped + system.dropped
    warn_of_cut_short(everything, spec)
    for reason, number in dropped.items():
        print(f"Left out: {number:,} {reason}.")
    counts = {"examples": count, "outputs": len(everything), "cut_short": sum(one.cut_short for one in everything)}
    scores = [_of_outputs(own, spec.generation.num_return_sequences) for own in scores]
    return counts | _means(scores, spec.metrics) | {"dropped": dict(dropped)}


def _scored(batch: Sequence[tuple[Example, list[Translation]]], spec: PlannedSpec) -> list[Scores]:
    """Score each output of these examples, which are all of one test set, by each metric.

    A reference is scored after them as one more output, so that preference tuning can rank it with them.
    """
    flat = [
        (example.source, text, example.target)
        for example, outputs in batch
        for text in [output.text for output in outputs] + [example.target] * bool(example.target)
    ]
    sources, hypotheses, references = map(list, zip(*flat, strict=True))
    language, scores = Mixture(spec.data).languages_of(batch[0][0])[1], [Scores() for _ in batch]
    for name in spec.metrics:
        values = sentence_scores(name, sources, hypotheses, references if all(references) else None, language, spec)
        for own, theirs in zip(scores, in_batches(values, len(flat) // len(batch)), strict=True):
            own[name] = theirs
    return scores


def _row(example: Example, outputs: list[Translation], scores: Scores, mixture: Mixture) -> dict[str, Any]:
    """Make one example's row of `generations.jsonl`."""
    row: dict[str, Any] = {"source": example.source, "reference": example.target or None}
    row |= {"outputs": [one.text for one in outputs], "scores": _of_outputs(scores, len(outputs))}
    row["cut_short"] = [one.cut_short for one in outputs]
    if of_reference := {name: values[-1] for name, values in scores.items() if len(values) > len(outputs)}:
        row["reference_scores"] = of_reference
    if mixture.task_of(example) == "translation":
        row["source_lang"], row["target_lang"] = mixture.languages_of(example)
    elif example.messages:
        (turns, _), (tools, variables) = example.conversation(), example.template_inputs()
        row |= {"messages": turns[:-1]} | ({"tools": tools} if tools else {})
        row |= {"chat_template_kwargs": variables} if variables else {}
    return row | ({"set": name} if (name := set_of(example, mixture)) else {})


def _of_outputs(scores: Scores, count: int) -> Scores:
    return {name: values[:count] for name, values in scores.items()}


def _means(scores: Sequence[Scores], metrics: Sequence[str]) -> dict[str, float]:
    """Return each metric's mean over all outputs, and over each source's best output. Neither is a corpus score."""
    means = {}
    for name in metrics:
        best = max if metric_of(name).sign > 0 else min
        means[f"{name}_mean"] = statistics.fmean(value for own in scores for value in own[name])
        means[f"{name}_best"] = statistics.fmean(best(own[name]) for own in scores)
    return means
