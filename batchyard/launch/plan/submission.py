"""Decide what a submission will do: which runs to skip, which jobs to queue, and whether it may go ahead."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from batchyard.launch import lost_files
from batchyard.launch.compose.overrides import within_run
from batchyard.launch.plan.checks import check_runs, check_skipped_names, not_overruled
from batchyard.launch.plan.estimate import Estimate, estimates_of
from batchyard.launch.plan.job_checks import check_totals, check_with_slurm, is_on_site
from batchyard.launch.plan.jobs import Job, lay_out, sample_jobs
from batchyard.launch.plan.planned import Plan, PlannedRun
from batchyard.launch.plan.shared_root import check_shared_root
from batchyard.launch.status import Status, statuses
from batchyard.slurm.commands import waiting_out_outages
from batchyard.spec.errors import Problem, Refused, has_error

# These look at this machine, which in a dry run may not be the site.
_ONLY_THE_SITE_KNOWS = {
    "offline": "Whether the model is in the site's cache",
    "packages": "Whether the site's Python has the packages",
    "software": "Whether the site has the modules, the environment and the image",
    "command": "Whether the site has the line's programs and scripts",
    "root": "Whether the root is writable there",
    "disk-space": "Whether the root has enough disk space there",
}


@dataclass(frozen=True)
class Submission:
    runs: list[PlannedRun]
    jobs: list[Job]
    # The status of each run that exists already, by id.
    earlier: dict[str, Status]
    notes: list[Problem]
    on_site: bool
    name: str | None = None
    resumes: bool = False

    @functools.cached_property
    def estimates(self) -> dict[str, Estimate]:
        """The expected time and cost of the runs to start, by id, where an earlier run tells them."""
        return estimates_of(self.jobs)

    @property
    def skipped(self) -> list[PlannedRun]:
        queued = {run.id for job in self.jobs for run in job.runs}
        return [run for run in self.runs if run.id not in queued]


def checked_submission(plan: Plan, overruled: Sequence[str] = ()) -> Submission:
    """Check a plan and group its runs into jobs. Raises `Refused` with all problems, if any of them is an error."""
    is_dry = all(run.spec.dry_run for run in plan.runs) or has_error(plan.problems)
    with contextlib.nullcontext() if is_dry else waiting_out_outages():
        return _checked(plan, overruled)


def _checked(plan: Plan, overruled: Sequence[str]) -> Submission:
    if not has_error(plan.problems):
        _restore_specs(plan.runs)
    problems = [*plan.problems, *not_overruled(check_runs(plan.runs + plan.repeats), overruled)]
    if not plan.runs:
        raise Refused(*problems)
    problems += check_skipped_names([run.spec for run in plan.runs])
    spec = plan.runs[0].spec
    on_site = is_on_site(spec)
    remote = spec.dry_run and spec.cluster.scheduler == "slurm" and not on_site

    earlier = {status.id: status for status in statuses([run.run for run in plan.runs if run.run.dir.exists()])}
    if doubtful := next((status for status in earlier.values() if status.doubtful), None):
        fix = "Try again when Slurm answers, so that it does not run twice."
        problems.append(Problem("", None, f"{doubtful.id} may still be queued ({doubtful.reason})", fix))
    to_run = _runs_to_start(plan.runs, earlier)

    jobs: list[Job] = []
    try:
        jobs = lay_out(to_run, ask_slurm=on_site)
    except Refused as refusal:
        problems += refusal.problems
    if jobs:
        # Slurm would only repeat, less clearly, what is already known to be wrong with the request.
        of_request = (found for found in problems if within_run(found.key).startswith(("cluster", "resources")))
        request_is_sound = not has_error(of_request)
        repeats = sample_jobs(plan.repeats)
        late = [*check_totals(jobs), *(check_with_slurm(jobs + repeats, on_site) if request_is_sound else ())]
        late += dict.fromkeys(found for job in jobs for found in check_shared_root(job.spec, on_site))
        problems += not_overruled(late, spec.skip_checks)
    if remote:
        problems = [_as_unchecked(problem) for problem in problems]
    problems = [problem for problem in problems if problem.level != "unchecked" or spec.dry_run]
    if has_error(problems):
        raise Refused(*(problem for problem in problems if problem.level != "note"))
    return Submission(plan.runs, jobs, earlier, problems, on_site, plan.name, plan.resumes)


def _runs_to_start(runs: Sequence[PlannedRun], earlier: Mapping[str, Status]) -> list[PlannedRun]:
    """Return the runs to queue: not those completed or under way, nor those that Slurm could not make wait."""
    chosen, blocking = [], set[str]()
    for run in runs:
        status, cluster = earlier.get(run.id), run.spec.cluster
        if status and status.is_active:
            is_in_queue = status.job_id and not status.job_id.startswith("local") and cluster.scheduler == "slurm"
            if not is_in_queue or status.slurm_cluster != cluster.slurm_cluster:
                blocking.add(run.id)
        elif status and status.state == "completed":
            continue
        elif blocking.isdisjoint(run.after):
            chosen.append(run)
        else:
            blocking.add(run.id)
    return chosen


def _restore_specs(runs: Sequence[PlannedRun]) -> None:
    """Write the lost spec.yaml of each completed run again. Nothing else would, and its follow-up's checks read it."""
    for run in runs:
        if not run.spec.dry_run and run.run.is_completed() and lost_files.restore_spec(run.run, run.spec):
            print(f"Wrote the lost spec.yaml of {run.id} again.")


def _as_unchecked(problem: Problem) -> Problem:
    if question := _ONLY_THE_SITE_KNOWS.get(problem.check):
        return dataclasses.replace(problem, key="", value=None, reason=question, fix="", level="unchecked")
    return problem
