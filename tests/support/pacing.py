"""Runs inside a rank, under any launcher: notes each step, and holds the run still where a fault is to strike."""

import os
import time
from pathlib import Path

HELD_STEP, TOTAL_STEPS, SAVE_STEPS = 5, 9, 2


def _folder():
    return Path(os.environ["PACING_DIR"])


def _hold(rank, is_told_to_stop):
    """Only the first time that this rank gets here."""
    mark = _folder() / f"held-{rank}"
    if mark.exists() or (_folder() / "go").exists():
        return
    (_folder() / f"pid-{rank}").write_text(str(os.getpid()))
    mark.touch()
    while not (_folder() / "go").exists() and not is_told_to_stop():
        time.sleep(0.02)


def after_step(step, rank, is_told_to_stop=lambda: False):
    if rank == 0:
        with (_folder() / "steps").open("a") as file:
            file.write(f"{step}\n")
    time.sleep(float(os.environ.get("PACING_SECONDS", 0)))
    if step == HELD_STEP and not (_folder() / "hold-in-save").exists():
        _hold(rank, is_told_to_stop)
        while rank == 1 and (_folder() / "hang").exists() and (_folder() / "pid-1").read_text() == str(os.getpid()):
            time.sleep(1)
        if rank == 1 and (_folder() / "raise").exists():
            raise ZeroDivisionError("a bug on one rank")


def hold_in_save(rank):
    """If asked to, stop with a file of step 4's checkpoint half written."""
    import torch

    save = torch.save

    def save_half(value, path, *args, **kwargs):
        save(value, path, *args, **kwargs)
        is_armed = (_folder() / "hold-in-save").exists() and not (_folder() / "held-0").exists()
        if is_armed and rank == 0 and "checkpoint-4" in str(path) and "optim" in str(path):
            os.truncate(path, Path(path).stat().st_size // 2)
            _hold(rank, lambda: False)

    torch.save = save_half


def run(spec, context):
    """batchyard's training action, paced."""
    from batchyard.training.action import train

    step_done = context.step_done

    def paced(step, total):
        step_done(step, total)
        after_step(step, context.rank, lambda: context.stop_signal)

    context.step_done = paced
    hold_in_save(context.rank)
    return train(spec, context)
