"""`batchyard KEY=VALUE...` as one of the ranks that torchrun, deepspeed, mpiexec or srun started."""

from pathlib import Path

from batchyard.console.messages import print_problems
from batchyard.launch.control import submit, summary
from batchyard.launch.job.foreground import Launcher, run_here
from batchyard.launch.job.worker import exit_now
from batchyard.launch.plan.planned import Plan
from batchyard.launch.plan.planner import Planner
from batchyard.launch.plan.submission import checked_submission
from batchyard.launch.status import statuses
from batchyard.runs.folder import Attempt
from batchyard.spec.errors import Problem, Refused

_NOTHING_TO_DO = "-"


def join(overrides: list[str]) -> int | None:
    """Run as one rank of an outside launcher, and return the exit status.

    Return None if this process is no such rank, or if it is rank 0 and only has a job to submit or a plan to show.
    """
    launcher = Launcher.detect()
    if launcher is None:
        return None
    plan = Planner().plan([*launcher.overrides(), *overrides])
    if plan.runs and (plan.runs[0].spec.cluster.scheduler != "local" or plan.runs[0].spec.dry_run):
        return None if launcher.rank.index == 0 else 0
    answer = launcher.decided_by_first(lambda: _claim(plan, launcher))
    if answer in ("", _NOTHING_TO_DO):
        # On a refusal rank 0 alone fails, so that the launcher does not kill it before it has said why.
        return 0
    attempt = Attempt(Path(answer))
    outcome = run_here(attempt, launcher.rank)
    if launcher.rank.index == 0:
        summary.show_ends(statuses([attempt.run]), attempt.run.id)
    if outcome.kind != "done":
        exit_now(int(outcome.kind != "stopped" or launcher.rank.index == 0))
    return 0


def _claim(plan: Plan, launcher: Launcher) -> str:
    """Claim the run, on rank 0, and return its attempt's folder, or `_NOTHING_TO_DO` if it is skipped."""
    if len(plan.runs) > 1:
        raise Refused(Problem("", None, "Another launcher's ranks can run one point, not a sweep", "Leave it out."))
    if plan.runs and (ranks := plan.runs[0].spec.placement.ranks) != launcher.rank.world_size:
        reason = f"asks for {ranks} ranks, and the launcher started {launcher.rank.world_size}"
        raise Refused(Problem("resources", None, reason, "Leave the number of ranks to the launcher."))
    submission = checked_submission(plan, overruled=["local-nodes"])
    print_problems(submission.notes)
    summary.show_skipped(submission)
    jobs = submit.claim(submission)[1] if submission.jobs else []
    if not jobs:
        return _NOTHING_TO_DO
    attempt = jobs[0].attempts[0][0]
    jobs[0].record_process()
    print(f"Running {attempt.run.id} on {launcher.rank.world_size} ranks", flush=True)
    return str(attempt.dir)
