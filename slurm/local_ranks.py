"""Start the ranks of a local run through submitit."""

import os
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from submitit.core.utils import JobPaths
from submitit.local.local import Controller


def start_ranks(command: Sequence[str], ranks: int, env: Mapping[str, str], log: Path) -> list[subprocess.Popen[bytes]]:
    """Start the ranks and return their processes. submitit's own wait is not used: it goes on after a rank fails."""
    settings = {"NTASKS": ranks, "COMMAND": shlex.join(command), "TIMEOUT_S": 0, "SIGNAL_DELAY_S": 0, "WITH_SHELL": ""}
    variables = {f"SUBMITIT_LOCAL_{name}": str(value) for name, value in settings.items()}
    # submitit's log files are links to the job's log, until each rank switches to its own.
    links = [JobPaths(log.parent, str(os.getpid()), rank) for rank in range(ranks)]
    for paths in links:
        paths.stdout.symlink_to(log.name)
    # The controller is configured through the environment, and takes over SIGTERM.
    environment, on_terminate = dict(os.environ), signal.getsignal(signal.SIGTERM)
    os.environ.update({**env, **variables, "SUBMITIT_STDERR_TO_STDOUT": "1"})
    try:
        controller = Controller(log.parent)
        signal.signal(signal.SIGTERM, on_terminate)
        controller.start_tasks()
    finally:
        os.environ.clear()
        os.environ.update(environment)
    for paths, file in zip(links, controller.stdouts, strict=True):
        file.close()
        paths.stdout.unlink()
    return controller.tasks
