"""Handle the signals that tell a rank to stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from batchyard.console.messages import STOPPING
from batchyard.runs.context import ORDERS_TO_END, Context, recorded_stop_signal
from batchyard.runs.forks import reset_sigterm_in_forks
from batchyard.spec.errors import Interrupted

# The time-limit warning. Slurm signals a rank's children too: SIGUSR2 would kill them, while SIGURG is ignored.
QUIET_WARNING = signal.SIGURG
STACK_SIGNAL = signal.SIGUSR1


class StopSignals:
    """A context manager that notes stop signals in the `Context`, so that none kills a rank while it reports."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._may_interrupt = False
        self._reminders: list[threading.Timer] = []

    def __enter__(self) -> "StopSignals":
        reset_sigterm_in_forks()
        numbers = (QUIET_WARNING, signal.SIGUSR2, *ORDERS_TO_END)
        self._before = {number: signal.signal(number, self._on_signal) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_IGN if number == signal.SIGUSR2 else handler)

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """Within this block, SIGTERM and SIGINT raise `Interrupted` in an action that cannot stop cleanly."""
        try:
            self._may_interrupt = True
            # A signal that came while this process was starting has left only its record.
            if number := self._context.stop_signal or recorded_stop_signal(self._context.attempt):
                self._on_signal(number, None)
            yield
        finally:
            self._may_interrupt = False
            for reminder in self._reminders:
                reminder.cancel()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        context, is_order = self._context, number in ORDERS_TO_END
        second_interrupt = number == context.stop_signal == signal.SIGINT
        # A time-limit warning that comes later must not hide an order to end.
        context.stop_signal = number if is_order else context.stop_signal or signal.SIGUSR2
        if not (is_order and self._may_interrupt):
            return
        if second_interrupt or not context.can_stop_cleanly:
            # Python drops an exception that lands in a destructor, so it is raised until it gets through.
            self._reminders.append(threading.Timer(1, signal.pthread_kill, (threading.get_ident(), number)))
            self._reminders[-1].start()
            raise Interrupted
        if number == signal.SIGINT:
            # A signal handler may not enter a stream that is being written.
            os.write(2, f"{STOPPING}\n".encode())
