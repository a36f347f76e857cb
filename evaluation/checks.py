"""What can be known about an evaluation before it starts."""

from collections.abc import Iterable, Iterator

from batchyard.data_tools.checks import check_data, describe_sources
from batchyard.evaluation.memory_checks import check_memory
from batchyard.models.checks import check_installed, check_model
from batchyard.models.lengths import Lengths
from batchyard.models.overlap import check_overlap
from batchyard.models.positions import check_positions
from batchyard.models.trial import check_tokenizer
from batchyard.spec.errors import Problem
from batchyard.spec.metrics import METRICS
from batchyard.spec.spec import PlannedSpec


def check(spec: PlannedSpec) -> Iterator[Problem]:
    yield from check_installed("train", "torch", "transformers", "peft")
    yield from check_model(spec)
    if spec.data.random_examples:
        yield Problem("data.random_examples", spec.data.random_examples, "random tokens cannot be scored")
    summary, problems = check_data(spec, split=False)
    yield from problems
    lengths = Lengths(spec, summary, split=False)
    yield from lengths.check()
    yield from check_tokenizer(spec, summary)
    yield from describe_sources(spec, summary)
    yield from check_memory(spec, lengths)
    yield from check_overlap(spec) if summary or spec.awaited else ()
    if spec.data.task == "text":
        yield from check_positions(spec, "data.max_length", spec.data.block_length)
        return
    yield from check_metrics_installed(spec.metrics)
    if spec.prompt.shots and not spec.prompt.examples and not spec.inherit:
        reason = "these pairs are drawn from the test set, and are then not scored"
        fix = "Name other pairs as prompt.examples."
        yield Problem("prompt.shots", spec.prompt.shots, reason, fix, "shots", "warning")
    generation = spec.generation
    for name in ("temperature", "top_k", "top_p", "min_p"):
        if (value := getattr(generation, name)) is not None and not generation.do_sample:
            fix = "Add generation.do_sample=true, or leave it out."
            yield Problem(f"generation.{name}", value, "has no effect without sampling", fix, "sampling")
    yield from check_positions(spec, "generation.max_new_tokens", generation.max_new_tokens)


def check_metrics_installed(metrics: Iterable[str]) -> Iterator[Problem]:
    return check_installed("score", *dict.fromkeys(["sacrebleu", *(METRICS[name].package for name in metrics)]))
