"""Score existing translations against references, or by a metric that needs none."""

import argparse
import dataclasses
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from batchyard.cli import scoring
from batchyard.cli.arguments import add_shared
from batchyard.console.messages import print_problems
from batchyard.models.metric_inputs import check_languages
from batchyard.spec.errors import Problem, Refused, RunError
from batchyard.spec.metrics import metric_of

_DEFAULT_METRICS = ("bleu", "chrf", "chrf++", "ter")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hypotheses", metavar="HYPOTHESES", help="the translations, one a line; - is standard input")
    parser.add_argument("references", metavar="REFERENCE", nargs="*", help="a file for each reference translation")
    parser.add_argument("--source", metavar="FILE", help="what was translated, for COMET and your own metrics")
    parser.add_argument("--num-refs", type=int, metavar="N", help="how many references a line has, between tabs")
    parser.add_argument("--baseline", metavar="FILE", help="other translations, to test the difference against")
    parser.add_argument("--lang", default="", help="the target language, if the references do not show its script")
    parser.add_argument("--encoding", help="of the files that are not UTF-8")
    scoring.add_metrics_options(parser, ",".join(_DEFAULT_METRICS))
    add_shared(parser, "json")


def run(options: argparse.Namespace) -> int:
    metrics = scoring.chosen_metrics(options.metrics, _DEFAULT_METRICS)
    if problems := list(_check_needs(options, metrics)):
        raise Refused(*problems)
    from batchyard.evaluation import scores

    systems, references, sources = _read(options)
    given: dict[str, Any] = {"sources": sources, "spec": scoring.chosen_judges(options.metric_model, metrics)}
    with scoring.as_a_command():
        if options.baseline:
            found = scores.compare(systems[1], systems[0], references, metrics, options.lang, **given)
        else:
            found = scores.score(systems[0], references, metrics, options.lang, **given)
    if options.json:
        print(json.dumps({"examples": len(systems[0]), **found}))
    else:
        scoring.print_rows([scoring.columns(found, one) | {"SIGNATURE": found[f"{one}_signature"]} for one in metrics])
    return 0


def _check_needs(options: argparse.Namespace, metrics: Sequence[str]) -> Iterator[Problem]:
    # Whether a learned metric needs references is for its checkpoint to say.
    need_references = [name for name in metrics if name in scoring.BY_REFERENCES]
    if need_references and not options.references:
        fix = "Name it after the translations. With none, --metrics takes cometkiwi, xcomet and wrong_language."
        yield Problem("", None, f"A REFERENCE file is required for {', '.join(need_references)}", fix)
    for name in (name for name in metrics if metric_of(name).checkpoint and not options.source):
        yield Problem("--metrics", name, "needs the sources", "Add --source FILE.")
    if "wrong_language" in metrics:
        if not (options.lang or options.references):
            yield Problem("--metrics", "wrong_language", "needs the target language", "Add --lang, such as --lang hr.")
        yield from (dataclasses.replace(one, check="") for one in check_languages([options.lang], "--metrics"))


def _read(options: argparse.Namespace) -> tuple[list[Sequence[str]], list[Sequence[str]], Sequence[str] | None]:
    """Read the sentences of each system (the baseline last), of each reference translation, and of the source."""
    from batchyard.data_tools.readers import Reading, aligned
    from batchyard.evaluation.references import split_at_tabs
    from batchyard.spec.data import DataSpec, SourceSpec

    try:
        source = SourceSpec(encoding=options.encoding)
    except ValueError:
        raise Refused(Problem("--encoding", options.encoding, "is not an encoding", "One is windows-1250.")) from None
    reading = Reading(source, DataSpec(target_lang=options.lang) if options.lang else DataSpec(), "")
    names = [options.hypotheses, *options.references, *filter(None, (options.baseline, options.source))]
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: _as_file(name, Path(folder, f"pipe-{place}-")) for place, name in enumerate(set(names))}

        def reworded(message: object) -> str:
            text = str(message).replace("data.encoding", "--encoding")
            for name, path in paths.items():
                text = text.replace(str(path), name)
            return text

        try:
            rows = list(aligned.rows([paths[name] for name in names], reading))
            has_references = any(any(row[1 : 1 + len(options.references)]) for row in rows)
            if not (has_references if options.references else rows):
                raise Refused(Problem(names[bool(options.references)], None, "has no sentences"))
            streams = dict(zip(names, zip(*rows, strict=True), strict=True))
            references = [
                stream
                for name in options.references
                for stream in split_at_tabs(streams[name], paths[name], options.num_refs, reading)
            ]
        except RunError as error:
            raise Refused(Problem("", None, reworded(error))) from None
    print_problems(Problem("", None, reworded(warning), level="warning") for warning in reading.warnings)
    systems: list[Sequence[str]] = [streams[name] for name in (options.hypotheses, options.baseline) if name]
    return systems, references, streams.get(options.source)


def _as_file(name: str, spare: Path) -> Path:
    """Return a path to read. Standard input or a pipe is saved to `spare`, since files are read more than once."""
    if name != "-" and not Path(name).is_fifo():
        return Path(name)
    spare.write_bytes(sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes())
    return spare
