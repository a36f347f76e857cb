"""The `command` action: a shell line on every rank."""

import codecs
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import psutil

from batchyard.launch.own_code.copies import as_submitted
from batchyard.launch.shell.checks import check_programs
from batchyard.launch.shell.pipes import with_strict_pipes
from batchyard.launch.shell.settings import CommandSpec
from batchyard.runs import processes
from batchyard.runs.context import Context
from batchyard.spec.errors import Interrupted, Problem, RunError
from batchyard.spec.memo import remembered
from batchyard.spec.spec import PlannedSpec

# EX_TEMPFAIL: the program has saved its work and wants to be run again.
SAVED_STATUS = 75
# In a job every line waits this long for a signal that reached it first. The worker waits longer after a failure.
_LATE_SIGNAL_SECONDS = 0.3
# These catch every signal only to hand it to an image's first process, whether or not that expects it.
_RELAY = re.compile(r"(Apptainer|Singularity) runtime parent|(app|s)init\b")


def check(spec: PlannedSpec) -> Iterator[Problem]:
    if (line := CommandSpec.of(spec).line) is None:
        yield Problem("command.line", None, "is required", "Give a shell line, such as command.line='hostname'.")
    elif complaint := _syntax_error(line):
        yield Problem("command.line", line, f"bash cannot read it: {complaint}", check="shell-syntax")
    else:
        yield from check_programs(spec)


@remembered
def _syntax_error(line: str) -> str:
    # Most lines are too plain to be malformed, which spares a sweep a process for each point.
    if not set(line) & set("\"'`(){};|&<>\n"):
        return ""
    done = subprocess.run(["bash", "-n"], input=line, capture_output=True, text=True, check=False)
    return done.stderr.splitlines()[0].removeprefix("bash: ") if done.returncode else ""


def run(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    typed = CommandSpec.of(spec).line
    assert typed is not None
    context.should_stop()
    with as_submitted(typed, context) as (line, variables):
        return _run_line(line, os.environ | variables | {"BATCHYARD_RUN_DIR": str(context.run_dir)}, context)


def _run_line(line: str, env: dict[str, str], context: Context) -> dict[str, Any]:
    # In a job that was submitted through ssh, bash would read ~/.bashrc, which may put another Python first.
    shell = subprocess.Popen(
        ["bash", "--norc", "-c", with_strict_pipes(line)],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    copier = threading.Thread(target=_copy_output, args=(shell.stdout,), daemon=True)
    copier.start()
    passed_on, was_warned = None, False
    try:
        while shell.poll() is None:
            if context.stop_signal != passed_on:
                passed_on = context.stop_signal
                was_warned |= _pass_on(passed_on)
            time.sleep(0.05)
    except BaseException:
        processes.send(processes.descendants(), signal.SIGKILL)
        raise
    # Not for ever: a program left in the background keeps the pipe open.
    copier.join(timeout=2)

    # A program that is told to end may exit with any status, 0 included.
    is_ended = context.is_being_ended(_LATE_SIGNAL_SECONDS)
    # Many scripts answer the warning by saving and exiting with 0. One that had finished only finds that out again.
    has_heeded = was_warned and shell.returncode == 0
    if has_heeded or (shell.returncode == SAVED_STATUS and (context.stop_signal or is_ended)):
        context.saved(context.attempt.number)
        raise Interrupted
    if is_ended:
        raise Interrupted
    if shell.returncode < 0:
        raise RunError(f"the command was killed by signal {-shell.returncode} ({signal.strsignal(-shell.returncode)})")
    if shell.returncode > 0:
        raise RunError(f"the command exited with status {shell.returncode}")
    return {}


def _copy_output(stream: IO[bytes]) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while chunk := os.read(stream.fileno(), 1 << 16):
        sys.stdout.write(decoder.decode(chunk))


def _pass_on(signal_number: int | None) -> bool:
    """Returns whether any process has been warned of the time limit."""
    if signal_number != signal.SIGUSR2:
        processes.send(processes.descendants(), signal.SIGTERM)
        return False
    # The warning would kill a program that does not expect it, so such a one keeps its last minutes.
    listeners = list(filter(_handles_warning, processes.descendants()))
    processes.send(listeners, signal.SIGUSR2)
    return bool(listeners)


def _handles_warning(process: psutil.Process) -> bool:
    try:
        caught = Path(f"/proc/{process.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
        is_relay = _RELAY.match(" ".join(process.cmdline()))
    except (OSError, IndexError, psutil.Error):
        return False
    return not is_relay and bool(int(caught, 16) >> (signal.SIGUSR2 - 1) & 1)
