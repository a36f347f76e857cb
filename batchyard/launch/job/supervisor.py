"""A job's first process, which starts the runs, retries them after faults, and requeues the job if work is left.

It is the only process in a job that calls Slurm.
"""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchyard.hpc_tech import secrets
from batchyard.launch.choice import settle_choice
from batchyard.launch.job import bad_nodes, mail, policy
from batchyard.launch.job.deferred import queue_next_job
from batchyard.launch.job.dependencies import dependencies_of, move_waiting_jobs
from batchyard.launch.job.manifest import Manifest
from batchyard.launch.job.records import record_start
from batchyard.launch.job.task_runs import TaskRuns
from batchyard.launch.job.watch import Watch
from batchyard.runs.folder import Attempt, Run
from batchyard.runs.outcome import Outcome, first_cause
from batchyard.slurm import commands, executor, this_job
from batchyard.spec.errors import Refused
from batchyard.spec.memo import remembering
from batchyard.spec.storage import load_spec

_POLL_SECONDS = 0.05
# A lost node or a preemption may end srun just before this process is signalled, so it waits before it judges.
_BEFORE_VERDICT_SECONDS = 2
_CAUSES = {"running": "signal", "timeout": "time"}


@commands.waiting_out_outages()
@remembering()
def main(arguments: list[str]) -> int:
    """Supervise the job. `arguments` is the command that starts the ranks, after `--local` outside Slurm."""
    if arguments[0] == "--local":
        return Supervisor(Path.cwd(), arguments[1:], on_slurm=False).run()
    return Supervisor(Path(os.environ["SLURM_SUBMIT_DIR"]), arguments, on_slurm=True).run()


