"""Checks of an lm-eval run, made before it is submitted."""

import glob
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from batchyard.data_tools.readers.arrow import cached_snapshot
from batchyard.evaluation.harness.settings import LmEvalSpec
from batchyard.evaluation.harness.tasks import Task, tasks_of
from batchyard.evaluation.system_checks import has_chat_template
from batchyard.hpc_tech.side_environments import make_ready
from batchyard.models import fingerprints
from batchyard.models.checks import check_installed, check_model
from batchyard.models.source import tokenizer_files
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.paths import absolute, found_within
from batchyard.spec.spec import PlannedSpec, Spec

_KEY = "lm_eval.tasks"


def locate(spec: Spec) -> keys.Tree:
    """Make `lm_eval.include_path` absolute, and fingerprint that folder for the run's id."""
    settings = LmEvalSpec.of(spec)
    if not settings.include_path:
        return {}
    if not os.path.isdir(folder := absolute(settings.include_path)):  # noqa: PTH112
        raise Refused(Problem("lm_eval.include_path", settings.include_path, "no such folder"))
    root = Root.locate(spec.root).dir
    if root.is_relative_to(folder):
        reason = "holds the runs too, and all that is in it counts as a task's"
        raise Refused(
            Problem("lm_eval.include_path", settings.include_path, reason, "Give the tasks their own folder.")
        )
    located = settings.model_copy(update={"include_path": str(folder)})
    return {"lm_eval": located, "fingerprints": {"tasks": fingerprint(folder, str(root))}}


def fingerprint(folder: Path, root: str) -> str:
    return fingerprints.of_files(files.under(folder), root, remember=False)


def find_data(path: str, settings: LmEvalSpec) -> str:
    """Return the path or pattern of a task's data, adjusted if `lm_eval.include_path` has been staged or moved."""
    if not settings.include_path or "://" in path:
        return path
    fixed = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), Path(path).parts))
    found = found_within(Path(settings.include_path), str(fixed))
    return str(found / Path(path).relative_to(fixed)) if found else path


def check(spec: PlannedSpec) -> Iterator[Problem]:
    settings = LmEvalSpec.of(spec)
    yield from check_installed("train", "torch", "transformers", "peft")
    yield from check_model(spec)
    if spec.placement.ranks > 1:
        fix = "Ask for one node and one GPU. To use more, sweep over the tasks, as in lm_eval.tasks=A,B."
        yield Problem("resources", None, f"gives {spec.placement.ranks} ranks, and the harness runs on one", fix)
    if settings.apply_chat_template and (folder := tokenizer_files(spec)) and not has_chat_template(folder):
        yield Problem("lm_eval.apply_chat_template", "true", "this model has no chat template", "Leave it out.")
    if not settings.tasks:
        yield Problem(_KEY, None, "is required", "Name some, as in lm_eval.tasks=[hellaswag,belebele_hrv_Latn].")
    elif make_ready(spec, "harness"):
        try:
            tasks = tasks_of(spec, settings.tasks, settings.include_path)
            yield from dict.fromkeys(problem for task in tasks for problem in _check_task(task, spec))
        except Refused as refusal:
            yield from refusal.problems


def _check_task(task: Task, spec: PlannedSpec) -> Iterator[Problem]:
    """Check that a task is allowed to run, and that the compute nodes can read its data."""
    settings, is_offline = LmEvalSpec.of(spec), not spec.cluster.internet
    if task.unsafe_code and not settings.confirm_run_unsafe_code:
        fix = "If that is safe where it runs, add lm_eval.confirm_run_unsafe_code=true."
        yield Problem(_KEY, task.task, "executes what the model writes", fix)
    if is_offline and task.is_on_hub and not _is_cached(task):
        reason = f"{task.dataset_path} is not in the Hugging Face cache, and the compute nodes are offline"
        yield Problem(_KEY, None, reason, check="offline")
    if is_offline and not task.dataset_path:
        reason = f"The data of {task.task}, which its own code loads, and `stage` does not carry"
        yield Problem("", None, reason, check="data", level="unchecked")
    for path in (find_data(path, settings) for path in task.paths):
        if "://" in path:
            if is_offline:
                reason, fix = f"reads {path}, and the compute nodes are offline", "Define it on a downloaded copy."
                yield Problem(_KEY, task.task, reason, fix, "data")
        elif not (os.path.exists(path) or glob.glob(path, recursive=True)):  # noqa: PTH110, PTH207
            fix = "Keep a task's data in lm_eval.include_path, which `stage` carries."
            yield Problem(_KEY, task.task, f"reads {path}, which is not there", fix, "data")
        elif settings.include_path and not absolute(path).is_relative_to(settings.include_path):
            reason = f"reads {path}, which is outside lm_eval.include_path, so an edit of it makes no new run"
            yield Problem(_KEY, task.task, reason, "Move it into that folder.", "data", "warning")


def _is_cached(task: Task) -> bool:
    try:
        return bool(cached_snapshot(*task.dataset))
    except OSError:
        return False
