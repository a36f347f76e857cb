"""Build the command that starts one rank in a container, with its GPUs, mounts and variables."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from batchyard.hpc_tech.caches import HUB_VARIABLES
from batchyard.hpc_tech.ranks import LAUNCHERS
from batchyard.spec.cluster import Container

# These run on a login node as they do in a job, and pass on the whole environment.
LIKE_APPTAINER = ("apptainer", "singularity")
# Docker and Podman pass on only the variables that are named, so these must be.
_RANK_VARIABLES = (
    *LAUNCHERS["slurm"], "SLURM_JOB_ID", "SLURMD_NODENAME", "MASTER_ADDR", "MASTER_PORT",
    "BATCHYARD_ATTEMPT", "BATCHYARD_LAUNCHER", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES",
    "HOME", "USER",
)  # fmt: skip
# Rank variables differ from rank to rank, and the host's search paths would hide the image's programs.
_NOT_OVERRIDDEN = (*_RANK_VARIABLES, "PATH", "LD_LIBRARY_PATH")
_AMD_DEVICES = ["--device=/dev/kfd", "--device=/dev/dri", "--security-opt=seccomp=unconfined"]


def _outermost(folders: Iterable[Path]) -> list[Path]:
    """Drop each folder that lies inside another, since mounting the outer one mounts it too."""
    distinct = set(folders)
    return sorted(folder for folder in distinct if not distinct & set(folder.parents))


def container_command(
    container: Container, folders: Iterable[Path], *, vendor: str | None = None, variables: Iterable[str] = ()
) -> list[list[str]]:
    """Return the arguments that start a rank in the container, grouped into the lines of a job script.

    `vendor` is the GPUs' vendor, or None without GPUs. For Pyxis, the arguments are options of srun.
    """
    assert container.image
    # Libraries keep their caches in the home folder, which only Apptainer mounts unasked.
    home = [] if container.runtime in LIKE_APPTAINER else [Path.home()]
    mounts = [f"{folder}:{folder}" for folder in _outermost([*folders, *home])]
    mounts += [mount if ":" in mount else f"{mount}:{mount}" for mount in container.mounts]
    names = list(dict.fromkeys([*HUB_VARIABLES, *variables]))
    if container.runtime in LIKE_APPTAINER:
        # AMD's devices are in /dev already, and --rocm would put the host's libraries over the image's.
        gpus = ["--nv"] if vendor == "nvidia" else []
        binds = [f"--bind={mount}" for mount in mounts]
        return [[container.runtime, "exec", *gpus, *binds, *container.options, container.image]]
    if container.runtime == "pyxis":
        return [
            [f"--container-image={container.image}", f"--container-mounts={','.join(mounts)}"],
            # Any other variable gets in too, unless the image sets it. Enroot may set HOME to /root.
            [f"--container-workdir={Path.cwd()}", f"--container-env=HOME,{','.join(names)}", *container.options],
        ]
    access = _access_options(container, vendor)
    return [
        [container.runtime, "run", "--rm", "--init", "--network=host", "--ipc=host", *access],
        [*(f"--volume={mount}" for mount in mounts), f"--workdir={Path.cwd()}"],
        [f"--env={name}" for name in (*_RANK_VARIABLES, *names)],
        ["--entrypoint=", *container.options, container.image],
    ]


def overriding_copies(container: Container, variables: Mapping[str, str]) -> dict[str, str]:
    """Return `APPTAINERENV_` and `SINGULARITYENV_` copies of the variables.

    Under Apptainer, an image's own variables win over the job's unless the job's have such a prefix.
    """
    if not container.image or container.runtime not in LIKE_APPTAINER:
        return {}
    copies: dict[str, str] = {}
    for name, value in variables.items():
        names = [f"{runtime.upper()}ENV_{name}" for runtime in LIKE_APPTAINER]
        is_reserved = name in _NOT_OVERRIDDEN or name.startswith(("APPTAINER", "SINGULARITY"))
        # Apptainer evaluates such a value in a shell, and its versions quote it differently.
        if not is_reserved and not set(value) & set('$`"\\') and not variables.keys() & names:
            copies |= dict.fromkeys(names, value)
    return copies


def _access_options(container: Container, vendor: str | None) -> list[str]:
    """Return Docker's or Podman's options to see the GPUs and to run as the user, who then owns the run's files."""
    if container.runtime == "podman":
        gpus = {"nvidia": ["--device=nvidia.com/gpu=all"], "amd": _AMD_DEVICES}.get(vendor or "", [])
        return ["--userns=keep-id", "--group-add=keep-groups", "--security-opt=label=disable", *gpus]
    gpus = {"nvidia": ["--gpus=all"], "amd": _AMD_DEVICES}.get(vendor or "", [])
    return [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups()), *gpus]
