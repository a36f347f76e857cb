"""End the processes that an attempt leaves on this machine when its rank is killed.

It is also run as a script, and so imports nothing of ours.
"""

import contextlib
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

# Holds the attempt's folder. Every process that a rank starts inherits it.
ATTEMPT_VARIABLE = "BATCHYARD_ATTEMPT"
_PATIENCE_SECONDS = 10
# The guard runs its arguments if the pipe closes without a line, which happens only when the rank is killed.
_GUARD = "trap '' HUP INT TERM USR1 USR2; (read -r || exec \"$@\") <&0 &"


def _of(attempts: Collection[str]) -> set[psutil.Process]:
    me, found = psutil.Process(), set()
    own_user = me.uids().real
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().real == own_user and process.environ().get(ATTEMPT_VARIABLE) in attempts:
                found |= {process, *process.children(recursive=True)}
    return found - {me, *me.parents()}


def end(attempts: Collection[str]) -> None:
    """Kill every process that the attempts in these folders have started, and wait until they are gone."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while attempts and (left := _of(attempts)) and time.monotonic() < deadline:
        # The oldest first, so that no shell goes on to its next command.
        for process in sorted(left, key=lambda process: (process.create_time(), process.pid)):
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


@contextlib.contextmanager
def ended_with_this_process(attempt: Path) -> Iterator[None]:
    """Start a detached guard that ends the attempt's processes if this one is killed, as by SIGKILL, in the block."""
    command = ["bash", "--norc", "-c", _GUARD, "guard", sys.executable, "-P", __file__, str(attempt)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, bufsize=0, start_new_session=True
    ) as guard:
        assert guard.stdin
        guard.wait()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                guard.stdin.write(b"\n")


if __name__ == "__main__":
    end(sys.argv[1:])
