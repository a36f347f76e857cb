"""Test whether evaluation runs' translations are better than a baseline's."""

import argparse
import json
import operator
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from batchyard.cli import scoring
from batchyard.cli.arguments import add_shared
from batchyard.console.messages import warn
from batchyard.data_tools.mixture import Mixture
from batchyard.evaluation.judges import Judges
from batchyard.launch.control.select import select_runs
from batchyard.runs import files
from batchyard.runs.folder import Root, Run
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.metrics import CAVEATS, metric_of
from batchyard.spec.storage import load_spec

Predictions = list[dict[str, str]]
_NAME_ONE = "Name a completed run of action=evaluation; `status` lists them."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", metavar="BASELINE", help="the evaluation run to compare against")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="evaluation runs, or a sweep for all of its evaluations")
    add_shared(parser, "root", "json")
    scoring.add_metrics_options(parser, "those of the first RUN")


def run(options: argparse.Namespace) -> int:
    root = Root.locate(options.root)
    baseline, *others = _evaluations(root, options.baseline)
    if others:
        raise Refused(Problem(options.baseline, None, f"holds {len(others) + 1} evaluations", _NAME_ONE))
    runs = {each.id: each for name in options.runs for each in _evaluations(root, name) if each.id != baseline.id}
    if not (chosen := list(runs.values())):
        raise Refused(Problem(baseline.id, None, "is the baseline itself", "Name another run."))
    first = load_spec(chosen[0].spec_file)
    if first.own_metrics and first.action.code:
        # After the working folder, so that the run's metrics are found from anywhere.
        sys.path += [str(Path.cwd()), first.action.code]
    metrics = scoring.chosen_metrics(options.metrics, first.metrics or ["bleu", "chrf"])
    judges = scoring.chosen_judges(options.metric_model, metrics, first)
    with scoring.as_a_command():
        results = [result for each in chosen for result in _compare(baseline, each, metrics, judges)]
    if options.json:
        print(json.dumps(results))
    else:
        _print_by_set(results, metrics)
    return 0


def _evaluations(root: Root, name: str) -> list[Run]:
    runs = select_runs(root, name)
    if not (found := [each for each in runs if each.predictions_file.is_file()]):
        raise Refused(Problem(name, None, "has no translations", _NAME_ONE))
    missing = [each.id for each in runs if each not in found and load_spec(each.spec_file).action.scores]
    if missing:
        warn(f"Left out, with no translations: {', '.join(missing)}")
    return found


def _compare(baseline: Run, other: Run, metrics: Sequence[str], judges: Judges) -> Iterator[dict[str, Any]]:
    """Yield the paired test of a run against the baseline on each test set."""
    from batchyard.evaluation import scores

    theirs, ours = (files.read_json_lines(each.predictions_file) for each in (baseline, other))
    _refuse_other_tests(theirs, ours, f"{baseline.id} and {other.id}")
    mixture, claim = Mixture(load_spec(other.spec_file).data), other.latest_claim()
    about = {"baseline": baseline.id, "run": other.id, "name": other.name(), "point": claim["point"] if claim else ""}
    for name in dict.fromkeys(row.get("set", "") for row in ours):
        members = [index for index, row in enumerate(ours) if row.get("set", "") == name]
        before, after = ([rows[index]["hypothesis"] for index in members] for rows in (theirs, ours))
        references = [[ours[index]["reference"] for index in members]]
        sources, language = [ours[index]["source"] for index in members], mixture.languages_of_set(name)[1]
        found = scores.compare(before, after, references, metrics, language, sources=sources, spec=judges)
        counts = _caveats(other, name) | {f"{key}_baseline": count for key, count in _caveats(baseline, name).items()}
        yield about | {"set": name, "examples": len(members)} | found | counts


def _caveats(run: Run, set_name: str) -> dict[str, int | None]:
    metrics = run.metrics()
    of_set = next((part for part in metrics.get("sets", ()) if part["name"] == set_name), metrics)
    return {name: of_set.get(name) for name in CAVEATS}


def _caveat_cells(result: dict[str, Any]) -> dict[str, str]:
    def cell(name: str) -> str:
        own, baseline = ("unknown" if result[key] is None else result[key] for key in (name, f"{name}_baseline"))
        return f"{own} (baseline {baseline})" if baseline else str(own)

    return {title.upper(): cell(name) for name, title in CAVEATS.items()}


def _refuse_other_tests(theirs: Predictions, ours: Predictions, names: str) -> None:
    one, other = ([(row["source"], row["reference"]) for row in rows] for rows in (theirs, ours))
    if one == other and one:
        return
    how = f"of {len(one):,} and {len(other):,} sentences"
    if len(one) == len(other) and one:
        how = f"sentence {next(index for index, pair in enumerate(one) if pair != other[index]) + 1:,} differs"
    fix = "A paired test needs both evaluated on the same data; data.path=run:RUN gives what RUN held out."
    raise Refused(Problem("", None, f"{names} translated different test sets ({how})", fix))


def _print_by_set(results: list[dict[str, Any]], metrics: Sequence[str]) -> None:
    """Print a table for each test set, with the best run first under each metric."""
    for name in dict.fromkeys(result["set"] for result in results):
        of_set, rows = [result for result in results if result["set"] == name], []
        print(f"Against {of_set[0]['baseline']}, on {name or 'the test set'} ({of_set[0]['examples']:,} sentences):")
        for metric in metrics:
            for result in sorted(of_set, key=operator.itemgetter(metric), reverse=metric_of(metric).sign > 0):
                cells = scoring.columns(result, metric) | _caveat_cells(result)
                rows.append({"NAME": result["name"], "RUN": result["run"], **cells, "POINT": result["point"]})
        scoring.print_rows(rows)
        for metric in metrics:
            print(f"{metric} signature: {of_set[0][f'{metric}_signature']}")
