"""Run another program beside an action, and leave none of its processes behind."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from batchyard.runs import processes
from batchyard.runs.out_of_memory import is_out_of_memory
from batchyard.spec.errors import RunError

_SECONDS_TO_END = 15
_ERROR = re.compile(r"\w*(Error|Exception)\b.*|\berror: .*")
# What launchers say of any failure of their workers.
_NO_CAUSE = re.compile(r"ChildFailedError|SignalException")


class Program:
    """A context manager that runs a program, copies its output to this rank's log, and ends all its processes."""

    def __init__(self, name: str, command: Sequence[str], env: Mapping[str, str], cwd: Path | None = None) -> None:
        self.name = name
        try:
            # In a group of its own, so that its processes can be found after it has died.
            self._process = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        except OSError as error:
            raise RunError(f"{name} cannot be started: {command[0]}: {error.strerror}") from None
        self._family = set[psutil.Process]()
        self._last_lines = deque[str](maxlen=2000)
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self._copier.start()

    def _copy_output(self) -> None:
        for raw in self._process.stdout or ():
            line = raw.decode(errors="replace")
            self._last_lines.append(line)
            sys.stdout.write(line)
            sys.stdout.flush()

    def status(self) -> int | None:
        """Return the program's exit status, or None while it runs."""
        if self._process.poll() is None:
            # torchrun's workers leave the group.
            self._family.update(processes.descendants(self._process.pid))
        return self._process.returncode

    def failure(self) -> RunError:
        """Return the error to raise for a program that has ended when it should not have."""
        self._copier.join(timeout=2)
        status, lines = self._process.wait(), list(self._last_lines)
        ending = f"exited with status {status}" if status >= 0 else f"was killed ({signal.strsignal(-status)})"
        if any(map(is_out_of_memory, lines)):
            return RunError(f"out of memory: {self.name} {ending}. The log has its output.")
        errors = [found[0].strip() for line in lines if not _NO_CAUSE.search(line) and (found := _ERROR.search(line))]
        # Cut between words, since half a secret would not be found and hidden.
        cause = errors and textwrap.shorten(errors[-1], 300, break_long_words=False, break_on_hyphens=False)
        said = f" after {cause.rstrip('.')}" if cause else ""
        return RunError(f"{self.name} {ending}{said}. The log has its output.")

    def __enter__(self) -> "Program":
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.status()
            self._signal(signal.SIGTERM)
            deadline = time.monotonic() + _SECONDS_TO_END
            # Its output ends when the last of its processes does.
            self._copier.join(timeout=_SECONDS_TO_END)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0, deadline - time.monotonic()))
        finally:
            self._signal(signal.SIGKILL)
            self._process.wait()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
        processes.send(filter(self._has_left_group, self._family), number)

    def _has_left_group(self, process: psutil.Process) -> bool:
        try:
            return os.getpgid(process.pid) != self._process.pid
        except ProcessLookupError:
            return False
