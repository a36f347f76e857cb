"""Runs inside a rank, under any launcher: notes each step, and holds the run still where a fault is to strike."""

import contextlib
import os
import signal
import threading
import time
import types
from pathlib import Path

TOTAL_STEPS, SAVE_STEPS = 9, 2


def _folder():
    return Path(os.environ["PACING_DIR"])


def _is_due(kind, step, rank):
    """Only the first time that this rank gets here."""
    return (_folder() / f"{kind}-{step}").exists() and not (_folder() / f"held-{step}-{rank}").is_symlink()


def _hold(step, rank, is_told_to_stop=lambda: False):
    # A link appears together with its content.
    (_folder() / f"held-{step}-{rank}").symlink_to(str(os.getpid()))
    while not (_folder() / f"go-{step}-{rank}").exists() and not is_told_to_stop():
        time.sleep(0.02)


def after_step(step, rank, context=None, before_holding=lambda: None):
    if rank == 0:
        with (_folder() / "steps").open("a") as file:
            file.write(f"{step}\n")
    before_holding()
    if (_folder() / f"bad-{os.environ.get('SLURMD_NODENAME')}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    if _is_due("hold", step, rank):
        with context.busy("held") if context else contextlib.nullcontext():
            _hold(step, rank, lambda: context and (context.stop_signal or context.attempt.read("stop")))
        if rank == 1 and (_folder() / "raise").exists():
            raise ZeroDivisionError("a bug on one rank")


def before_connecting(rank):
    if rank == 1 and _is_due("hold", 0, rank):
        _hold(0, rank)


def hold_in_save(rank):
    """Where asked to, stop with a file of the checkpoint half written."""
    import torch

    save = torch.save

    def save_half(value, path, *args, **kwargs):
        save(value, path, *args, **kwargs)
        step = str(path).rpartition("checkpoint-")[2].partition("/")[0]
        if rank == 0 and "optim" in str(path) and _is_due("hold-in-save", step, rank):
            os.truncate(path, Path(path).stat().st_size // 2)
            _hold(step, rank)

    torch.save = save_half


def paced(train, spec, context):
    """batchyard's training action, paced. A checkpoint is written as the next step ends, so it must be from a copy."""
    from batchyard.training import saving

    step_done, waiting = context.step_done, []

    class LateThread(threading.Thread):
        def start(self):
            waiting.append((self, self._target.__self__))

    def write_checkpoint():
        while waiting:
            thread, saver = waiting.pop()
            threading.Thread.start(thread)
            # It raises at once, as the other ranks wait here for this one's files and take no further step.
            saver.wait()

    def step_done_and_hold(step, total):
        step_done(step, total)
        after_step(step, context.rank, context, write_checkpoint)

    context.step_done, saving.threading = step_done_and_hold, types.SimpleNamespace(Thread=LateThread)
    before_connecting(context.rank)
    hold_in_save(context.rank)
    return train(spec, context)
