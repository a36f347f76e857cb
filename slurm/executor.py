"""Write and submit job scripts through submitit."""

import itertools
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from submitit.slurm.slurm import SlurmExecutor

from batchyard.slurm import states
from batchyard.slurm.commands import OUTAGE_SECONDS, SlurmError, Unanswered, call, cancel, pause_or_raise

SCRIPT_NAME = "job.sh"
# How often to try an sbatch that gets no answer, while squeue does get one.
_MOST_TRIES = 10


class _ScriptExecutor(SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        # A dry run writes the script on machines without Slurm too.
        return 1


def _quote_for_sbatch(value: str) -> str:
    """Escape backslashes, which in an `#SBATCH` line escape the next character even inside quotes."""
    return value.replace("\\", "\\\\")


def write_script(
    options: Mapping[str, str | int | bool], setup: Sequence[str], command: Sequence[Sequence[str]]
) -> str:
    """Return the text of a job script.

    `setup` is shell code, and all else is quoted. `command` is one command, split into the lines that it is shown on.
    """
    escaped = {name: _quote_for_sbatch(value) if isinstance(value, str) else value for name, value in options.items()}
    executor = _ScriptExecutor(".")
    executor.update_parameters(
        # Some sites refuse the wckey that submitit adds.
        wckey=None,
        stderr_to_stdout=True,
        use_srun=False,
        setup=list(setup),
        job_name=escaped.pop("job-name"),
        additional_parameters=escaped,
    )
    lines = map(shlex.join, filter(None, command))
    return executor._make_submission_file_text("exec " + " \\\n    ".join(lines), uid="")


def submit(
    job_folder: Path,
    *options: str,
    variables: Mapping[str, str | None] | None = None,
    task: int = 0,
    cluster: str | None = None,
) -> str:
    """Queue the folder's script exactly once, to run in that folder, and return the job's id.

    sbatch may time out after the job was accepted, so then the queue is searched for a job with the array index `task`.
    """
    command = ["sbatch", *_literal_log(job_folder.resolve()), *options, SCRIPT_NAME]
    # A follow-on job has the same folder and array index as the job that submits it.
    own = os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ.get("SLURM_JOB_ID")

    def accepted() -> list[str]:
        return [job for job in map(str, states.jobs_from(job_folder, task, cluster)) if job != own]

    for tries in itertools.count(1):
        try:
            output = call(*command, cwd=job_folder, variables=variables, once=True)
            break
        except Unanswered as error:
            pause_or_raise(error)
            if jobs := accepted():
                cancel(jobs[1:], cluster)
                return jobs[0]
            if tries == _MOST_TRIES:
                raise
    # A site's filter may print lines of its own.
    if not (found := re.search(r"Submitted batch job (\d+)", output)):
        raise SlurmError(f"sbatch named no job: {output.strip()}")
    if tries > 1:
        # A slow controller may have got to an earlier request only now.
        cancel([job for job in accepted() if job != found[1]], cluster)
    return found[1]


def waiting_for(terms: Sequence[str]) -> list[str]:
    """Return sbatch's options for these dependencies. A job that can never start is not left in the queue."""
    return [f"--dependency={','.join(terms)}", "--kill-on-invalid-dep=yes"] if terms else []


def _literal_log(folder: Path) -> list[str]:
    """Return an --output option for a folder whose path has % or a backslash.

    Slurm expands % in the whole path of a log, the working directory included. One backslash turns all that off.
    """
    if not {"%", "\\"} & set(str(folder)):
        return []
    return ["--output=" + str(folder).replace("\\", "\\\\") + "/\\slurm.log"]


def test_submission(script: str, *options: str) -> None:
    """Ask `sbatch --test-only` about a script, and raise `SlurmError` if Slurm would refuse it."""
    call("sbatch", "--test-only", *options, script=script)


def submit_and_wait_lines(job_folder: Path, job_name: str, cluster: str | None, before: str = ":") -> str:
    """Return shell code that submits a job and waits for it, for a site that has no batchyard yet.

    If a job of this name is queued already, the code waits for that one, and skips the shell line `before`.
    """
    chosen = f"export SLURM_CLUSTERS={shlex.quote(cluster)}\n" if cluster else ""
    return f"""\
{chosen}cd {shlex.quote(str(job_folder))} || exit
unset "${{!SBATCH_@}}" "${{!SQUEUE_@}}"
set -o pipefail
ask() {{
    squeue --noheader --all --user="$(id -un)" --name={shlex.quote(job_name)} --format='%i %T (%r)' | sed /^CLUSTER:/d
}}
state() {{
    local end=$((SECONDS + {OUTAGE_SECONDS}))
    command -v squeue >/dev/null || end=0
    until ask; do
        ((SECONDS < end)) || return
        sleep 5
    done
}}
now=$(state) || exit
[ -n "$now" ] || {{ {before} && sbatch --quiet {SCRIPT_NAME}; }} || [ -n "$(state)" ] || exit
for ((polls = 0; ; polls++)); do
    sleep $((polls < 90 ? 1 + polls / 10 : 10))
    before=$now
    now=$(state) || exit
    [ -n "$now" ] || break
    [ "$now" = "$before" ] || echo "  job ${{now% (None)}}" >&2
done"""
