"""Run one rank in a container whose runtime does not pass all of Slurm's signals on to it.

Docker's and Podman's clients pass on only some. Apptainer and Singularity drop the time-limit warning's SIGURG, and
where Slurm tracks processes by cgroup, it signals no process but theirs.
"""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

from batchyard.hpc_tech.ranks import Rank
from batchyard.launch.job import worker
from batchyard.runs.context import recorded_stop_signal
from batchyard.runs.folder import Attempt
from batchyard.runs.orphans import ATTEMPT_VARIABLE

_POLL_SECONDS = 2
_LONGEST_POLL_SECONDS = 10
# The limit is for all ranks together, since they share one file system.
_POLLS_A_SECOND = 250


def main(arguments: list[str]) -> int:
    attempt = Attempt(Path(os.environ[ATTEMPT_VARIABLE]))
    ranks = (Rank.from_launcher(os.environ[worker.LAUNCHER_VARIABLE]) or Rank()).world_size
    pause = min(max(_POLL_SECONDS, ranks / _POLLS_A_SECOND), _LONGEST_POLL_SECONDS)
    threading.Thread(target=_forward_recorded_signals, args=(attempt, pause), daemon=True).start()
    return worker.main(arguments)


def _forward_recorded_signals(attempt: Attempt, pause: float) -> None:
    """Send this process each stop signal that the supervisor records, and exit once the attempt has ended."""
    sent = None
    while not attempt.outcome():
        # Until the worker has its handlers, the signal would kill it. It then reads the record itself.
        is_listening = callable(signal.getsignal(signal.SIGUSR2))
        if is_listening and (number := recorded_stop_signal(attempt)) and number != sent:
            os.kill(os.getpid(), sent := number)
        time.sleep(pause)
        # NFS would remember for a minute that a record was missing, unless its folder is opened.
        with contextlib.suppress(OSError):
            os.close(os.open(attempt.dir, os.O_RDONLY))
    # Killing Docker's client does not end its container.
    worker.exit_now(1)
