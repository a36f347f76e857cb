"""Run a shell line on this rank, forward signals to it, and turn its exit status into the run's outcome."""

import codecs
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import psutil

import batchyard
from batchyard.launch.own_code.copies import as_submitted
from batchyard.launch.shell import inputs, launchers
from batchyard.launch.shell.checks import check_programs
from batchyard.launch.shell.pipes import with_strict_pipes
from batchyard.launch.shell.settings import CommandSpec
from batchyard.runs import processes, scripts
from batchyard.runs.context import Context
from batchyard.runs.failures import DEVICE_FAULT
from batchyard.runs.outcome import Outcome, first_cause
from batchyard.spec.errors import Interrupted, MachineFault, Problem, RunError
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec

_POLL_SECONDS = 0.05
# After a line ends in a job, wait this long for a signal that reached the line before it reached this rank. The worker
# waits longer after a failure.
_LATE_SIGNAL_SECONDS = 0.3
# These catch every signal only to forward it to an image's first process, whether or not that expects it.
_RELAY = re.compile(r"(Apptainer|Singularity) runtime parent|(app|s)init\b")


def check(spec: PlannedSpec) -> Iterator[Problem]:
    if (line := CommandSpec.of(spec).line) is None:
        yield Problem("command.line", None, "is required", "Give a shell line, such as command.line='hostname'.")
    elif complaint := _syntax_error(line):
        yield Problem("command.line", line, f"bash cannot read it: {complaint}", check="shell-syntax")
    else:
        yield from check_programs(spec)
        yield from launchers.check(spec)
        yield from inputs.check(spec)


@remembered
def _syntax_error(line: str) -> str:
    # Most lines are too plain to be malformed, which spares a sweep a process for each point.
    if not set(line) & set("\"'`(){};|&<>\n"):
        return ""
    done = subprocess.run(["bash", "-n"], input=line, capture_output=True, text=True, check=False)
    return done.stderr.splitlines()[0].removeprefix("bash: ") if done.returncode else ""


def run(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    command = CommandSpec.of(spec)
    assert command.line is not None
    context.should_stop()
    with as_submitted(command.line, context) as (line, variables), _folder_with_batchyard() as folder:
        env = os.environ | variables | inputs.variables(spec) | launchers.variables(spec, context)
        env |= scripts.Starter(context.rank, os.getpid()).as_variables() | {"BATCHYARD_RUN_DIR": str(context.run_dir)}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, env.get("PYTHONPATH"))))
        line = launchers.with_rendezvous(inputs.with_folders(line, spec), spec)
        status, was_warned = _run_line(line, env, command, context)
        # Many scripts answer the time-limit warning by saving and exiting with 0, so such a line is run again. If it
        # had in fact finished, it only finds that out again.
        _raise_unless_finished(status, context, saved_on_warning=was_warned and (status == 0 or command.resumes))
    if context.rank == 0 and context.run.result_file.exists() and scripts.figures_in(context.run.result_file) is None:
        print("warning: the line's result.json holds no JSON object, so the run has none of its figures.")
    return {}


@contextlib.contextmanager
def _folder_with_batchyard() -> Iterator[str]:
    """Yield a folder for PYTHONPATH from which any Python imports this batchyard, and no other package."""
    package = Path(batchyard.__file__).parent
    if package.with_name("__main__.py").exists():
        # A snapshot, which the job's containers see too.
        yield str(package.parent)
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, package.name).symlink_to(package)
        yield folder


