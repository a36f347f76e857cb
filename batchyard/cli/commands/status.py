"""Show the state of runs."""

import argparse
import json

from batchyard.cli.arguments import add_shared
from batchyard.console.messages import as_text, print_table
from batchyard.launch.control.select import select_runs
from batchyard.launch.control.tree import as_tree
from batchyard.launch.status import Status, statuses
from batchyard.runs.folder import Root


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "any_run", "json")


def run(options: argparse.Namespace) -> int:
    root = Root.locate(options.root)
    found = sorted(statuses(select_runs(root, options.run)), key=lambda entry: entry.submitted)
    if found or options.json:
        print_statuses(found, options.json)
    else:
        print(f"There are no runs in {root.dir}" + ("." if root.dir.exists() else ": it does not exist."))
    return 0


def print_statuses(found: list[Status], as_json: bool) -> None:
    if as_json:
        print(json.dumps([entry.as_json() for entry in found]))
        return
    by_id, tree = {entry.id: entry for entry in found}, as_tree({entry.id: entry.after for entry in found})
    rows = [
        (branch + run_id, it.name, it.state, it.job_id, it.step, it.point, it.reason)
        for run_id, branch in tree.items()
        for it in [by_id[run_id]]
    ]
    header = ("ID", "NAME", "STATE", "JOB", "STEP", "POINT" * any(entry.point for entry in found), "REASON")
    has_names = any(entry.name for entry in found)
    print_table([row if has_names else (row[0], *row[2:]) for row in (header, *rows)])
    for entry in found:
        for warning in entry.warnings:
            print(as_text(f"{entry.id}: {warning}."))
