"""The one place that calls Slurm's programs."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from batchyard.hpc_tech.secrets import KEY_VARIABLE

_TIMEOUT_SECONDS = 120
# What an enclosing job or launcher leaves behind would bend a new job. submitit's clean_env() also drops SLURM_CONF.
_INHERITED = re.compile(
    r"(SLURMD?|SRUN|SUBMITIT|PMIX?|OMPI_COMM|TORCHELASTIC)_.*"
    r"|(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
# A user's own settings would override a script's options, filter an answer, or aim a signal elsewhere.
_SETTINGS = ("SBATCH_", "SCANCEL_", "SCONTROL_", "SINFO_", "SQUEUE_", "SACCT_")
_KEPT_NAMES = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SBATCH_RESERVATION", KEY_VARIABLE}


class SlurmError(Exception):
    """Carries Slurm's own words."""


def is_installed() -> bool:
    return shutil.which("sbatch") is not None


def _clean_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT_NAMES or not (_INHERITED.fullmatch(name) or name.startswith(_SETTINGS))
    }


def call(
    *command: str,
    script: str = "",
    cwd: Path | None = None,
    timeout: float = _TIMEOUT_SECONDS,
    variables: Mapping[str, str | None] | None = None,
    cluster: str | None = None,
) -> str:
    """Run one of Slurm's programs on `cluster`, or else on this machine's own, and return what it prints.

    A variable given as None is left out of the command's environment.
    """
    env = {**_clean_environment(), **(variables or {})}
    try:
        done = subprocess.run(
            [command[0], *([f"--clusters={cluster}"] if cluster else []), *command[1:]],
            input=script,
            cwd=cwd,
            env={name: value for name, value in env.items() if value is not None},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not installed here") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer in {timeout:g} s") from None
    if done.returncode != 0:
        lines = (line.removeprefix(f"{command[0]}: ").removeprefix("error: ") for line in done.stderr.splitlines())
        raise SlurmError("; ".join(filter(None, lines)) or f"{command[0]} exited with status {done.returncode}")
    # squeue and sinfo may name the cluster first, even with --noheader.
    return done.stdout.removeprefix(f"CLUSTER: {cluster}\n")


def fields_of(text: str) -> dict[str, str]:
    """Read scontrol's `Name=value` words. The first of a name counts: a user's comment or path comes later."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", text)))


def start(*command: str) -> subprocess.Popen[bytes]:
    """Without waiting for it, or hearing how it ends."""
    return subprocess.Popen(command, env=_clean_environment(), stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def cancel(job_ids: Sequence[str], cluster: str | None = None) -> None:
    if job_ids:
        call("scancel", *job_ids, cluster=cluster)


def set_dependencies(terms: Mapping[str, Sequence[str]], cluster: str | None = None) -> None:
    """Say for each pending job what it waits for. One scontrol reads all the lines."""
    lines = [f"update JobId={job_id} Dependency={','.join(own)}\n" for job_id, own in terms.items()]
    if lines:
        call("scontrol", script="".join(lines), cluster=cluster)


def requeue(job_id: str) -> None:
    call("scontrol", "requeue", job_id)