@contextlib.contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Block SIGTERM, which may be yet to reach this node and must not kill the Slurm commands started meanwhile."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Supervisor:
    def __init__(self, folder: Path, command: Sequence[str], *, on_slurm: bool) -> None:
        self.signals: list[int] = []
        for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, frame: self.signals.append(number))
        self.folder, self.command, self.on_slurm = folder, command, on_slurm
        self.manifest = Manifest.read(folder)
        self.sealed = secrets.unseal(folder)
        # The job's script has exported the others: bash cannot set a name such as api-key.
        self.manifest.env.update({name: value for name, value in self.sealed.items() if not name.isidentifier()})
        if self.sealed:
            # A rank that logged its environment would put the key beside the sealed text.
            self.manifest.env[secrets.KEY_VARIABLE] = ""
        self.task = TaskRuns(folder, self.manifest.lanes[this_job.array_index() if on_slurm else 0])
        self.watches: list[Watch] = []
        # Why the job is ending: a key of policy.STOP_REASONS.
        self.cause: str | None = None
        # Whether Slurm is ending the job, whether the runs that are left need no new job, and whether any has failed.
        self.is_terminated = self.has_successor = self.has_failures = False
        left = this_job.seconds_left() if on_slurm else None
        self.ends_at = math.inf if left is None else time.monotonic() + left
        try:
            os.chdir(self.manifest.cwd)
        except OSError as error:
            print(f"The ranks start in the job's folder, as this node cannot enter the user's: {error}")

    def run(self) -> int:
        if self.manifest.mails:
            mail.turn_off()
        while self._run_round() and not self.on_slurm and not self.cause:
            pass
        if self.on_slurm:
            self._continue_in_another_job()
        if self.cause == "cancelled":
            for attempt in self.task.unfinished():
                attempt.end(Outcome("cancelled", policy.STOP_REASONS["cancelled"]))
        with _sigterm_blocked():
            if self.manifest.next_job:
                queue_next_job(self.folder, self._hidden_variables())
            if self.manifest.mails:
                mail.send_if_all_is_over(self.folder)
        return int(self.has_failures)

    def _run_round(self) -> bool:
        """Run as many runs as fit side by side, and their follow-ups. Returns whether there were any."""
        self._handle_signals()
        for attempt in self.task.unfinished():
            if self.task.is_ready(attempt.run):
                self._start(attempt.run, slot=len(self.watches))
            if len(self.watches) == self.manifest.width:
                break
        started, looked_at = bool(self.watches), 0.0
        while self.watches:
            time.sleep(_POLL_SECONDS)
            self._handle_signals()
            if time.monotonic() - looked_at >= 1:
                looked_at = time.monotonic()
                self._check_all()
            for watch in [watch for watch in self.watches if watch.has_ended()]:
                self._finish(watch)
        return started

    def _start(self, run: Run, slot: int) -> None:
        attempt = None if self.cause else self.task.open_attempt(run)
        if attempt is None:
            return
        try:
            spec = settle_choice(attempt)
        except Refused as refusal:
            attempt.end(Outcome("error", str(refusal)))
            self.has_failures = True
            return
        if attempt.has_started():
            # An earlier job may have been killed before it could write down its end.
            outcome = attempt.outcome() or policy.conclude(attempt, spec)
            attempt = self.task.next_attempt(attempt) if outcome.goes_on else None
            if attempt is None:
                self.has_failures |= outcome.kind != "done"
                return
        if self.on_slurm and (nodes := bad_nodes.to_leave(self.folder)) and policy.may_leave(attempt, spec):
            print(f"Leaving {', '.join(nodes)}, where ranks keep failing; a follow-on job goes on.")
            self._stop_all("bad_node")
            return
        if self.on_slurm:
            attempt.write("job", {"id": this_job.job_id()})
        record_start(attempt, spec, self.manifest.versions, self.manifest.width)
        self.watches.append(Watch(attempt, spec, self.command, self.manifest, slot))

    def _finish(self, watch: Watch) -> None:
        """Record how an attempt ended, and then start its retry or its follow-up."""
        attempt = watch.attempt
        cause = first_cause(attempt.reports())
        kind = (cause if cause and cause.kind == "error" else watch.seen or cause or Outcome("done")).kind
        if self.on_slurm and not self.cause and (kind == "fault" or watch.seen):
            time.sleep(_BEFORE_VERDICT_SECONDS)
            # This call waits out an outage. srun needs the controller, so one would use up every retry.
            this_job.seconds_left()
        if not self.cause and not watch.is_stopping and kind == "stopped":
            # Only the ranks were signalled, as in the grace time before preemption.
            self.signals.append(signal.SIGTERM)
        self._handle_signals()
        self.watches.remove(watch)
        try:
            outcome = policy.conclude(attempt, watch.spec, watch.seen)
        except OSError as error:
            print(f"The end of {attempt.run.id} could not be written down: {error}")
            self.has_failures, self.has_successor, self.cause = True, True, "user"
            return
        if outcome.kind != "done":
            watch.note(outcome.describe() + ("; it will go on." if outcome.goes_on else "."))
        self.has_failures |= outcome.kind != "done" and not outcome.goes_on
        if outcome.kind == "fault":
            if outcome.node:
                bad_nodes.exclude_for_pending_jobs(self.folder)
            self._start(attempt.run, watch.slot)
        running = [other.attempt.run for other in self.watches]
        if not outcome.goes_on and (follow_up := self.task.next_follow_up(attempt.run, running)):
            self._start(follow_up, watch.slot)

    def _check_all(self) -> None:
        for watch in self.watches:
            watch.check_health()
            margin = watch.seconds_to_stop + policy.warning_seconds(watch.spec) / 2
            if not self.cause and time.monotonic() + margin >= self.ends_at and self._is_time_really_up(margin):
                self._stop_all("time")

    def _is_time_really_up(self, margin: float) -> bool:
        """Ask Slurm whether the time limit is within `margin`, since an administrator may have extended the job."""
        left = this_job.seconds_left(at_once=True)
        self.ends_at = self.ends_at if left is None else time.monotonic() + left
        return time.monotonic() + margin >= self.ends_at

    def _handle_signals(self) -> None:
        while self.signals:
            number = self.signals.pop(0)
            if not self.on_slurm:
                for watch in self.watches if self.cause and number == signal.SIGINT else ():
                    watch.kill()
                self._stop_all("user")
            elif number == signal.SIGUSR2 and not self.cause:
                self._stop_all("time")
            elif number != signal.SIGUSR2 and not self.is_terminated:
                self._on_termination()

    @_sigterm_blocked()
    def _on_termination(self) -> None:
        """Find out why the job got SIGTERM, and submit a follow-on job if need be, before Slurm kills this process."""
        self._stop_all(self.cause or "signal", tell_ranks=False)
        fate = this_job.fate()
        self._stop_all(_CAUSES.get(fate, fate), tell_ranks=fate == "running")
        self.is_terminated, self.has_successor = fate != "running", self.has_successor or fate == "requeued"
        if fate in ("timeout", "preempted", "node_fail"):
            # Past its time limit, a run that saves nothing would only start over.
            doomed = [watch.attempt.run for watch in self.watches if fate == "timeout" and not watch.attempt.progress()]
            doomed = self.task.with_dependents(doomed)
            if any(attempt.run not in doomed for attempt in self.task.unfinished()):
                self._submit_follow_on()

    def _stop_all(self, cause: str, *, tell_ranks: bool = True) -> None:
        self.cause = cause
        for watch in self.watches:
            watch.stop(cause, tell_ranks=tell_ranks)

    def _continue_in_another_job(self) -> None:
        """Requeue the job, or submit a follow-on job, if any of its runs is unfinished."""
        self.task.refresh_awaited()
        unfinished = list(self.task.unfinished())
        # Slurm would requeue even a job that has just been cancelled.
        self._handle_signals()
        if not unfinished or self.has_successor or self.cause == "cancelled" or self._drop_if_chains_are_forbidden():
            return
        # A requeued job can be given neither a dependency nor more nodes to exclude, so those take a new job.
        may_start = self._is_any_ready(unfinished)
        may_requeue = may_start and not self.is_terminated and not bad_nodes.of_submission(self.folder)
        if not (may_requeue and load_spec(unfinished[0].run.spec_file).cluster.requeue and self._requeue()):
            self._submit_follow_on()

    @_sigterm_blocked()
    def _requeue(self) -> bool:
        """Ask Slurm to run this job again. Returns False if a follow-on job is needed instead."""
        # Asking first waits out an outage, after which Slurm may end the job for its time limit.
        if (fate := this_job.fate()) == "running":
            try:
                commands.call("scontrol", "requeue", this_job.job_id(), once=True)
                return True
            except commands.SlurmError as error:
                print(f"Slurm did not confirm the requeue: {error}")
                # A call that timed out may still have taken effect.
                fate = this_job.fate()
        if fate == "cancelled":
            self.cause = fate
        return fate in ("requeued", "cancelled")

    def _drop_if_chains_are_forbidden(self) -> bool:
        """If the queue forbids chains of jobs, stop the runs that are still waiting, and return True."""
        attempts, running = list(self.task.unfinished()), [watch.attempt for watch in self.watches]
        queue = load_spec(attempts[0].run.spec_file).placement.queue if attempts else None
        if queue is None or queue.chaining:
            return False
        for attempt in attempts:
            if attempt not in running:
                attempt.end(Outcome("stopped", "its job ended, and this queue forbids chains of jobs"))
        self.has_failures = True
        return True

    @_sigterm_blocked()
    def _submit_follow_on(self) -> None:
        self.has_successor = True
        if self._drop_if_chains_are_forbidden():
            return
        index, in_array = this_job.array_index(), "SLURM_ARRAY_TASK_ID" in os.environ
        attempts, terms = list(self.task.unfinished()), [f"afterany:{this_job.job_id()}"]
        try:
            if attempts and not self._is_any_ready(attempts):
                terms += self._awaited_jobs(attempts)
            options = [*executor.waiting_for(terms), *([f"--array={index}"] if in_array else [])]
            options += bad_nodes.sbatch_options(self.folder)
            job_id = executor.submit(self.folder, *options, variables=self._hidden_variables(), task=index)
            job_id += f"_{index}" if in_array else ""
        except commands.SlurmError as error:
            self.has_failures = True
            for attempt in attempts:
                attempt.end(Outcome("stopped", f"its job ended, and Slurm refused a follow-on job: {error}"))
            return
        for attempt in attempts:
            attempt.write("next_job" if attempt.has_started() else "job", {"id": job_id})
        try:
            move_waiting_jobs(self.task.root, this_job.job_id(), self.task.runs)
        except commands.SlurmError as error:
            print(f"The jobs that wait for this one were not told of its follow-on: {error}")

    def _is_any_ready(self, attempts: Sequence[Attempt]) -> bool:
        return any(self.task.is_ready(attempt.run) for attempt in attempts)

    def _awaited_jobs(self, attempts: Sequence[Attempt]) -> list[str]:
        """Return a follow-on job's dependencies, when this job has started before its runs are ready."""
        (terms,) = dependencies_of([[attempt.run for attempt in attempts]])
        if not terms and not self._is_any_ready(attempts):
            raise commands.SlurmError("the runs that it waits for have no job")
        return terms

    def _hidden_variables(self) -> dict[str, str | None]:
        """Return the secrets to hide from sbatch, as Slurm would save them. The next job unseals or makes its own."""
        return dict.fromkeys(secrets.withheld(self.sealed))
