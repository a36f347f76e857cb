"""Start one attempt's ranks and watch them until they have all ended."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence

import psutil

from batchyard.hpc_tech.ranks import free_port, gpu_slot_env
from batchyard.launch.job import worker
from batchyard.launch.job.connection import ConnectionWatch
from batchyard.launch.job.manifest import Manifest
from batchyard.launch.job.signals import QUIET_WARNING, STACK_SIGNAL
from batchyard.runs import processes, scripts
from batchyard.runs.failures import OUT_OF_MEMORY_FIX
from batchyard.runs.folder import Attempt, Progress
from batchyard.runs.orphans import ATTEMPT_VARIABLE
from batchyard.runs.outcome import Outcome
from batchyard.runs.roll_call import RollCall
from batchyard.slurm import this_job
from batchyard.slurm.local_ranks import start_ranks
from batchyard.spec.durations import to_seconds, to_text
from batchyard.spec.spec import PlannedSpec

# How long ranks get to end by themselves before they are killed.
_AFTER_FAILURE_SECONDS = 3
_AFTER_CANCEL_SECONDS = 60
_FOR_STACKS_SECONDS = 3
# A step counts as hung only once it has taken this many times as long as the slowest so far.
_SLOW_STEP_FACTOR = 10
_SRUN_ENDING = re.compile(r"srun: error: \S+ tasks? (\d+)\S*: (.*)")
_SLURM_OUT_OF_MEMORY = re.compile(r"oom[-_]kill|Out Of Memory")


class Watch:
    """One attempt's running ranks. `slot` is its place among the runs that share a node."""

    def __init__(
        self, attempt: Attempt, spec: PlannedSpec, command: Sequence[str], manifest: Manifest, slot: int
    ) -> None:
        self.attempt, self.spec, self.slot = attempt, spec, slot
        # A failure that the ranks cannot report themselves, such as a kill or a hang.
        self.seen: Outcome | None = None
        self.is_stopping = False
        self._through_srun = command[0] == "srun"
        self._kill_at: float | None = None
        self._killed = self._has_failed = False
        self._progress: Progress = {}
        self._progress_at = time.monotonic()
        self._descendants: set[psutil.Process] = set()
        self._scancels: list[subprocess.Popen[bytes]] = []
        (roll_call := RollCall(attempt)).open()
        self._connection = ConnectionWatch(roll_call, spec, on_slurm=self._through_srun)
        self._processes = self._start(command, manifest)

    def _start(self, command: Sequence[str], manifest: Manifest) -> list[subprocess.Popen[bytes]]:
        placement = self.spec.placement
        env = {**manifest.env, ATTEMPT_VARIABLE: str(self.attempt.dir)}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        if self._through_srun:
            if placement.nodes > 1:
                # Unless the site's setup gives it, the ranks learn it from the first of them.
                del env["MASTER_ADDR"]
            env["MASTER_PORT"] = os.environ.get("MASTER_PORT") or env["MASTER_PORT"]
            with self.attempt.job_log.open("ab") as log:
                env = {**os.environ, **env, worker.LAUNCHER_VARIABLE: "slurm"}
                return [subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)]
        if manifest.width > 1 and placement.node:
            env |= gpu_slot_env(self.slot, placement.node.vendor)
        env[worker.LAUNCHER_VARIABLE] = "submitit"
        ranks = start_ranks(command, placement.ranks, env, self.attempt.job_log)
        if manifest.width > 1 and (share := len(cores := sorted(os.sched_getaffinity(0))) // manifest.width):
            os.sched_setaffinity(ranks[0].pid, cores[self.slot * share : (self.slot + 1) * share])
        return ranks

    def note(self, text: str) -> None:
        with contextlib.suppress(OSError), self.attempt.job_log.open("a", encoding="utf-8") as log:
            log.write(f"{time.strftime('%F %T')} {text}\n")

    @property
    def seconds_to_stop(self) -> float:
        """Twice the time that the ranks need to finish a step and stop, by their own measurements."""
        return 2 * (self._progress.get("stop_seconds", 0) + self._progress.get("step_seconds", 0))

    def stop(self, cause: str, *, tell_ranks: bool = True) -> None:
        """Ask the ranks to save and end. When Slurm ends the job, it tells them itself."""
        try:
            self.attempt.write("stop", cause)
        except OSError:
            # Without this record, a stop under a full quota would be taken for a failure.
            with contextlib.suppress(OSError):
                self.attempt.release_reserve()
                RollCall(self.attempt).close()
                self.attempt.write("stop", cause)
        self.is_stopping = True
        if tell_ranks:
            self._signal_ranks(QUIET_WARNING if cause == "time" else signal.SIGTERM)
        if cause == "cancelled":
            self._kill_in(_AFTER_CANCEL_SECONDS)

    def kill(self) -> None:
        self._killed = True
        self._track_descendants()
        # srun takes its tasks with it on SIGTERM, and would leave them behind on SIGKILL.
        self._signal(signal.SIGTERM if self._through_srun else signal.SIGKILL)

    def has_ended(self) -> bool:
        """Return whether all ranks have ended, and kill those that are overdue."""
        statuses = [process.poll() for process in self._processes]
        if any(statuses):
            self._on_failure(statuses)
        if None not in statuses:
            # Slurm may name this cause only once the whole step has ended.
            if any(statuses) and _SLURM_OUT_OF_MEMORY.search(self._srun_output()):
                fix = f"Raise resources.memory_gb. {OUT_OF_MEMORY_FIX}"
                self.seen = Outcome("error", f"out of memory on the host. {fix}")
            processes.send(self._descendants, signal.SIGKILL)
            for scancel in self._scancels:
                scancel.kill()
            return True
        if self._kill_at is not None and time.monotonic() >= self._kill_at and not self._killed:
            self.kill()
        return False

    def _on_failure(self, statuses: list[int | None]) -> None:
        if not self._has_failed and not self._killed:
            self._has_failed, self.seen = True, self.seen or self._explain_exit(statuses)
            # Ranks that were told to stop may still be saving, unless they have not got as far as a step.
            if not self.is_stopping or self.attempt.progress().get("phase", "starting") == "starting":
                self._kill_in(_AFTER_FAILURE_SECONDS if self._through_srun else 0)

    def check_health(self) -> None:
        """Look for a failed rank, a cancellation, a later submission or a hang. It is called about once a second."""
        self._track_descendants()
        if _SRUN_ENDING.search(self._srun_output()):
            # srun itself would give ranks that are stuck in a collective all of KillWait.
            self._on_failure([])
        if self.attempt.run.attempt(self.attempt.number + 1).dir.exists():
            self.seen = Outcome("cancelled", "a later submission took the run over")
            self.kill()
        if self.attempt.cancel_requested() and self.attempt.read("stop") != "cancelled":
            self.stop("cancelled")
        if (progress := self.attempt.progress()) != self._progress:
            self._progress, self._progress_at = progress, time.monotonic()
        if self.seen is None and (hang := self._connection.fault() or self._hang()):
            self.seen = hang
            self._signal(STACK_SIGNAL)
            processes.send(() if self._through_srun else scripts.still_training(self.attempt), STACK_SIGNAL)
            # A stopped process writes its stack only once it runs again, and is killed before it can go far.
            self._signal_ranks(signal.SIGCONT)
            self._kill_in(_FOR_STACKS_SECONDS)

    def _hang(self) -> Outcome | None:
        if not (limit := self._quiet_limit()) or time.monotonic() - self._progress_at <= limit:
            return None
        doing = self._progress.get("phase", "starting") or f"after step {self._progress.get('step')}"
        return Outcome("fault", f"it hung: nothing for {to_text(limit)} ({doing}); the logs have the stacks")

    def _quiet_limit(self) -> float | None:
        """Return the seconds without progress that count as a hang, or None if the action reports no progress."""
        recovery, phase = self.spec.recovery, self._progress.get("phase")
        if phase is None and self.attempt.read("imported"):
            return None
        if phase != "":
            return to_seconds(recovery.slow_phase_limit)
        return max(to_seconds(recovery.hang_after), _SLOW_STEP_FACTOR * self._progress.get("step_seconds", 0))

    def _explain_exit(self, statuses: list[int | None]) -> Outcome | None:
        """Return the outcome of the first rank that died without a report, if one did."""
        reported = {report.rank for report in self.attempt.reports()}
        if self._through_srun:
            log = self._srun_output()
            endings = [(int(rank), how) for rank, how in _SRUN_ENDING.findall(log)]
            if not endings:
                return Outcome("fault", f"srun failed: {(log.strip().splitlines() or ['no message'])[-1]}")
        else:
            endings = [(rank, _ending(status)) for rank, status in enumerate(statuses) if status]
        # A rank's peers end because it did, and those that can say so have reported.
        for rank, how in endings:
            if rank in reported or (reported and how == "Terminated"):
                continue
            if how.startswith("Exited"):
                return Outcome("error", f"{how.lower()} before it could report; the log may say why", rank)
            return Outcome("fault", f"its process died ({how})", rank)
        return None

    def _srun_output(self) -> str:
        return self.attempt.job_log.read_text(errors="replace") if self._through_srun else ""

    def _kill_in(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at or float("inf"), time.monotonic() + seconds)

    def _signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def _signal_ranks(self, number: signal.Signals) -> None:
        # srun passes few signals on, and answers SIGTERM by killing its tasks at once.
        if self._through_srun:
            self._scancels.append(this_job.signal_steps(number))
        else:
            self._signal(number)

    def _track_descendants(self) -> None:
        """Note the ranks' child processes, which could not be found once their rank is killed. Slurm tracks its own."""
        if not self._through_srun:
            self._descendants = {child for child in self._descendants if child.is_running()}
            running = (rank for rank in self._processes if rank.poll() is None)
            self._descendants.update(*(processes.descendants(rank.pid) for rank in running))


def _ending(status: int) -> str:
    """Describe an exit status as srun does."""
    return f"Exited with exit code {status}" if status > 0 else signal.strsignal(-status) or f"signal {-status}"