def _run_line(line: str, env: dict[str, str], command: CommandSpec, context: Context) -> tuple[int, bool]:
    """Run the line, and return its exit status and whether any of its processes was warned of the time limit."""
    # In a job that was submitted through ssh, bash would read ~/.bashrc, which may put another Python first.
    shell = subprocess.Popen(
        ["bash", "--norc", "-c", with_strict_pipes(line)],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    copier = threading.Thread(target=_copy_output, args=(shell.stdout,), daemon=True)
    copier.start()
    forwarded, was_warned, saving = None, False, list[psutil.Process]()
    try:
        while shell.poll() is None:
            context.read_stop_record()
            if context.stop_signal != forwarded:
                forwarded = context.stop_signal
                signalled = _forward_signal(context, resumes=command.resumes)
                was_warned |= forwarded == signal.SIGUSR2 and bool(signalled)
                if command.resumes and not scripts.scripts_of(context.attempt):
                    # At once, since Slurm may kill this rank before the line has ended.
                    context.saved(context.attempt.number)
                    saving += signalled
            time.sleep(_POLL_SECONDS)
        # A signal ends the shell at once, and the job must not end before the save does.
        saving += filter(None, (script.running() for script in scripts.scripts_of(context.attempt, context.rank)))
        if context.stop_signal != forwarded:
            _forward_signal(context, resumes=False)
        while any(map(processes.is_running, saving)):
            time.sleep(_POLL_SECONDS)
    except BaseException:
        family = [*processes.descendants(), *saving, *scripts.still_training(context.attempt, context.rank)]
        processes.send(family, signal.SIGKILL)
        raise
    # With a timeout, since a program left in the background keeps the pipe open.
    copier.join(timeout=2)
    return shell.returncode, was_warned


def _raise_unless_finished(status: int, context: Context, *, saved_on_warning: bool) -> None:
    """Raise `Interrupted`, `MachineFault` or `RunError` unless the line has finished its work."""
    if own := scripts.scripts_of(context.attempt, context.rank):
        _raise_script_outcome(own, context)
    # A program that is told to end may exit with any status, 0 included.
    is_ended = context.is_being_ended(_LATE_SIGNAL_SECONDS)
    if not own and (saved_on_warning or (status == scripts.SAVED_STATUS and (context.stop_signal or is_ended))):
        context.saved(context.attempt.number)
        raise Interrupted
    if is_ended:
        raise Interrupted
    if status and (fault := DEVICE_FAULT.search(_log_tail(context))):
        raise MachineFault(f"the command failed with a device error: {fault[0]}")
    if status < 0:
        raise RunError(f"the command was killed by signal {-status} ({signal.strsignal(-status)})")
    if status > 0:
        raise RunError(f"the command exited with status {status}")


def _log_tail(context: Context) -> str:
    sys.stdout.flush()
    with contextlib.suppress(OSError), context.attempt.rank_log(context.rank).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 8192))
        return log.read().decode(errors="replace")
    return ""


def _raise_script_outcome(own: list[scripts.Script], context: Context) -> None:
    """Raise the outcome that `batchyard.train` has recorded, if any. A pipe or launcher may lose the exit status."""
    died = [Outcome("fault", "its process died while it trained", one.rank) for one in own if not one.outcome]
    if (cause := first_cause([*died, *(one.outcome for one in own if one.outcome)])) is None:
        return
    if cause.kind == "fault":
        # Another rank's error breaks this one's connections.
        others = (one.outcome for one in scripts.scripts_of(context.attempt) if one.outcome)
        cause = first_cause([one for one in others if one.kind == "error"]) or cause
    if cause.kind == "stopped":
        raise Interrupted
    reason = cause.reason if cause.rank == context.rank else f"the script's rank {cause.rank}: {cause.reason}"
    raise MachineFault(reason) if cause.kind == "fault" else RunError(reason)


def _copy_output(stream: IO[bytes]) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while chunk := os.read(stream.fileno(), 1 << 16):
        sys.stdout.write(decoder.decode(chunk))


def _forward_signal(context: Context, *, resumes: bool) -> list[psutil.Process]:
    """Forward this rank's stop signal to those of the line's processes that should have it, and return them."""
    number = signal.SIGUSR2 if context.stop_signal == signal.SIGUSR2 else signal.SIGTERM
    signalled = scripts.still_training(context.attempt, context.rank)
    if not signalled and number == signal.SIGUSR2:
        # The warning would kill a program that does not expect it, so such a one keeps its last minutes.
        signalled = list(filter(_handles_warning, processes.descendants()))
    if not signalled and (resumes or number == signal.SIGTERM):
        number, signalled = signal.SIGTERM, [process for process in processes.descendants() if not _is_tee(process)]
    processes.send(signalled, number)
    return signalled


def _is_tee(process: psutil.Process) -> bool:
    """Tell whether a process is `tee`, which is not signalled: its writer would die of a broken pipe."""
    with contextlib.suppress(psutil.Error):
        return process.name() == "tee"
    return False


def _handles_warning(process: psutil.Process) -> bool:
    try:
        caught = Path(f"/proc/{process.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
        is_relay = _RELAY.match(" ".join(process.cmdline()))
    except (OSError, IndexError, psutil.Error):
        return False
    return not is_relay and bool(int(caught, 16) >> (signal.SIGUSR2 - 1) & 1)
