"""Find the Python that a job's ranks run, and the container around it."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from batchyard.hpc_tech.containers import LIKE_APPTAINER, container_command
from batchyard.hpc_tech.side_environments import python_here
from batchyard.hpc_tech.software import MISSING_MODULE, activation_lines, setup_outside_jobs
from batchyard.hpc_tech.staging.record import StagedEnvironment, staged_environment
from batchyard.launch.snapshot import entry_command
from batchyard.runs.folder import Root
from batchyard.spec.cluster import ClusterSpec, Software
from batchyard.spec.errors import Problem
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec, Spec

if TYPE_CHECKING:
    from batchyard.hpc_tech.staging.interpreter import Interpreter

_KEY = "cluster.software"


@remembered
def _has_environments(root: str) -> bool:
    """Return whether the root has any staged environment. It is cached, so that a sweep looks only once."""
    return os.path.isdir(Root(Path(root)).staged_dir / "environments")  # noqa: PTH112


def staged_of(spec: PlannedSpec) -> StagedEnvironment | None:
    return staged_environment(spec.cluster, Root(Path(spec.root))) if _has_environments(spec.root) else None


def ranks_python(spec: PlannedSpec) -> str:
    software = spec.cluster.software
    if spec.cluster.scheduler == "local":
        return sys.executable
    if staged := staged_of(spec):
        return staged.python
    if software.container.image:
        return software.container.python
    # Activation has put it first on the PATH.
    return "python" if software.conda or software.venv else sys.executable


def side_pythons(spec: Spec, root: Root) -> dict[str, str]:
    """Return the Python of each side environment that the run needs. A Slurm job has only those that were staged."""
    names = sorted(spec.needed_environments)
    if spec.cluster.scheduler == "local":
        return {name: python_here(name) for name in names}
    staged = staged_environment(spec.cluster, root)
    return {name: staged.side[name] for name in names if staged and name in staged.side}


def has_own_python(spec: PlannedSpec) -> bool:
    return ranks_python(spec) != sys.executable or bool(spec.cluster.software.container.image)


def rank_command(specs: Sequence[PlannedSpec], snapshot_dir: Path) -> tuple[list[list[str]], list[str]]:
    """Return the command that enters the container, in lines, and the command that starts a rank inside it."""
    spec, container = specs[0], specs[0].cluster.software.container
    if not container.image:
        return [], entry_command(ranks_python(spec), snapshot_dir, "worker")
    cluster, placement = spec.cluster, spec.placement
    vendor = (placement.node.vendor if placement.node else "nvidia") if placement.gpus_per_node else None
    variables = [*(placement.queue.env if placement.queue else ()), *cluster.env, *cluster.secrets]
    folders = {folder for spec in specs for folder in mounted_folders(spec)}
    # Under Pyxis, Slurm's task is the rank itself.
    entry = "worker" if container.runtime == "pyxis" else "contained"
    python, *rest = entry_command(ranks_python(spec), snapshot_dir, entry)
    # -s: the home folder is mounted, and the packages in it are not the image's.
    return container_command(container, folders, vendor=vendor, variables=variables), [python, "-s", *rest]


def mounted_folders(spec: PlannedSpec) -> Iterator[Path]:
    from huggingface_hub.constants import HF_HUB_CACHE

    yield from (Path(spec.root), Path.cwd())
    inputs = spec.model_dump(include={*spec.action.reads, *(spec.action.uses or ())})
    for path in _paths([inputs, HF_HUB_CACHE if spec.action.reads else None]):
        yield path if path.is_dir() else path.parent
    for path in _paths(spec.metric_models):
        yield path if path.is_dir() else path.parents[1]


def _paths(value: object) -> Iterator[Path]:
    """Yield the existing paths among a spec's values. Planning has made every input's path absolute."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths(item)
    elif isinstance(value, str) and value.startswith("/") and value != "/" and os.path.exists(value):  # noqa: PTH110
        yield Path(value)


def ranks_versions(spec: PlannedSpec) -> dict[str, str] | None:
    """Return the versions of the ranks' packages: None if they run this Python, {} if theirs cannot be asked."""
    if not has_own_python(spec):
        return None
    if staged := staged_of(spec):
        return staged.versions
    python, _ = probe_software(spec.cluster, ranks_python(spec))
    return {**python.versions, "python": python.version} if python else {}


def probe_software(cluster: ClusterSpec, python: str | None) -> tuple["Interpreter | None", list[Problem]]:
    """Run the job's setup lines on this machine, and return what the ranks' Python has, and any problems."""
    return _probe_software(cluster.software.model_dump_json(), python, *setup_outside_jobs(cluster))


@remembered
def _probe_software(software_json: str, python: str | None, *setup: str) -> tuple["Interpreter | None", list[Problem]]:
    from batchyard.hpc_tech.staging.interpreter import examine
    from batchyard.hpc_tech.staging.shell import ScriptFailed, Shell

    software = Software.model_validate_json(software_json)
    lines, container = [*setup, *activation_lines(software)], software.container
    try:
        said = Shell().run("\n".join([*lines, "true"]))[1]
    except ScriptFailed as error:
        fix = "Look for the name with `module spider` or `conda env list`."
        return None, [Problem(_KEY, None, f"cannot be loaded: {str(error)[:400]}", fix, "software")]
    problems = []
    if missing := re.findall(rf"^{MISSING_MODULE} (.*)", said, re.M):
        reason, fix = f"the job goes on without {', '.join(missing)}, which this machine lacks", "Correct the list."
        problems.append(Problem(f"{_KEY}.site_modules", None, reason, fix, "software", "warning"))
    # Pulling an image is too heavy for a check, and only Apptainer is sure to run on a login node.
    if not python or (container.image and (container.runtime not in LIKE_APPTAINER or "://" in container.image)):
        return None, problems
    try:
        prefix = container_command(container, [])[0] if container.image else []
        return examine(Shell(), lines, python, prefix), problems
    except ScriptFailed as error:
        return None, [*problems, Problem(_KEY, None, f"its Python does not start: {error}", check="software")]
