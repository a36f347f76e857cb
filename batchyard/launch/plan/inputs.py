"""Locate what a spec refers to, and read small files into it, so that later edits cannot change a queued run."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence

from batchyard.data_tools import inputs as data_inputs
from batchyard.data_tools import prompts
from batchyard.data_tools.fingerprints import fingerprint, folder_fingerprint
from batchyard.data_tools.locate import locate_data
from batchyard.data_tools.readers.arrow import would_download
from batchyard.hpc_tech.storage import project_root
from batchyard.launch import lost_files
from batchyard.launch.plan.environment import side_pythons
from batchyard.models import locate as model_files
from batchyard.models.metric_inputs import locate_checkpoints
from batchyard.models.pinning import pin
from batchyard.runs.checkpoints import saved_checkpoints
from batchyard.runs.folder import ENDS_LIKE_A_RUN, Root, Run
from batchyard.runs.names import runs_named_once
from batchyard.spec import keys
from batchyard.spec.data import DataSpec, Task
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.functions import code_folder, import_function
from batchyard.spec.memo import remembered
from batchyard.spec.model import DeepSpeedSpec, ModelSpec, split_step, with_step
from batchyard.spec.paths import absolute
from batchyard.spec.spec import PlannedSpec, Spec


def root_of(spec: Spec) -> Root:
    return Root.locate(spec.root, project_root(spec.cluster))


def locate(spec: Spec, problems: list[Problem], awaited: Mapping[str, PlannedSpec]) -> keys.Tree:
    """Return a spec's sections with their inputs located, its root and its fingerprints. `awaited` runs are skipped."""
    root, is_awaited = root_of(spec), spec.model.run_name in awaited
    model_name = spec.model.name
    if is_awaited:
        spec = spec.model_copy(update={"model": spec.model.model_copy(update={"name": None})})
    readers = {
        "model": lambda: _locate_model(spec, root),
        "data": lambda: locate_data(spec, root, awaited),
        "prompt": lambda: prompts.resolve(spec.prompt, located.get("data", spec.data), str(root.dir), awaited),
        "deepspeed": lambda: _read_deepspeed(spec.deepspeed),
    }
    located: keys.Tree = {"root": str(root.dir), "fingerprints": {}}
    sections: Sequence[str] = spec.action.reads
    if spec.dry_run and "data" in sections and (dataset := _not_downloaded(spec.data)):
        reason = f"The data, and the id that follows from it, as a dry run does not download {dataset}"
        problems.append(Problem("", None, reason, check="data", level="unchecked"))
        sections = [section for section in sections if section not in ("data", "prompt")]
    for name in sections:
        try:
            located[name] = readers[name]()
        except Refused as refusal:
            problems += refusal.problems
    if "data" in located and "prompt" in located:
        try:
            located["data"] = prompts.resolve_sources(spec.prompt, located["data"], str(root.dir), awaited)
        except Refused as refusal:
            problems += refusal.problems
    if "data" in located:
        located["fingerprints"]["data"] = fingerprint(located["data"], str(root.dir), remember=not spec.dry_run)
        located["fingerprints"] |= folder_fingerprint(spec, located["data"], root)
    if "model" in located:
        located["model"], versions = pin(located["model"], spec, str(root.dir), problems)
        located["fingerprints"] |= versions
    if is_awaited:
        located["model"] = located.get("model", spec.model).model_copy(update={"name": model_name})
        spec = spec.model_copy(update={"model": located["model"]})
    for name in spec.action.settings:
        try:
            located = keys.merged(located, _locate_second_model(name, spec, problems, awaited))
        except Refused as refusal:
            problems += (dataclasses.replace(problem, key=f"{name}.name") for problem in refusal.problems)
    if spec.action.locate:
        try:
            located = keys.merged(located, import_function(spec.action.locate)(spec))
        except Refused as refusal:
            problems += refusal.problems
    if spec.learned_metrics:
        located = keys.merged(located, locate_checkpoints(spec, str(root.dir), problems))
    if spec.needed_environments:
        located["environments"] = side_pythons(spec, root)
    folders = map(code_folder, (spec.action.run, *spec.own_metrics))
    if code := spec.action.code or next(filter(None, folders), None):
        located["action"] = spec.action.model_copy(update={"code": str(absolute(code))})
    return located


def task_of(spec: Spec, awaited: Mapping[str, PlannedSpec]) -> Task:
    """Return the task that the spec's data will be found to have, or `auto` if that cannot be told."""
    if not (spec.dry_run and _not_downloaded(spec.data)):
        # `locate` reports the refusal.
        with contextlib.suppress(Refused):
            return locate_data(spec, root_of(spec), awaited).task
    return spec.data.task


def _not_downloaded(data: DataSpec) -> str | None:
    return next(filter(would_download, filter(data_inputs.is_hub_id, data_inputs.all_inputs(data))), None)


