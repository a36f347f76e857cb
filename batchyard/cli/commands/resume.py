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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "run", "words", "json")


def run(options: argparse.Namespace) -> int:
    runs = chain_to_resume(select_runs(Root.locate(options.root), options.run))
    # The configs that the words name are the caller's.
    plan = plan_resumption(runs, options.words)
    with working_in(folder_to_resume_in(runs)):
        return run_plan(plan, as_json=options.json)
