"""`batchyard COMMAND`: act on runs that exist."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from batchyard.console.messages import command_line, counted, print_table
from batchyard.launch.control.select import latest_run, select_runs
from batchyard.launch.control.status import Status, statuses
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec.errors import Problem, Refused, nearest

_RUN_HELP = "an id, a unique prefix, a sweep's id or a job id"
_ARGUMENTS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "run": (["run"], {"metavar": "RUN", "help": _RUN_HELP}),
    "any_run": (["run"], {"metavar": "RUN", "nargs": "?", "help": _RUN_HELP}),
    "words": (["words"], {"metavar": "KEY=VALUE", "nargs": "*", "help": "resources, cluster and recovery settings"}),
    "json": (["--json"], {"action": "store_true", "help": "print JSON alone"}),
    "rank": (["--rank"], {"type": int, "help": "only this rank (default: rank 0, and the rank that failed)"}),
    "follow": (["-f", "--follow"], {"action": "store_true", "help": "keep printing until the run ends"}),
    "yes": (["--yes"], {"action": "store_true", "help": "remove what is listed"}),
}


def run_command(arguments: list[str]) -> int:
    name = arguments[0]
    if name not in COMMANDS:
        raise Refused(
            Problem("", None, f"No such command: {name}", nearest(name, COMMANDS) + " Settings are KEY=VALUE.")
        )
    function, takes = COMMANDS[name]
    parser = argparse.ArgumentParser(prog=f"batchyard {name}", description=function.__doc__)
    parser.add_argument("--root", metavar="DIR", help="where the runs are (default: $BATCHYARD_ROOT, else ./outputs)")
    for flags, settings in (_ARGUMENTS[argument] for argument in takes):
        parser.add_argument(*flags, **settings)
    # root=DIR is how it was typed at submission.
    options = parser.parse_intermixed_args(
        [f"--{word}" if word.startswith("root=") else word for word in arguments[1:]]
    )
    return function(Root.locate(options.root), options)


def _print_json(value: Any) -> None:
    print(json.dumps(value))


def _print_statuses(found: list[Status], as_json: bool) -> None:
    if as_json:
        _print_json([entry.as_json() for entry in found])
        return
    rows = [(entry.id, entry.state, entry.job_id, entry.step, entry.point, entry.reason) for entry in found]
    header = ("ID", "STATE", "JOB", "STEP", "POINT" * any(entry.point for entry in found), "REASON")
    print_table([header, *rows])


def status(root: Root, options: argparse.Namespace) -> int:
    """Show the state of runs"""
    found = sorted(statuses(select_runs(root, options.run)), key=lambda entry: entry.submitted)
    if found or options.json:
        _print_statuses(found, options.json)
    else:
        print(f"There are no runs in {root.dir}" + ("." if root.dir.is_dir() else ": it does not exist."))
    return 0


def logs(root: Root, options: argparse.Namespace) -> int:
    """Print a run's log"""
    from batchyard.launch.control import follow

    runs = select_runs(root, options.run) if options.run else [latest_run(root)]
    if options.follow:
        follow.wait_for(runs, rank=options.rank or 0, from_attempt=1)
        return 0
    for run in runs:
        paths = follow.log_files(run, options.rank)
        for path in paths:
            if len(paths) > 1 or len(runs) > 1:
                print(f"==> {path.relative_to(root.dir)} <==")
            print(path.read_text(errors="replace"), end="")
        if not paths:
            print(f"{run.id} has no log{'' if options.rank is None else f' of rank {options.rank}'}.")
    return 0


def cancel(root: Root, options: argparse.Namespace) -> int:
    """Stop runs, and keep them from being requeued"""
    from batchyard.launch.control.cancel import cancel as cancel_runs

    runs = select_runs(root, options.run)
    stopped = cancel_runs(runs)
    if stopped or options.json:
        _print_statuses(stopped, options.json)
    else:
        print(f"Nothing to cancel: {options.run} has already ended.")
    return 0


def resume(root: Root, options: argparse.Namespace) -> int:
    """Go on from the last checkpoint, with today's code"""
    from batchyard.cli.launch import run_plan
    from batchyard.launch.plan.resumption import plan_resumption

    return run_plan(plan_resumption(select_runs(root, options.run), options.words), as_json=options.json)


def clean(root: Root, options: argparse.Namespace) -> int:
    """List old checkpoints, snapshots and caches; with --yes, remove them"""
    from batchyard.launch.control.cleanup import find_leftovers

    leftovers = find_leftovers(root, select_runs(root, options.run) if options.run else None)
    rows = [
        {"path": str(item.path), "bytes": item.bytes, "why": item.why, "removed": options.yes} for item in leftovers
    ]
    total = f"{sum(item.bytes for item in leftovers) / 1e6:,.1f} MB in {counted(len(leftovers), 'folder')}"
    if options.json:
        _print_json(rows)
    elif leftovers:
        print_table([(f"{item.bytes / 1e6:,.1f} MB", item.path.relative_to(root.dir), item.why) for item in leftovers])
    for item in leftovers if options.yes else ():
        files.remove_folder(item.path)
    if not options.json:
        again = command_line(
            "clean", *filter(None, [options.run]), *(["--root", options.root] if options.root else []), "--yes"
        )
        print(
            "Nothing to remove."
            if not leftovers
            else f"Removed {total}."
            if options.yes
            else f"To remove {total}: {again}"
        )
    return 0


COMMANDS: dict[str, tuple[Callable[[Root, argparse.Namespace], int], list[str]]] = {
    "status": (status, ["any_run", "json"]),
    "logs": (logs, ["any_run", "rank", "follow"]),
    "cancel": (cancel, ["run", "json"]),
    "resume": (resume, ["run", "words", "json"]),
    "clean": (clean, ["any_run", "yes", "json"]),
}