def find_run(name: str, root: Root, key: str = "model.name") -> str | None:
    """Return the id of the run that a model's name refers to, or None if it refers to none.

    Only `run:NAME` and names that end like an id's hash count, so that a Hub id is never mistaken for a run.
    """
    if (label := name.removeprefix(data_inputs.RUN_PREFIX)) != name:
        named = runs_named_once(root, label)
        found = [run.id for run in named if run.model_dir.is_dir() or saved_checkpoints(run)]
        if not (found := found if named else root.matching(label)):
            raise Refused(Problem(key, name, f"no run of this name has a model in {root.dir}", "See `status`."))
    elif "/" in name or not ENDS_LIKE_A_RUN.search(name):
        return None
    else:
        found = [name] if model_files.source_run(name, root) else root.matching(name)
    if len(found) > 1:
        reason = f"fits {len(found)} runs: {', '.join(found[:5])}"
        raise Refused(Problem(key, name, reason, "Give the id of one."))
    if not found and re.search(r"-[0-9a-f]{8,10}(-\d+)?$", name):
        fix = nearest(name, root.run_ids()) or "Give its root with root=DIR."
        raise Refused(Problem(key, name, f"no such run in {root.dir}", fix))
    return found[0] if found else None


def bring_back_model(spec: Spec, root: Root) -> None:
    """Restore the lost files of any completed run that the spec's model or its base comes from."""
    name = spec.model.name if spec.model.step is None else None
    seen = set()
    while name and name not in seen and (run := _completed_run(name, root)):
        seen.add(name)
        if spec.dry_run and lost_files.can_restore_model(run):
            fix = f"A dry run changes nothing: `resume {run.id}` puts it back, and so does the submission."
            raise Refused(Problem("model.name", name, "has lost its model, which its checkpoint still holds", fix))
        if not lost_files.restore_model(run) and "steps" in run.metrics() and not run.model_dir.is_dir():
            fix = "Fetch or copy its model/ back, or train it again with fresh=true."
            raise Refused(Problem("model.name", name, "has no model, and no checkpoint of its last step", fix))
        name = model_files.base_here(run.model_dir)


def _completed_run(name: str, root: Root) -> Run | None:
    """Return the completed run that `name` refers to by its id, its folder or its model's folder."""
    if "/" in name:
        path = absolute(name)
        run = Run(path.parent if path.name == "model" else path)
    elif found := find_run(name, root):
        run = root.run(found)
    else:
        return None
    return run if os.path.isdir(run.dir / "attempts") and run.is_completed() else None  # noqa: PTH112


def _locate_model(spec: Spec, root: Root) -> ModelSpec:
    bring_back_model(spec, root)
    model = spec.model
    names = {key: _full_name(f"model.{key}", getattr(model, key), root) for key in ("name", "tokenizer")}
    return model.model_copy(update=names)


def _locate_second_model(name: str, spec: Spec, problems: list[Problem], awaited: Collection[str]) -> keys.Tree:
    """Return a section with its own model located, and that model's fingerprints under the section's name."""
    section, root = spec.sections[name], root_of(spec)
    if (model := section.second_model()) is None or model.run_name in awaited:
        return {}
    model, versions = pin(_locate_model(spec.model_copy(update={"model": model}), root), spec, str(root.dir), problems)
    section = section.model_copy(update={"name": model.name, "revision": model.revision})
    return {name: section, "fingerprints": {f"{name}_{key}": value for key, value in versions.items()}}


def _full_name(key: str, name: str | None, root: Root) -> str | None:
    if name is None or name.startswith(data_inputs.SAMPLE_PREFIX):
        return name
    path = absolute(name)
    if os.path.isdir(path):  # noqa: PTH112
        is_run_folder = (path / "spec.yaml").exists() or bool(Run(path).latest_claim())
        return str(path / "model" if is_run_folder else path)
    if name.startswith(("/", ".", "~")):
        raise Refused(Problem(key, name, "no such folder"))
    if name.startswith(("from:", "best:")):
        raise Refused(Problem(key, name, "names a run of a pipeline, and this is none", "Give a run's id."))
    run_name, step = split_step(name)
    if step is None and "@" in name and find_run(name.partition("@")[0], root, key):
        raise Refused(Problem(key, name, "names no step", "Write its number after the @."))
    return with_step(found, step) if (found := find_run(run_name, root, key)) else name


def _read_deepspeed(deepspeed: DeepSpeedSpec) -> DeepSpeedSpec:
    if deepspeed.file:
        config = keys.merged(_read_json_object(deepspeed.file), deepspeed.config or {})
        deepspeed = DeepSpeedSpec(config=config)
    zero = (deepspeed.config or {}).get("zero_optimization", {})
    if not _is_zero_section(zero):
        fix = 'Write it like {"stage": 2, "offload_optimizer": {"device": "cpu"}}, with a stage from 0 to 3.'
        raise Refused(Problem("deepspeed.config.zero_optimization", zero, "is not valid", fix))
    return deepspeed


def _is_zero_section(zero: object) -> bool:
    if not isinstance(zero, dict) or zero.get("stage", 0) not in (0, 1, 2, 3):
        return False
    return all(isinstance(zero.get(f"offload_{part}") or {}, dict) for part in ("optimizer", "param"))


@remembered
def _read_json_object(file: str) -> keys.Tree:
    try:
        content = json.loads(absolute(file).read_bytes())
    except OSError as error:
        raise Refused(Problem("deepspeed", file, f"cannot be read: {error.strerror}")) from None
    except (ValueError, RecursionError) as error:
        raise Refused(Problem("deepspeed", file, f"is not valid JSON: {error}")) from None
    if not isinstance(content, dict):
        raise Refused(Problem("deepspeed", file, "must hold one JSON object"))
    return content
