"""Check that the ranks' Python, its packages and its container will be there when the job starts."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from batchyard.hpc_tech.containers import LIKE_APPTAINER
from batchyard.hpc_tech.software import activation_lines
from batchyard.hpc_tech.staging.listings import is_whole_line
from batchyard.hpc_tech.staging.needs import extras_for, requirements_for
from batchyard.hpc_tech.staging.record import PURGED
from batchyard.launch.plan.environment import has_own_python, mounted_folders, probe_software, ranks_python, staged_of
from batchyard.launch.plan.job_checks import is_on_site
from batchyard.launch.plan.torch_checks import check_torch, torch_here
from batchyard.runs.folder import Root
from batchyard.slurm import commands
from batchyard.spec.cluster import ClusterSpec
from batchyard.spec.errors import Problem
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec

if TYPE_CHECKING:
    from batchyard.hpc_tech.staging.interpreter import Interpreter

_KEY = "cluster.software"


def check_software(spec: PlannedSpec) -> Iterator[Problem]:
    software = spec.cluster.software
    if spec.cluster.scheduler == "local":
        if software.model_dump(exclude_defaults=True):
            fix = "Activate it in your shell, or add cluster=slurm or a site."
            yield Problem(_KEY, None, "cluster=local runs the Python that you call it with", fix, "local-cluster")
        return
    if spec.cluster.host:
        fix = "Use the stage command and submit as usual, or on the site itself set cluster.host=null."
        yield Problem("cluster.host", spec.cluster.host, "this way of submitting does not go through ssh", fix)
    staged = staged_of(spec)
    if staged and not all(map(_is_whole, staged.listings(Root(Path(spec.root))))):
        yield Problem("", None, PURGED, check="staged")
    elif staged and (missing := extras_for(spec) - set(staged.extras)) and staged.versions:
        yield Problem("", None, f"The staged environment lacks the packages for {', '.join(missing)}", check="staged")
    elif software.packages and not staged:
        yield Problem(f"{_KEY}.packages", None, "these have not been staged", check="staged")
    if software.container.image:
        yield from _check_container(spec)
    is_unknown = has_own_python(spec) and not staged
    if staged:
        yield from check_torch(spec, spec.placement, staged.torch)
    elif not is_unknown and spec.placement.gpus_per_node and is_on_site(spec):
        yield from check_torch(spec, spec.placement, torch_here())
    if (activation_lines(software) or is_unknown) and not commands.is_installed():
        yield Problem("", None, "Whether the site has this software", check="software", level="unchecked")
    elif activation_lines(software) or is_unknown:
        python, problems = probe_software(spec.cluster, ranks_python(spec) if is_unknown else None)
        yield from problems
        if python and (lacking := _lacking(python, spec)):
            fix = "Install them there, or let the stage command add them."
            yield Problem(_KEY, None, f"{python.executable} lacks {', '.join(lacking)}", fix, "packages")
        yield from check_torch(spec, spec.placement, python.torch if python else None)
    for name in set(spec.cluster.secrets) - set(ClusterSpec.model_fields["secrets"].default) - os.environ.keys():
        yield Problem("cluster.secrets", name, "this variable is not set", "Export it.", "secrets", "warning")


@remembered
def _is_whole(listing: Path) -> bool:
    return subprocess.run(["bash", "--norc", "-c", is_whole_line(listing)], check=False).returncode == 0


def _lacking(python: "Interpreter", spec: PlannedSpec) -> list[str]:
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    names = {canonicalize_name(Requirement(line).name) for line in requirements_for(extras_for(spec) - {"data"})}
    return sorted(names - python.versions.keys())


def _check_container(spec: PlannedSpec) -> Iterator[Problem]:
    container, placement = spec.cluster.software.container, spec.placement
    key = f"{_KEY}.container"
    for folder in mounted_folders(spec):
        if set(str(folder)) & set(":,"):
            yield Problem(key, None, f"cannot mount {folder}, whose path has a colon or a comma", "Rename it.")
    if spec.sweep.share_node and container.runtime not in LIKE_APPTAINER:
        yield Problem("sweep.share_node", "true", f"does not work with {container.runtime}", "Leave it out.")
    if "://" in str(container.image) and not spec.cluster.internet:
        fix = "Pull it into a file, and name that."
        yield Problem(f"{key}.image", container.image, "the compute nodes are offline", fix, "software")
    if str(container.image).startswith("/") and not os.path.exists(str(container.image)):  # noqa: PTH110
        yield Problem(f"{key}.image", container.image, "no such file", check="software")
    if container.runtime == "docker" and 0 < placement.gpus_per_node < (placement.node.gpus if placement.node else 0):
        reason = "Docker's daemon is outside Slurm's control, so on part of a node it may take another job's GPUs"
        yield Problem(f"{key}.runtime", "docker", reason, "Ask for whole nodes.", "docker-gpus", "warning")
