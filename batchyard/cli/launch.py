"""`batchyard KEY=VALUE...`: run or submit."""

import argparse
import contextlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

import batchyard
from batchyard.api import RunPlan, plans_of
from batchyard.cli.arguments import overrides_of
from batchyard.console.json_output import stdout_to_stderr
from batchyard.hpc_tech.ranks import LAUNCHERS, Rank
from batchyard.launch.control.carry_out import carry_out
from batchyard.launch.plan.planned import Plan
from batchyard.launch.plan.planner import Planner
from batchyard.launch.plan.submission import checked_submission
from batchyard.launch.remote.hints import has_host, suggesting_stage
from batchyard.launch.status import Status, statuses
from batchyard.spec.errors import Problem, Refused, has_error
from batchyard.spec.storage import dump_spec


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="batchyard", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", metavar="words", nargs="*")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("-sc", "--shell-completion", action="store_true")
    parser.add_argument("--root")
    parser.add_argument("--version", action="version", version=f"batchyard {batchyard.__version__}")
    # Accepted and not needed: Hydra's, and the one that the deepspeed launcher adds.
    parser.add_argument("-m", "--multirun", "--resolve", action="store_true")
    parser.add_argument("--local_rank", "--local-rank")
    return parser


def read_options(arguments: list[str]) -> argparse.Namespace:
    options, unknown = make_parser().parse_known_intermixed_args(arguments)
    if unknown:
        fix = "Overrides are written KEY=VALUE, without dashes; see --help."
        raise Refused(Problem("", None, f"No such option: {unknown[0]}", fix))
    return options


def launch(arguments: list[str]) -> int:
    overrides = overrides_of(options := read_options(arguments))
    if options.cfg:
        return _show_specs(Planner().plan(overrides), as_json=options.json)
    if any(map(Rank.from_launcher, LAUNCHERS)):
        from batchyard.cli.joined import join

        if (status := join(overrides)) is not None:
            return status
    planner = Planner()
    if has_host(overrides, planner.composer):
        from batchyard.launch.remote.forward import forward_spec

        return forward_spec(None, overrides, as_json=options.json)
    with suggesting_stage(overrides):
        return run_plan(planner.plan(overrides), as_json=options.json)


def _show_specs(plan: Plan, *, as_json: bool) -> int:
    if has_error(plan.problems):
        raise Refused(*plan.problems)
    if as_json:
        print(json.dumps([run.spec.model_dump(mode="json") for run in plan.runs]))
    else:
        print("---\n".join(dump_spec(run.spec) for run in plan.runs), end="")
    return 0


def run_plan(plan: Plan, *, as_json: bool) -> int:
    """Check a plan and carry it out. Return 1 if a run that was waited for did not complete, else 0."""
    with stdout_to_stderr() if as_json else contextlib.nullcontext():
        submission = checked_submission(plan)
        final = carry_out(submission, scripts=not as_json, report=_report)
    if as_json and submission.runs[0].spec.dry_run:
        print(json.dumps([_as_json(planned) for planned in plans_of(submission)]))
    elif as_json:
        found = final or statuses([run.run for run in submission.runs])
        print(json.dumps([status.as_json() for status in found]))
    return int(any(status.state != "completed" for status in final or ()))


def _report(final: Sequence[Status]) -> Iterable[dict[str, Any]]:
    from batchyard.cli.reporting import print_report

    return print_report(final)


def _as_json(planned: RunPlan) -> dict[str, Any]:
    return {name: value for name, value in vars(planned).items() if name != "spec"} | {"cost": vars(planned.cost)}
