"""Keep a rank's SIGTERM handler out of the processes that it forks."""

import functools
import os
import signal
import threading

_FORK = threading.local()


@functools.cache
def reset_sigterm_in_forks() -> None:
    """From now on, give each forked child the default SIGTERM handler in place of batchyard's.

    A multiprocessing pool ends its workers with SIGTERM, and would wait for ever if they only noted the signal.
    """
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset)


def _block() -> None:
    """Hold SIGTERM back during the fork, since Python drops a signal that a child gets before it first runs."""
    is_ours = (getattr(signal.getsignal(signal.SIGTERM), "__module__", None) or "").startswith("batchyard.")
    _FORK.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}) if is_ours else None


def _unblock() -> None:
    if _FORK.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _FORK.mask)


def _reset() -> None:
    if _FORK.mask is not None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _unblock()
