"""Tell from an exception what went wrong, whether another try can help, and what the user can do."""

import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from batchyard.runs.checkpoints import Checkpoints
from batchyard.runs.context import Context
from batchyard.runs.out_of_memory import is_out_of_memory
from batchyard.runs.outcome import Kind
from batchyard.spec.errors import Refused, RunError

_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_MACHINE_FAULT = re.compile(
    r"^Dist(Backend|Network|Store)Error|gloo/transport|NCCL (error|communicator)|uncorrectable (ECC|NVLink)", re.M
)
OUT_OF_MEMORY_FIX = (
    "Try a smaller trainer.per_device_train_batch_size (or generation.batch_size), "
    "trainer.activation_checkpointing=true, or deepspeed=zero3."
)


class Fault(RunError):
    """A failure of the machine that another process has met, and that is worth another try."""


def _chain(error: BaseException | None) -> Iterator[str]:
    while error is not None:
        yield f"{type(error).__name__}: {error}"
        error = error.__cause__ or error.__context__


def is_disk_full(error: BaseException, folder: Path) -> bool:
    # torch.save reports a failed write without its cause.
    return any(map(_DISK_FULL.search, _chain(error))) or shutil.disk_usage(folder).free < 1 << 16


def make_room(context: Context) -> None:
    """Free enough of a full disk to write down the failure."""
    context.attempt.release_reserve()
    Checkpoints(context, keep=None).discard_unfinished()


def explain(
    error: BaseException, redact: Callable[[str], str], *, disk_full: bool, memory_fix: str = OUT_OF_MEMORY_FIX
) -> tuple[Kind, str]:
    if isinstance(error, RunError | Refused):
        return "fault" if isinstance(error, Fault) else "error", redact(str(error))
    story = redact("\n".join(_chain(error)))
    headline = story.partition("\n")[0].removesuffix(": ")[:300]
    if disk_full:
        return "error", "the disk is full, or its quota is. Free some room, then resume: earlier checkpoints are whole."
    if is_out_of_memory(story):
        return "error", f"out of memory. {memory_fix}"
    if _MACHINE_FAULT.search(story):
        return "fault", f"communication or device error: {headline}"
    return "error", headline
