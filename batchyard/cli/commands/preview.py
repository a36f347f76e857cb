"""Show training examples as the model sees them, and what it learns of each."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any

from batchyard.cli.arguments import add_shared, overrides_of
from batchyard.console.messages import as_text, print_or_refuse
from batchyard.spec.errors import Problem, Refused, RunError, has_error

# What Transformers takes for "not learned".
_IGNORED_LABEL = -100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "overrides", "json")
    parser.add_argument("--limit", type=int, default=3, metavar="N", help="how many, in file order; 0 for all")


def run(options: argparse.Namespace) -> int:
    from batchyard.data_tools.corpus import Corpus
    from batchyard.data_tools.sampling import Sample
    from batchyard.data_tools.sizes import is_large
    from batchyard.data_tools.tokenizing import Encoder
    from batchyard.models.positions import usable_positions
    from batchyard.models.source import ModelSource

    if options.limit < 0:
        raise Refused(Problem("--limit", options.limit, "must not be negative", "Give 0 for all."))
    spec = _checked_spec(overrides_of(options))
    try:
        encoder = Encoder(ModelSource(spec).open().load_tokenizer(), spec.prompt, spec.data, usable_positions(spec))
        corpus = Corpus(spec.data, spec.root, split=not spec.action.scores)
        if options.limit and corpus.split and is_large(spec.data, spec.root):
            # Splitting the whole would read all of it before the first example.
            corpus = Sample(spec.data, spec.root, spec.format_version, large=True)
        encoded = encoder.encode(example for example in corpus if not example.held_out)
        rows = (_row(*entry, encoder) for entry in itertools.islice(encoded, options.limit or None))
        if options.json:
            print(json.dumps(list(rows)))
        else:
            for number, row in enumerate(rows, 1):
                print(*_lines(number, row, encoder.tokenizer), "", sep="\n")
    except RunError as error:
        raise Refused(Problem("", None, str(error))) from None
    for reason, count in (corpus.dropped + encoder.dropped).items():
        print(f"Left out{' so far' * bool(options.limit)}: {count:,} {reason}.", file=sys.stderr)
    return 0


def _checked_spec(overrides: list[str]) -> Any:
    """Plan and check a sweep's first point. The model is looked for on this machine, whatever the cluster."""
    from batchyard.data_tools.checks import check_data
    from batchyard.launch.plan.checks import not_overruled
    from batchyard.launch.plan.planner import Planner
    from batchyard.models.checks import check_installed, check_model

    # A dry run leaves a Hub dataset unread.
    overrides = [item for item in overrides if not item.startswith("dry_run=")]
    has_action = any(item.lstrip("+").startswith(("action=", "experiment=")) for item in overrides)
    plan = Planner().plan(overrides if has_action else ["action=training", *overrides])
    problems = plan.problems
    if plan.runs and not has_error(problems):
        first, spec = plan.runs[0], plan.runs[0].spec
        if len(plan.runs) > 1:
            label = as_text(first.entry or first.point or first.id)
            print(f"The first of {len(plan.runs):,} runs: {label}.", file=sys.stderr)
        spec = spec.model_copy(update={"cluster": spec.cluster.model_copy(update={"internet": True})})
        if "data" not in spec.action.reads or spec.data.random_examples:
            raise Refused(Problem("action", spec.action.name, "reads no text here, so there is nothing to preview"))
        found = [*check_installed("train", "transformers"), *check_model(spec, needs_gpu=False)]
        problems += not_overruled([*found, *check_data(spec, split=not spec.action.scores)[1]], spec.skip_checks)
    print_or_refuse(problems)
    return spec


def _row(example: Any, tokens: Any, encoder: Any) -> dict[str, Any]:
    ids = tokens.ids.tolist()
    labels = [token if learned else _IGNORED_LABEL for token, learned in zip(ids, tokens.learned, strict=True)]
    # A block of running text holds several documents, or a part of one.
    target = encoder.tokenizer.decode(ids) if encoder.renderers[example.origin].task == "text" else example.target
    rejected = {"rejected": example.rejected.target} if example.rejected else {}
    return {"source": example.source, "target": target, **rejected, "input_ids": ids, "labels": labels}


def _lines(number: int, row: dict[str, Any], tokenizer: Any) -> Iterator[str]:
    is_learned = [label != _IGNORED_LABEL for label in row["labels"]]
    yield f"Example {number}: {len(is_learned)} tokens, {sum(is_learned)} learned"
    verbs = iter(("prefers", "rejects")) if "rejected" in row else itertools.repeat("learns")
    for learned, part in itertools.groupby(zip(is_learned, row["input_ids"], strict=True), key=lambda pair: pair[0]):
        # As a literal, so that spaces and line breaks show, and no sentence can drive the terminal.
        yield f"  {next(verbs) if learned else 'sees':<8}{tokenizer.decode([token for _, token in part])!r}"
