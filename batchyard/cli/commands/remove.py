"""List runs to remove, or only their weights; with --yes, remove them."""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence

from batchyard.cli.arguments import add_shared
from batchyard.cli.reporting import entries_of
from batchyard.console.messages import as_text, command_line, counted, site_overrides, warn
from batchyard.console.tables import print_table
from batchyard.launch.control import removal
from batchyard.launch.control.leftover import sizes
from batchyard.launch.control.ranking import best_of
from batchyard.launch.control.select import select_several
from batchyard.launch.lost_files import can_restore_model, has_model, is_loadable
from batchyard.launch.status import Status, statuses
from batchyard.models.locate import source_run
from batchyard.report.rows import Row
from batchyard.runs.folder import Root, Run
from batchyard.runs.rates import finite
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.metrics import METRICS, is_function


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "runs", "json")
    parser.add_argument("--weights", action="store_true", help="only models and checkpoints; results and logs stay")
    parser.add_argument(
        "--keep-best", metavar="METRIC", help="only the weights of all but the run with the best eval_loss, chrf, ..."
    )
    parser.add_argument("--yes", action="store_true", help="remove what is listed")


def run(options: argparse.Namespace) -> int:
    root, only_weights = Root.locate(options.root), options.weights or options.keep_best is not None
    runs, kept = select_several(root, options.runs), list[str]()
    if options.keep_best is not None:
        runs, kept = _losers(statuses(runs), options.keep_best)
    listed = removal.plan_removal(root, runs, only_weights=only_weights)
    if options.yes:
        done = [removal.remove(status, leftovers) for status, leftovers in listed]
    else:
        each = sizes([leftover for _, leftovers in listed for leftover in leftovers])
        done = [(sum(next(each) for _ in leftovers), []) for _, leftovers in listed]
    rows = [
        {"id": status.id, "name": status.name, "bytes": size, "removed": options.yes and not errors}
        | {"paths": [str(leftover.path) for leftover in leftovers]}
        for (status, leftovers), (size, errors) in zip(listed, done, strict=True)
    ]
    for row, (_, errors) in zip(rows, done, strict=True):
        if errors:
            warn(f"{counted(len(errors), 'file')} of {row['id']} could not be removed: {errors[0].strerror}")
    if options.json:
        print(json.dumps(rows))
    else:
        _show([status for status, _ in listed], [size for size, _ in done], kept, options)
    return int(any(errors for _, errors in done))


def _losers(found: Sequence[Status], metric: str) -> tuple[list[Run], list[str]]:
    """Return the runs whose weights can go, and a sentence on each that is kept.

    A run is ranked by its own figure, or by that of its evaluation among `found`. Each step of a pipeline has its best.
    """
    if metric not in METRICS and not is_function(metric):
        raise Refused(Problem("--keep-best", metric, "ranks no runs", nearest(metric, METRICS)))
    step_of = {status.run: status.name if status.run.is_in_pipeline() else None for status in found}
    entries, steps = entries_of(found), defaultdict(list)
    # An evaluation's checkpoints/ holds only its batches.
    with_weights = {run.id for run in step_of if removal.weight_folders(run)} - {
        one.id for one in entries if one.scored
    }
    for status, entry in zip(found, entries, strict=True):
        scored = source_run(str(entry.settings.get("model.name")), status.run.root) if entry.scored else status.run
        if scored in step_of and entry.state == "completed" and finite(entry.metrics.get(metric)) is not None:
            row = entry.settings | entry.metrics | {"id": scored.id, "state": entry.state, "test_set": entry.test_set()}
            steps[step_of[scored]].append(row | {"loss_settings": entry.loss_settings})
    if not steps:
        fix = "`report` shows their figures."
        raise Refused(Problem("--keep-best", metric, "no completed run of these has it", fix))
    contests = {step: ranked for step, rows in steps.items() if (ranked := _contestants(rows, with_weights, found))}
    scored_ids = {row["id"] for rows in steps.values() for row in rows}
    winners = {row["id"]: row[metric] for row in (best_of(rows, metric, "--keep-best") for rows in contests.values())}
    beaten = {row["id"] for rows in contests.values() for row in rows}
    # A failed run keeps its checkpoints where no other run has done its step.
    beaten |= {one.id for one in found if one.state == "failed" and step_of[one.run] in contests} - scored_ids
    beaten -= winners.keys()
    kept = [f"Keeping {run_id}, with the best {metric}: {value:.4g}." for run_id, value in winners.items()]
    for run_id in sorted(with_weights - beaten - winners.keys()):
        kept.append(f"Keeping {run_id}, which has no {'whole model' if run_id in scored_ids else metric}.")
    return [run for run in step_of if run.id in beaten], kept


def _contestants(rows: Sequence[Row], with_weights: set[str], found: Sequence[Status]) -> list[Row]:
    """Return the rows that may be ranked. A model that is gone must not win, or none would be left."""
    # A run that may still go on is not judged by one of its checkpoints.
    ended = {one.id: one.run for one in found if one.id in with_weights and one.state in ("completed", "failed")}

    def is_whole(run: Run, step: int | None) -> bool:
        return has_model(run) or can_restore_model(run) if step is None else is_loadable(run.model_at(step))

    rows = [row for row in rows if row["id"] in ended]
    # Where none is whole, they may be in a form of the user's own.
    return [row for row in rows if is_whole(ended[row["id"]], row.get("model.step"))] or rows


def _show(listed: Sequence[Status], freed: Sequence[int], kept: Sequence[str], options: argparse.Namespace) -> None:
    print_table((it.name, it.id, it.state, f"{size / 1e6:,.1f} MB") for it, size in zip(listed, freed, strict=True))
    for sentence in kept:
        print(as_text(sentence))
    what = "the weights of " * bool(options.weights or options.keep_best) + counted(len(listed), "run")
    if not listed:
        print("Nothing to remove.")
    elif options.yes:
        print(f"Removed {what}, {sum(freed) / 1e6:,.1f} MB.")
    else:
        mode = ["--keep-best", options.keep_best] if options.keep_best else ["--weights"] * options.weights
        where = site_overrides() + (["--root", options.root] if options.root else [])
        again = command_line("remove", *options.runs, *mode, *where, "--yes")
        print(as_text(f"To remove {what}, {sum(freed) / 1e6:,.1f} MB: {again}"))
