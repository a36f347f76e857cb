"""Tell from an exception what went wrong, whether another try can help, and what the user can do."""

import re
import resource
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from batchyard.runs.checkpoints import Checkpoints
from batchyard.runs.context import Context
from batchyard.runs.out_of_memory import is_out_of_memory
from batchyard.runs.outcome import Kind
from batchyard.spec.errors import MachineFault, Refused, RunError

_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
# The last two are what torch.save says of any failed write.
_FILE_TOO_LARGE = re.compile(r"File too large|file write failed|unexpected pos")
# Messages that no bug in a user's code can cause.
DEVICE_FAULT = re.compile(
    r"uncorrectable (ECC|NVLink)|(CUDA|HIP) (error: )?(unknown error|system not yet initialized)|busy or unavailable"
    r"|CUDA driver initialization failed|GPU is lost|fallen off the bus|GPU Hang"
)
_MACHINE_FAULT = re.compile(
    rf"{DEVICE_FAULT.pattern}|^Dist(Backend|Network|Store)Error|gloo/transport|NCCL (error|communicator)"
    r"|unspecified launch failure|Stale file handle|Input/output error|[Tt]ransport endpoint",
    re.M,
)
OUT_OF_MEMORY_FIX = (
    "Try a smaller trainer.per_device_train_batch_size (or generation.batch_size), "
    "trainer.activation_checkpointing=true, or deepspeed=zero3."
)


def _chain(error: BaseException | None) -> Iterator[str]:
    while error is not None:
        yield f"{type(error).__name__}: {error}"
        error = error.__cause__ or error.__context__


def is_disk_full(error: BaseException, folder: Path) -> bool:
    # torch.save reports a failed write without its cause.
    return any(map(_DISK_FULL.search, _chain(error))) or shutil.disk_usage(folder).free < 1 << 16


def free_disk_space(context: Context) -> None:
    """Free enough of a full disk to write down the failure."""
    context.attempt.release_reserve()
    Checkpoints(context, keep=None).discard_unfinished()


def explain(
    error: BaseException, redact: Callable[[str], str], *, disk_full: bool, memory_fix: str = OUT_OF_MEMORY_FIX
) -> tuple[Kind, str]:
    """Return whether an exception is an "error" or a "fault" that is worth a retry, and the reason to show."""
    if isinstance(error, RunError | Refused):
        return "fault" if isinstance(error, MachineFault) else "error", redact(str(error))
    story = redact("\n".join(_chain(error)))
    headline = story.partition("\n")[0].removesuffix(": ")[:300]
    if disk_full:
        cause = "the disk is full, or its quota of bytes or files is"
        return "error", f"{cause}. Free some disk space, then resume: earlier checkpoints are whole."
    if _FILE_TOO_LARGE.search(story) and (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) > 0:
        cause = f"a file could not be written, and none may exceed {limit / 1e6:,.1f} MB here (ulimit -f)"
        return "error", f"{cause}. Raise that where you submit, then resume: earlier checkpoints are whole."
    if is_out_of_memory(story):
        return "error", f"out of memory. {memory_fix}"
    if _MACHINE_FAULT.search(story):
        return "fault", f"communication or device error: {headline}"
    return "error", headline
