"""Write a checkpoint from a copy in the host's memory, while training goes on."""

import contextlib
import copy
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from batchyard.hpc_tech.host_memory import spare_bytes
from batchyard.runs.checkpoints import Checkpoints
from batchyard.spec.cluster import Placement

# Writing needs memory of its own, and other ranks are copying at the same moment.
_SHARE_OF_SPARE_MEMORY = 0.5


class Saver:
    """Saves one checkpoint at a time, on a thread of each rank. All ranks make it and call `checkpoint` together."""

    def __init__(self, checkpoints: Checkpoints, placement: Placement, on_saved: Callable[[float], None]) -> None:
        """`on_saved` is called with the seconds that each checkpoint took to be completely written."""
        self._checkpoints, self._placement, self._on_saved = checkpoints, placement, on_saved
        self._peers = checkpoints.context.peers.for_another_thread()
        self._deferred: list[Callable[[], None]] | None = None
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    @contextlib.contextmanager
    def checkpoint(self, step: int, *, in_background: bool) -> Iterator[None]:
        """Wait for the previous checkpoint, then commit what this block writes to the staging folder as a new one."""
        self.wait()
        began, writes = time.monotonic(), list[Callable[[], None]]()
        self._deferred = writes if in_background else None
        try:
            yield
        finally:
            self._deferred = None

        def finish() -> None:
            while writes:
                writes.pop(0)()
            self._checkpoints.commit(step, self._peers)
            self._on_saved(time.monotonic() - began)

        if in_background:
            # A daemon, so that a second Ctrl-C ends the process at once.
            self._thread = threading.Thread(target=self._keeping_error, args=[finish], daemon=True)
            self._thread.start()
        else:
            finish()

    def _keeping_error(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error

    def write(self, write: Callable[..., None], *state: Any, unchanging: Iterable[torch.Tensor] = ()) -> None:
        """Call `write` with the state as it is now: later with a copy, or at once if a copy does not fit in memory."""
        kept = {_identity(tensor) for tensor in unchanging}
        tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]
        # Tied weights stay one tensor.
        changing = {_identity(tensor): tensor for tensor in tensors if _identity(tensor) not in kept}
        size = sum(tensor.nbytes for tensor in changing.values())
        if self._deferred is None or size > _SHARE_OF_SPARE_MEMORY * spare_bytes(self._placement):
            write(*state)
            return
        copies = {identity: tensor.detach().to("cpu", copy=True) for identity, tensor in changing.items()}
        memo = {id(tensor): copies.get(_identity(tensor), tensor) for tensor in tensors}
        self._deferred.append(functools.partial(write, *copy.deepcopy(state, memo)))

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def wait(self) -> None:
        """Wait until the last checkpoint is completely written, and raise any error from writing it."""
        if self._thread:
            self._thread.join()
        self.raise_if_failed()


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
