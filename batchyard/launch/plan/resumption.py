"""Plan runs again from their stored specs, under the same ids."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from batchyard.data_tools.fingerprints import fingerprint, folder_fingerprint
from batchyard.data_tools.rendering import language_names
from batchyard.launch.choice import chosen_spec
from batchyard.launch.compose.composer import Composer, apply_values
from batchyard.launch.compose.overrides import within_run
from batchyard.launch.compose.sweep import parse_overrides
from batchyard.launch.job.manifest import submitted_from
from batchyard.launch.plan.planned import Plan, PlannedRun
from batchyard.launch.plan.planner import Planner
from batchyard.launch.plan.runs import specs_up_to
from batchyard.runs import files
from batchyard.runs.folder import Root, Run
from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec
from batchyard.spec.validation import unknown_key

# None of these changes what is learned.
_CHANGEABLE = (
    "cluster", "resources", "recovery", "budget", "wait", "dry_run", "skip_checks",
    "sweep.throttle", "sweep.share_node", "trainer.micro_batch_tokens",
    "trainer.per_device_train_batch_size", "trainer.per_device_eval_batch_size", "trainer.gradient_accumulation_steps",
    "trainer.activation_checkpointing", "trainer.save_steps", "trainer.save_total_limit", "trainer.logging_steps",
)  # fmt: skip
_PER_SUBMISSION = ("placement", "fingerprints", "environments", "wait", "dry_run", "fresh", "then")


def plan_resumption(runs: Sequence[Run], overrides: Sequence[str]) -> Plan:
    """Plan these runs again with the overrides applied. Each must be listed after the runs that it waits for."""
    planner, plan = Planner(), Plan(resumes=True)
    composer, planned = planner.composer, dict[str, PlannedRun]()
    all_changes, names = _read_changes(overrides, composer), set[str | None]()
    for run in runs:
        stored, claim = chosen_spec(run), run.latest_claim()
        names.add(name := run.name(claim) or stored.name)
        own = {within_run(key): value for key, value in all_changes.items() if key.startswith(f"pipeline.{name}.")}
        changes = {key: value for key, value in all_changes.items() if within_run(key) == key} | own
        groups = {key: changes.pop(key) for key in list(changes) if key in composer.groups}
        tree = stored.model_dump(exclude=set(_PER_SUBMISSION))
        tree |= {"action": _todays_action(stored, composer), "name": name}
        if stored.prompt.templates:
            tree["prompt"]["language_names"] = language_names(stored.prompt, stored.data)
        if stored.prompt.shot_pairs is None and not stored.data.is_mixed:
            # It began with no few-shot pairs, and drawing them now would change its prompts.
            tree["prompt"]["shots"] = 0
        if Path(stored.root) != run.root.dir:
            tree = _moved(tree, stored.root, run.root.dir) | {"root": str(run.root.dir)}
        tree |= {key: composer.compose(groups).get(key) for key in groups}
        after = tuple(claim["after"]) if claim else ()
        earlier = {key: spec for one in after if one in planned for key, spec in specs_up_to(planned[one]).items()}
        spec = planner.spec_of(apply_values(tree, changes), plan.problems, earlier)
        if spec is None:
            continue
        if "data" in stored.fingerprints and _has_other_data(spec, stored.fingerprints):
            fix = "Restore the data, or submit the command again to start a new run on it."
            plan.problems.append(Problem("data", None, f"has changed since {run.id} was submitted", fix))
        spec = spec.model_copy(update={"fingerprints": stored.fingerprints})
        point, follows = (claim["point"], claim.get("follows")) if claim else ("", None)
        planned[run.id] = PlannedRun(run.id, spec, point, after, follows, entry=name if run.is_in_pipeline() else None)
    for key in all_changes:
        if within_run(key) != key and (entry := key.split(".")[1]) not in names:
            fix = nearest(entry, filter(None, names))
            plan.problems.append(Problem(key, None, "none of these runs has that name", fix))
    plan.runs = list(planned.values())
    return plan


def folder_to_resume_in(runs: Sequence[Run]) -> Path:
    """Return the folder that the runs were submitted from, if they have code of their own, or else the current one."""
    folders = {folder: run for run in runs if not run.is_completed() and (folder := _own_folder(run))}
    if len(folders) > 1:
        listed = " and ".join(map(str, list(folders)[:2]))
        raise Refused(Problem("", None, f"These runs were submitted from {listed}", "Resume them one by one."))
    return next(iter(folders), Path.cwd())


def _own_folder(run: Run) -> Path | None:
    """Return the folder in which a run's own code expects its files, or None for a run that can start anywhere."""
    spec = load_spec(run.spec_file)
    if spec.action.is_shipped and not (spec.shell_line or spec.action.code):
        return None
    folder, old_root = submitted_from(run), Path(spec.root)
    if folder and old_root != run.root.dir:
        if folder.is_relative_to(old_root):
            folder = run.root.dir / folder.relative_to(old_root)
        elif folder in old_root.parents and run.root.dir.match(inside := str(old_root.relative_to(folder))):
            around = run.root.dir.parents[len(Path(inside).parts) - 1]
            # The project has moved along with its root if its other files are there too.
            others = set(files.names_in(around)) - {Path(inside).parts[0]}
            if others & set(files.names_in(folder)) or not folder.is_dir():
                folder = around
    if folder is None or not folder.is_dir():
        where = f"{folder}, which is gone" if folder else "a folder whose record is gone"
        fix = "Submit its command again from the folder that has its files: that goes on with the same run."
        raise Refused(Problem("", None, f"{run.id} was submitted from {where}", fix))
    return folder


