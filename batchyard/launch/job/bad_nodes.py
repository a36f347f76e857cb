"""Tell a bad node from a bad run, and keep a submission's jobs off it.

A node is blamed once a run has had two faults on it. The blame is withdrawn when that run fails on another node with
nothing more saved: its faults then follow the run, as a crash in the user's own code does.
"""

import contextlib
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from batchyard.runs import files
from batchyard.runs.folder import Attempt, excluded_nodes, exclusion_mark
from batchyard.runs.outcome import Outcome
from batchyard.slurm import commands, executor, states, this_job
from batchyard.spec.memo import remembered

_FAULTS_TO_BLAME = 2
_OWN_EXCLUSION = re.compile(r"^#SBATCH --exclude=(.*)", re.M)


def blamed(faults: Sequence[tuple[Attempt, Outcome]]) -> set[str]:
    """Return the nodes to blame for a run's faults, which are given oldest first."""
    counts, nodes, furthest = Counter[str](), set[str](), 0
    for attempt, fault in faults:
        saved = attempt.progress().get("saved_step", 0)
        if nodes and fault.node not in nodes and saved <= furthest:
            return set()
        furthest = max(furthest, saved)
        if fault.node:
            counts[fault.node] += 1
            nodes = {node for node, count in counts.items() if count >= _FAULTS_TO_BLAME}
    return nodes


def record(sweep_dir: Path, run_id: str, nodes: set[str]) -> None:
    """Record the nodes that a run now blames, so that the other runs of its submission can avoid them."""
    with contextlib.suppress(OSError):
        for node in set(excluded_nodes(sweep_dir).get(run_id, ())) - nodes:
            exclusion_mark(sweep_dir, run_id, node).unlink()
        for node in nodes:
            (mark := exclusion_mark(sweep_dir, run_id, node)).parent.mkdir(exist_ok=True)
            mark.touch()


def of_submission(job_folder: Path) -> tuple[str, ...]:
    """Return the nodes that this job's submission blames, or none if the job could not start without them."""
    nodes = tuple(sorted({node for own in excluded_nodes(job_folder.parent).values() for node in own}))
    return nodes if nodes and _can_do_without(job_folder, nodes) else ()


def to_leave(job_folder: Path) -> list[str]:
    """Return the blamed nodes among those that the running job is on."""
    nodes = of_submission(job_folder)
    return [node for node in this_job.nodes() if node in nodes] if nodes else []


def sbatch_options(job_folder: Path) -> list[str]:
    nodes = of_submission(job_folder)
    return [_option(job_folder, nodes)] if nodes else []


def exclude_for_pending_jobs(job_folder: Path) -> None:
    """Exclude the blamed nodes from the submission's pending jobs. One that is missed leaves them as it starts."""
    if not excluded_nodes(job_folder.parent):
        return
    with contextlib.suppress(commands.SlurmError):
        folders, lists = files.names_in(job_folder.parent), {}
        for (name, _), job in states.waiting_jobs().items():
            if name in folders and (nodes := of_submission(folder := job_folder.with_name(name))):
                lists[job.id] = [*_excluded_by_user(folder), *nodes]
        commands.update_jobs("ExcNodeList", lists)


@remembered
def _script(job_folder: Path) -> str:
    return (job_folder / executor.SCRIPT_NAME).read_text(encoding="utf-8")


def _excluded_by_user(job_folder: Path) -> list[str]:
    return [word for text in _OWN_EXCLUSION.findall(_script(job_folder)) for word in shlex.split(text)]


def _option(job_folder: Path, nodes: Sequence[str]) -> str:
    """Return sbatch's --exclude for these nodes. It replaces the script's own, so it repeats the user's nodes."""
    return f"--exclude={','.join([*_excluded_by_user(job_folder), *nodes])}"


@remembered
def _can_do_without(job_folder: Path, nodes: tuple[str, ...]) -> bool:
    try:
        executor.test_submission(_script(job_folder), _option(job_folder, nodes))
    except commands.SlurmError as error:
        # A full queue refuses any job, and says nothing about its nodes.
        return bool(re.search("Submit", str(error)))
    return True
