"""Convert eurohpc-llm-bench's command line, `--experiment FILE [--KEY VALUE...]`, into batchyard's."""

import re
import sys
from typing import Any

from batchyard.cli.eurohpc import evaluation, training
from batchyard.cli.eurohpc.experiment import Experiment
from batchyard.cli.eurohpc.project import Project
from batchyard.console.messages import command_line, print_problems
from batchyard.launch.job.foreground import Launcher
from batchyard.launch.plan.planner import Planner
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.quoting import override_value

_ACTIONS = {"training": training.settings, "evaluation": evaluation.settings}
_SWITCHES = ("cached_tokenization", "tokenize_only", "test_prompts_only")
_LISTS = ("datasets", "metrics", "label_names", "peft.target_modules")
# batchyard's own options, and whether each takes a value.
_OWN_OPTIONS = {"json": False, "multirun": False, "help": False, "root": True, "cfg": True, "local_rank": True}
_OVERRIDE = re.compile(r"~[\w.]+|\+{0,2}[\w.]+=.*", re.S)


def translate(arguments: list[str]) -> list[str]:
    """Print the equivalent batchyard command, and return its arguments.

    `arguments` may include batchyard's own KEY=VALUE overrides, which take precedence over the experiment file.
    """
    given, overrides, options = _parse(arguments)
    project = Project()
    experiment = Experiment.read(given, project)
    action = str(experiment.take("action", "")).lower()
    if action not in _ACTIONS:
        raise Refused(Problem("action", action or None, "is not an action of an experiment", nearest(action, _ACTIONS)))
    launcher, overridden = Launcher.detect(), {override.partition("=")[0].lstrip("+~") for override in overrides}
    preview_limit = (experiment.take("max_examples") or 0) if experiment.is_on("test_prompts_only") else None
    settings = _ACTIONS[action](experiment, project, overridden)
    notes = experiment.unmatched()

    if (per_rank := settings.pop(training.BATCH_PER_RANK, None)) and "trainer.global_batch_size" not in overridden:
        ranks = launcher.rank.world_size if launcher else _count_ranks(overrides)
        settings["trainer.global_batch_size"] = per_rank * ranks
    kept = {key: value for key, value in settings.items() if _is_kept(key, value, overridden)}
    overrides = [*(f"{key}={override_value(value)}" for key, value in kept.items()), *overrides]
    if preview_limit is not None:
        limit = preview_limit if isinstance(preview_limit, int) and preview_limit > 0 else 10
        overrides = ["preview", *overrides, "--limit", str(limit)]
    if not launcher or launcher.rank.index == 0:
        print_problems(notes)
        print(f"In batchyard's own terms:\n  {command_line(*overrides)}", file=sys.stderr)
    return [*overrides, *options]


def _parse(arguments: list[str]) -> tuple[dict[str, Any], list[str], list[str]]:
    """Split the command line into the experiment's `--KEY VALUE` pairs, batchyard's overrides, and its options."""
    given, overrides, options, rest = dict[str, Any](), list[str](), list[str](), list(arguments)
    while rest:
        argument = rest.pop(0)
        if not argument.startswith("--"):
            (options if argument.startswith("-") else overrides).append(argument)
            continue
        name, equals, attached = argument[2:].partition("=")
        name, values = name.replace("-", "_"), [attached] if equals else []
        most = 0 if name in _SWITCHES or _OWN_OPTIONS.get(name) is False else len(arguments) if name in _LISTS else 1
        while len(values) < most and rest and not rest[0].startswith("--"):
            if values and _OVERRIDE.fullmatch(rest[0]):
                break
            values.append(rest.pop(0))
        if most and not values:
            raise Refused(Problem(f"--{name}", None, "needs a value"))
        if name in _OWN_OPTIONS:
            options += [f"--{name}", *values]
        else:
            given[name] = values if name in _LISTS else values[0] if values else True
    return given, overrides, options


def _count_ranks(overrides: list[str]) -> int:
    """Return how many ranks a run with these overrides has.

    The original sets a batch size for each GPU, and batchyard a global one.
    """
    placement = [override for override in overrides if override.lstrip("+").startswith(("cluster", "resources"))]
    plan = Planner().plan(["action=command", *placement])
    if not plan.runs:
        raise Refused(*plan.problems)
    if len(counts := {run.spec.placement.ranks for run in plan.runs}) > 1:
        raise Refused(Problem("trainer.global_batch_size", None, "is required in a sweep over the number of ranks"))
    return counts.pop()


def _is_kept(key: str, value: Any, overridden: set[str]) -> bool:
    """Return whether to keep a setting from the file: it has a value, and neither it nor its group is overridden."""
    return value is not None and key not in overridden and key.partition(".")[0] not in overridden