def _todays_action(spec: PlannedSpec, composer: Composer) -> keys.Tree:
    """Return the stored action with this version's function names, which may have moved. The user's checks stay."""
    stored = spec.action
    if not stored.is_shipped or stored.name not in composer.groups["action"]:
        return stored.model_dump()
    # An experiment may run another of the action's functions.
    experiment = {"experiment": spec.experiment} if spec.experiment in composer.groups["experiment"] else {}
    today = composer.base({"action": stored.name, **experiment})["action"]
    module, _, function = str(today.get("run")).partition(":")
    if not module.startswith("batchyard.") or function != stored.run.partition(":")[2]:
        return stored.model_dump()
    added = [name for name in stored.checks if not name.startswith("batchyard.")]
    return today | {"checks": list(dict.fromkeys([*today.get("checks", []), *added])), "code": stored.code}


def _has_other_data(spec: PlannedSpec, stored: dict[str, str]) -> bool:
    now = {"data": fingerprint(spec.data, spec.root)} | folder_fingerprint(spec, spec.data, Root(Path(spec.root)))
    return any(now[name] != stored[name] for name in now.keys() & stored.keys())


def _moved(value: Any, old_root: str, root: Path) -> Any:
    """Point the paths under the old root, such as staged inputs, at the new root, if their files are there."""
    if isinstance(value, dict):
        return {name: _moved(item, old_root, root) for name, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, old_root, root) for item in value]
    if not isinstance(value, str) or not value.startswith(f"{old_root}/"):
        return value
    moved = f"{root}{value.removeprefix(old_root)}"
    return moved if os.path.lexists(moved) else value


def _read_changes(overrides: Sequence[str], composer: Composer) -> keys.Tree:
    axes, problems = parse_overrides(overrides, composer), []
    for key, axis in axes.items():
        if not keys.types_of(inner := within_run(key)):
            problems.append(unknown_key(inner, None))
        elif not any(inner == allowed or inner.startswith(f"{allowed}.") for allowed in _CHANGEABLE):
            fix = "Submit it as a new run. resume takes resources, cluster, recovery and micro-batch settings."
            problems.append(Problem(key, None, "would change the result", fix))
        elif axis.count != 1:
            problems.append(Problem(key, None, "resume takes one value, not a sweep"))
    if problems:
        raise Refused(*problems)
    return {key: axis.first for key, axis in axes.items()}
