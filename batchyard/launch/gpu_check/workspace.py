"""Start training runs from inside the GPU check's job, as a user on this node would."""

import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import batchyard
from batchyard.runs.folder import Root, Run
from batchyard.spec.errors import RunError

# Prefixes of the variables that would make a child process act as a rank of the enclosing job.
_JOB_VARIABLES = ("BATCHYARD_", "SLURM_", "SUBMITIT_", "PMI", "OMPI_", "MASTER_", "RANK", "LOCAL_", "WORLD_SIZE")
_MAIN = "import sys; from batchyard.cli import main; sys.exit(main())"
_HUNG_AFTER_SECONDS = 240


def is_installed(package: str) -> bool:
    """Return whether a package is installed.

    It reads the metadata, since the worker hides from imports the packages that its own run does not use.
    """
    return any(importlib.metadata.distributions(name=package))


@dataclass(frozen=True)
class Workspace:
    """A temporary folder for the runs, their logs, and the tiny model that they train."""

    dir: Path
    device: torch.device

    @property
    def tiny_model(self) -> Path:
        return self.dir / "tiny"

    def train(self, name: str, overrides: Sequence[str], *, ranks: int = 1, stop_after: int = 0) -> Run:
        """Train to the end, or send Ctrl-C once step `stop_after` is saved. Raises `RunError` if the run fails."""
        root, gpus = Root(self.dir / name), ranks if self.device.type == "cuda" else 0
        placement = [
            "cluster=local",
            f"root={name}",
            f"resources.gpus_per_node={gpus}",
            f"resources.ranks_per_node={ranks}",
        ]
        self.python(name, "-c", _MAIN, *overrides, *placement, stop_after=stop_after)
        return root.run(root.run_ids()[0])

    def python(self, name: str, *arguments: str, stop_after: int = 0) -> None:
        """Run Python with these arguments and this copy of batchyard.

        Raises `RunError` with its last error if it fails.
        """
        env = {variable: value for variable, value in os.environ.items() if not variable.startswith(_JOB_VARIABLES)}
        paths = [str(Path(batchyard.__file__).parents[1]), env.get("PYTHONPATH")]
        env |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "HF_HUB_OFFLINE": "1"}
        log, deadline = self.dir / f"{name}.log", time.monotonic() + _HUNG_AFTER_SECONDS
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.dir,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        interrupted, checkpoint = False, f"{name}/runs/*/checkpoints/checkpoint-{stop_after}"
        try:
            while process.poll() is None:
                if time.monotonic() > deadline:
                    raise RunError(f"it had not ended after {_HUNG_AFTER_SECONDS} s")
                if stop_after and not interrupted and any(self.dir.glob(checkpoint)):
                    process.send_signal(signal.SIGINT)
                    interrupted = True
                time.sleep(0.02)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
        if process.returncode and not interrupted:
            lines = log.read_text(errors="replace").strip().splitlines() or [f"exit status {process.returncode}"]
            print(*lines[-40:], sep="\n")
            raise RunError(next((line for line in reversed(lines) if "error" in line.lower()), lines[-1]).strip()[:300])
