"""Print a run's log."""

import argparse
import sys

from batchyard.cli.arguments import add_shared
from batchyard.console.messages import as_text
from batchyard.launch.control import follow
from batchyard.launch.control.select import latest_run, select_runs
from batchyard.runs.folder import Root


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "any_run")
    parser.add_argument("--rank", type=int, help="only this rank (default: rank 0, and the rank that failed)")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the run ends")


def run(options: argparse.Namespace) -> int:
    root = Root.locate(options.root)
    runs = select_runs(root, options.run) if options.run else [latest_run(root)]
    if options.follow:
        follow.wait_for(runs, rank=options.rank or 0, from_attempt=1)
        return 0
    for chosen in runs:
        paths = follow.log_files(chosen, options.rank)
        for path in paths:
            if len(paths) > 1 or len(runs) > 1:
                print(f"==> {path.relative_to(root.dir)} <==")
            with path.open(errors="replace") as log:
                sys.stdout.writelines(as_text(line, colours=True) for line in log)
        if not paths:
            print(f"{chosen.id} has no log{'' if options.rank is None else f' of rank {options.rank}'}.")
    return 0
