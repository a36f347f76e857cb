"""Resume a ZeRO checkpoint on another number of ranks, through DeepSpeed's universal format."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from batchyard.runs import files
from batchyard.runs.checkpoints import Checkpoint
from batchyard.runs.context import Context
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec


@contextlib.contextmanager
def readable_here(
    checkpoint: Checkpoint | None, spec: PlannedSpec, context: Context
) -> Iterator[tuple[str | None, bool]]:
    """Yield the folder to resume from, and whether it is in DeepSpeed's universal format.

    A ZeRO checkpoint of another number of ranks is converted into a temporary folder, and is itself never changed.
    """
    if checkpoint is None or checkpoint.world_size == context.world_size or spec.deepspeed.stage == 0:
        yield str(checkpoint.dir) if checkpoint else None, False
        return
    converted = context.run.checkpoints_dir / "resharded"
    if context.rank == 0:
        print(f"Converting {checkpoint.dir.name} from {checkpoint.world_size} ranks to {context.world_size}.")
        _convert(checkpoint.dir, converted)
    context.peers.barrier()
    try:
        yield str(converted), True
    finally:
        if context.rank == 0:
            files.remove_folder(converted)


def _convert(source: Path, target: Path) -> None:
    files.remove_folder(target)
    target.mkdir(parents=True)
    for path in source.iterdir():
        if path.is_file():
            (target / path.name).symlink_to(path)
    tag = (source / "latest").read_text().strip()
    folders = ["--input_folder", str(source / tag), "--output_folder", str(target / tag)]
    # In a process of its own, because it forks workers.
    command = [sys.executable, "-P", "-m", "deepspeed.checkpoint.ds_to_universal", *folders, "--inject_missing_state"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stderr, file=sys.stderr)
        raise RunError(f"DeepSpeed could not convert {source.name}. Resume on as many ranks as before.")


def repair_optimizer(engine: Any, weight_decays: list[float]) -> None:
    """Give each parameter group its own weight decay and step counter again.

    ZeRO-3's universal loader gives every group the first one's settings, and makes them share its step tensor.
    """
    optimizer = getattr(engine.optimizer, "optimizer", engine.optimizer)
    for group, weight_decay in zip(optimizer.param_groups, weight_decays, strict=False):
        group["weight_decay"] = weight_decay
    for state in optimizer.state.values():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].clone()
