"""Run Slurm's commands. Every call to Slurm goes through this module."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from batchyard.hpc_tech.secrets import KEY_VARIABLE

OUTAGE_SECONDS = 15 * 60
_PAUSE_SECONDS = 2
_TIMEOUT_SECONDS = 120
_NO_ANSWER = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted|Connection (refused|reset)"
    r"|Communication connection failure|Transport endpoint is not connected|in standby mode"
    r"|Resource temporarily unavailable|Message (send|receive) failure"
)
# Variables of an enclosing job or launcher would change a new job. submitit's clean_env() also drops SLURM_CONF.
_INHERITED = re.compile(
    r"(SLURMD?|SRUN|SUBMITIT|PMIX?|OMPI_COMM|TORCHELASTIC)_.*"
    r"|(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
# A user's own settings would override a script's options, filter an answer, or aim a signal elsewhere.
_SETTINGS = ("SBATCH_", "SCANCEL_", "SCONTROL_", "SINFO_", "SQUEUE_", "SACCT_")
_KEPT_NAMES = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SBATCH_RESERVATION", KEY_VARIABLE}


class SlurmError(Exception):
    """A Slurm command failed. The message is Slurm's own."""


class Unanswered(SlurmError):
    """The controller is away or overloaded. The request may still have taken effect."""


@dataclass
class _Outage:
    began: float | None = None


_OUTAGE: ContextVar[_Outage | None] = ContextVar("outage", default=None)


@contextlib.contextmanager
def waiting_out_outages() -> Iterator[None]:
    """Within this block, repeat unanswered calls for up to `OUTAGE_SECONDS`. Elsewhere they fail at once."""
    token = _OUTAGE.set(_OUTAGE.get() or _Outage())
    try:
        yield
    finally:
        _OUTAGE.reset(token)


def is_in_outage() -> bool:
    return bool((outage := _OUTAGE.get()) and outage.began)


def pause_or_raise(error: Unanswered) -> None:
    """Wait a moment before another try, or raise the error if the outage is not to be waited out any longer."""
    if (outage := _OUTAGE.get()) is None:
        raise error
    if outage.began is None:
        outage.began = time.monotonic()
        print(f"Slurm does not answer ({error}). Waiting up to {OUTAGE_SECONDS // 60} minutes.", file=sys.stderr)
    if time.monotonic() - outage.began >= OUTAGE_SECONDS:
        raise error
    time.sleep(_PAUSE_SECONDS)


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
    once: bool = False,
) -> str:
    """Run one of Slurm's programs on `cluster`, or else on this machine's own, and return what it prints.

    A variable given as None is left out of the command's environment. `once` is for a request that must not take
    effect twice. The accounting is never waited for, since some sites have none.
    """
    arguments = [command[0], *([f"--clusters={cluster}"] if cluster else []), *command[1:]]
    env = {name: value for name, value in {**_clean_environment(), **(variables or {})}.items() if value is not None}
    asks_controller = not command[0].startswith("sacct")
    while True:
        try:
            output = _run(arguments, script, cwd, env, timeout)
            break
        except Unanswered as error:
            if once or not asks_controller:
                raise
            pause_or_raise(error)
    if asks_controller and (outage := _OUTAGE.get()):
        outage.began = None
    # squeue and sinfo may name the cluster first, even with --noheader.
    return output.removeprefix(f"CLUSTER: {cluster}\n")


def _run(arguments: list[str], script: str, cwd: Path | None, env: dict[str, str], timeout: float) -> str:
    program = arguments[0]
    try:
        done = subprocess.run(
            arguments,
            input=script,
            cwd=cwd,
            env=env,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except FileNotFoundError:
        raise SlurmError(f"{program} is not installed here") from None
    except subprocess.TimeoutExpired:
        raise Unanswered(f"{program} did not answer in {timeout:g} s") from None
    if done.returncode == 0:
        return done.stdout
    lines = (line.removeprefix(f"{program}: ").removeprefix("error: ") for line in done.stderr.splitlines())
    said = "; ".join(filter(None, lines)) or f"{program} exited with status {done.returncode}"
    # The signal that ends a job reaches its commands too.
    raise (Unanswered if _NO_ANSWER.search(said) or done.returncode == -signal.SIGTERM else SlurmError)(said)


def fields_of(text: str) -> dict[str, str]:
    """Parse scontrol's `Name=value` pairs. The first of each name counts, as a user's comment or path comes later."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", text)))


def start(*command: str) -> subprocess.Popen[bytes]:
    """Start a Slurm command without waiting for it or reading its errors."""
    return subprocess.Popen(command, env=_clean_environment(), stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def cancel(job_ids: Sequence[str], cluster: str | None = None) -> None:
    if job_ids:
        call("scancel", *job_ids, cluster=cluster)


def update_jobs(field: str, values: Mapping[str, Sequence[str]], cluster: str | None = None) -> None:
    """Set a field that holds a list, such as `Dependency`, for each of these pending jobs, in one call of scontrol."""
    lines = [f"update JobId={job_id} {field}={','.join(own)}\n" for job_id, own in values.items()]
    if lines:
        call("scontrol", script="".join(lines), cluster=cluster)
