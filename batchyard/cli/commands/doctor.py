"""Check a site, in part with one short job, and say how to fix what is wrong.

With dry_run=true nothing is submitted. For cluster=slurm it drafts a profile too.
"""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING

from batchyard.cli.arguments import add_shared, overrides_of
from batchyard.console.json_output import stdout_to_stderr
from batchyard.console.tables import print_table

if TYPE_CHECKING:
    from batchyard.launch.plan.planner import Planner

_ACTION = "action=selftest"
_DRAFT_HEADING = """
# A draft from what Slurm reports. Add its billing and storage, drop the queues that you should not
# use, and save it as ~/.config/batchyard/cluster/NAME.yaml."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root", "overrides", "json")
    parser.add_argument("--gpu", action="store_true", help="also check and time training on a GPU, with random models")


def run(options: argparse.Namespace) -> int:
    from batchyard.launch.plan.planner import Planner
    from batchyard.launch.remote.forward import forward_spec
    from batchyard.launch.remote.inputs import specs_of

    overrides = overrides_of(options)
    cluster = specs_of([*overrides, _ACTION])[0].cluster
    given = {item.lstrip("+").partition("=")[0] for item in overrides}
    usual = {
        "resources.nodes": 2 if cluster.scheduler == "slurm" else 1,
        "resources.time": "20m" if options.gpu else "10m",
        # A rehearsal takes the debug queue, whichever is named.
        "rehearse": "false" if given & {"cluster.partition", "cluster.qos"} else "true",
    }
    added = [_ACTION, "fresh=true", "wait=true", "then=null", "recovery.max_requeues=0", "recovery.max_retries=0"]
    added += [f"{key}={value}" for key, value in usual.items() if key not in given]
    if options.gpu:
        added.append("action.run=batchyard.launch.gpu_check.action:run")
        # It must pass with no network, so a model is looked for only if one is named.
        added += [] if given & {"model", "model.name"} else ["model.name=null"]
    if cluster.host:
        return forward_spec("doctor", overrides, as_json=options.json, added=added)
    return diagnose(Planner(), overrides, [*overrides, *added], as_json=options.json)


def diagnose(planner: "Planner", typed: list[str], overrides: list[str], *, as_json: bool) -> int:
    """Examine a site and print the findings. `typed` are the user's overrides, and `overrides` add the test job's."""
    import yaml

    from batchyard.launch.doctor import examine
    from batchyard.launch.remote.hints import stage_command
    from batchyard.slurm import commands
    from batchyard.slurm.profile import draft_profile

    plan = planner.plan(overrides)
    with stdout_to_stderr():
        findings = examine(plan, stage_command([*typed, _ACTION]))
    cluster = plan.runs[0].spec.cluster
    is_unknown = cluster.scheduler == "slurm" and not cluster.queues and commands.is_installed()
    profile = draft_profile(cluster.account, cluster.slurm_cluster) if is_unknown else None
    if as_json:
        print(json.dumps({"findings": [dataclasses.asdict(finding) for finding in findings], "profile": profile}))
    else:
        print_table([(finding.state, finding.topic, finding.text) for finding in findings])
        if profile:
            print(_DRAFT_HEADING)
            print(yaml.safe_dump(profile, sort_keys=False, default_flow_style=None, width=120), end="")
    return int(any(finding.state == "error" for finding in findings))
