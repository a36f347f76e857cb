"""Make a script's process a rank of the run while it trains: it handles signals, and records how it ended."""

import contextlib
import dataclasses
import faulthandler
import functools
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil

from batchyard.console.relay import Redactor
from batchyard.hpc_tech.secrets import secret_values
from batchyard.runs import failures, processes
from batchyard.runs.context import ORDERS_TO_END, Context
from batchyard.runs.folder import Attempt
from batchyard.runs.forks import reset_sigterm_in_forks
from batchyard.runs.orphans import ATTEMPT_VARIABLE
from batchyard.runs.outcome import Kind, Outcome
from batchyard.runs.scripts import SAVED_STATUS, SHELLS, Script, Starter
from batchyard.spec.errors import Interrupted, RunError
from batchyard.spec.storage import load_spec

_MEMORY_FIX = "Try a smaller per_device_train_batch_size with more gradient_accumulation_steps in the script."


@contextlib.contextmanager
def as_rank_of_run(arguments: Any, starter: Starter) -> Iterator[Context]:
    """Yield the context of this process as a rank of the run.

    If the run is stopped, the process exits, since the rest of the script must not run before training has finished.
    """
    attempt = Attempt(Path(os.environ[ATTEMPT_VARIABLE]))
    context = Context(attempt, arguments.process_index, arguments.world_size, arguments.local_process_index)
    secrets = secret_values(load_spec(attempt.run.spec_file).cluster.secrets)
    script = Script(processes.identify(), context.rank)

    def report(kind: Kind, reason: str = "") -> None:
        outcome = Outcome(kind, reason, context.rank, time.time())
        dataclasses.replace(script, outcome=outcome).write(attempt, starter)

    if _parents_up_to(starter):
        threading.Thread(target=_end_with, args=[starter], daemon=True).start()
    reset_sigterm_in_forks()
    if arguments.dataloader_num_workers and hasattr(signal, "sigwaitinfo"):
        _shield_forks()
    with _noting_signals(context, attempt.rank_log(starter.rank), has_secrets=bool(secrets)):
        script.write(attempt, starter)
        try:
            yield context
            if context.stop_signal in ORDERS_TO_END:
                raise Interrupted
        except Interrupted:
            # Its exit handlers may take longer than a step.
            context.begin("stopping")
            report("stopped")
            _leave(starter)
        except BaseException as error:
            if disk_full := failures.is_disk_full(error, context.run_dir):
                failures.free_disk_space(context)
            report(*failures.explain(error, Redactor(secrets).whole, disk_full=disk_full, memory_fix=_MEMORY_FIX))
            if isinstance(error, RunError):
                # The rank that started it says why.
                raise SystemExit(1) from None
            raise
        context.end_steps()
        report("done")


@contextlib.contextmanager
def _noting_signals(context: Context, log: Path, *, has_secrets: bool) -> Iterator[None]:
    def note(number: int, frame: object) -> None:
        if number in ORDERS_TO_END:
            context.stop_signal = number
            # The signal has also ended any `tee` that this process prints to, and a broken pipe would abort the save.
            _print_to(Path(os.devnull) if has_secrets else log)
        context.stop_signal = context.stop_signal or number

    before = {number: signal.signal(number, note) for number in (signal.SIGUSR2, *ORDERS_TO_END)}
    # In the rank's log, these stack dumps would be mixed up with that rank's own, which are written at the same moment.
    with log.with_name(f"stacks-{context.rank}.log").open("ab") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks, chain=callable(signal.getsignal(signal.SIGUSR1)))
        try:
            yield
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            for number, handler in before.items():
                # A late signal must not kill a script that is exiting, and a time limit's warning must kill none.
                is_late = number == signal.SIGUSR2 or context.stop_signal in ORDERS_TO_END
                signal.signal(number, signal.SIG_IGN if is_late and not callable(handler) else handler)


def _print_to(path: Path) -> None:
    with contextlib.suppress(OSError), path.open("ab") as file:
        for stream in (1, 2):
            if stat.S_ISFIFO(os.fstat(stream).st_mode):
                os.dup2(file.fileno(), stream)


@functools.cache
def _shield_forks() -> None:
    """Have the data loader's workers ignore Slurm's SIGTERM, as their death would fail the step before the save."""

    def obey_only_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    def shield() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_only_parent, daemon=True).start()

    os.register_at_fork(after_in_child=shield)


def _parents_up_to(starter: Starter) -> list[psutil.Process]:
    """List this process's parents, up to the rank that started it. In a script's own container, there are none."""
    with contextlib.suppress(psutil.Error, ValueError):
        parents = psutil.Process().parents()
        return parents[: [parent.pid for parent in parents].index(starter.pid) + 1]
    return []


def _end_with(starter: Starter) -> None:
    """Exit once the rank that started this process is gone.

    torchrun gives its processes sessions of their own, in which they would outlive a rank that is killed.
    """
    with contextlib.suppress(ProcessLookupError):
        while True:
            time.sleep(0.5)
            os.kill(starter.pid, 0)
    os._exit(1)


def _leave(starter: Starter) -> NoReturn:
    """Exit, and keep the shells above this process from going on to their next commands."""
    with contextlib.suppress(psutil.Error):
        # The outermost first, or it would go on as soon as the shell inside it has ended.
        shells = [parent for parent in reversed(_parents_up_to(starter)) if parent.name() in SHELLS]
        processes.send(shells, signal.SIGTERM)
    # torchrun would report any other status as a crash, and might start the script again.
    sys.exit(0 if "TORCHELASTIC_RUN_ID" in os.environ else SAVED_STATUS)
