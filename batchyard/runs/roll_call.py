"""Record how far each rank has got with connecting to the others, and on which node.

A rank's mark is an empty file with all that in its name, so that one listing reads a thousand ranks.
"""

import contextlib
import enum
import os
import shutil
from typing import NamedTuple

from batchyard.runs import files
from batchyard.runs.folder import Attempt


class Stage(enum.IntEnum):
    ABSENT = 0
    STARTED = 1
    CONNECTING = 2
    REACHED_FIRST_RANK = 3
    CONNECTED = 4


class Mark(NamedTuple):
    stage: Stage
    # Empty outside Slurm.
    node: str


class RollCall:
    def __init__(self, attempt: Attempt) -> None:
        self._folder = attempt.dir / "ranks"

    def open(self) -> None:
        """Create the folder for the marks. Without it, as when no supervisor watches, ranks leave none."""
        self._folder.mkdir(exist_ok=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def answer(self, rank: int, stage: Stage) -> None:
        node = os.environ.get("SLURMD_NODENAME", "")
        with contextlib.suppress(OSError):
            (self._folder / f"{rank}@{stage.value}@{node}").touch()
            (self._folder / f"{rank}@{stage.value - 1}@{node}").unlink()

    def marks(self) -> dict[int, Mark]:
        parts = sorted(name.split("@", 2) for name in files.names_in(self._folder))
        return {int(rank): Mark(Stage(int(stage)), node) for rank, stage, node in parts}
