"""Go on from the last checkpoint, with today's code.

Resources, cluster and recovery settings may change.
"""

import argparse

from batchyard.cli.arguments import add_shared
from batchyard.cli.launch import run_plan
from batchyard.launch.control.select import chain_to_resume, select_runs
from batchyard.launch.control.summary import working_in
from batchyard.launch.plan.resumption import folder_to_resume_in, plan_resumption
from batchyard.runs.folder import Root
from batchyard.spec.errors import Problem, Refused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "runs", "overrides", "json")


def run(options: argparse.Namespace) -> int:
    root, names = Root.locate(options.root), [item for item in options.runs if "=" not in item]
    if not names:
        raise Refused(Problem("", None, "resume needs a run", "Give its name or id before the overrides."))
    runs = list(dict.fromkeys(run for name in names for run in chain_to_resume(select_runs(root, name))))
    # The configs that the overrides name are the caller's.
    plan = plan_resumption(runs, [item for item in (*options.runs, *options.overrides) if "=" in item])
    with working_in(folder_to_resume_in(runs)):
        return run_plan(plan, as_json=options.json)
