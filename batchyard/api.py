"""Plan, submit and read runs from Python, with the overrides of the command line."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchyard.launch.control.carry_out import carry_out, show_notes
from batchyard.launch.control.select import select_runs
from batchyard.launch.plan.planner import Planner
from batchyard.launch.plan.submission import Submission, checked_submission
from batchyard.launch.status import Status, statuses
from batchyard.runs import files
from batchyard.runs.folder import Root, Run
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.memo import remembering
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec


@dataclass(frozen=True)
class Cost:
    """The most that a run can cost: with its whole time limit, and with all its requeues as well."""

    amount: float
    unit: str
    with_requeues: float


@dataclass(frozen=True)
class RunPlan:
    """What submitting would do with one run. One that is done or queued is skipped, and has no cost and no script."""

    id: str
    qos: str | None
    partition: str | None
    nodes: int
    cost: Cost
    script: str | None = field(repr=False)
    point: str
    skipped: bool
    spec: PlannedSpec = field(repr=False)
    name: str | None = None
    # The ids of the runs that it waits for.
    after: list[str] = field(default_factory=list)
    # The expected `seconds` and `cost`, a `time` limit to suit, and the earlier run that they are `based_on`, or None.
    estimate: dict[str, Any] | None = None


@dataclass(frozen=True)
class RunInfo:
    """A run and its state when it was found. Its spec, metrics and history are read anew at each access."""

    id: str
    state: str
    job_id: str | None
    dir: Path
    step: int | None
    reason: str | None
    point: str
    name: str | None = None
    after: list[str] = field(default_factory=list, hash=False)

    @property
    def spec(self) -> PlannedSpec:
        return load_spec(Run(self.dir).spec_file)

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics in `result.json`, which are empty until the run has completed."""
        return Run(self.dir).metrics()

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`."""
        return files.read_json_lines(Run(self.dir).metrics_file)


@remembering()
def plan(*words: str) -> list[RunPlan]:
    """Check these `KEY=VALUE` overrides as a dry run does, and return each run's plan. Raises `Refused`."""
    submission = _submission_of([*words, "dry_run=true"])
    show_notes(submission)
    return plans_of(submission)


@remembering()
def submit(*words: str) -> list[RunInfo]:
    """Run or queue these `KEY=VALUE` overrides, and return the runs, including any that failed.

    No run starts in the calling process. Raises `Refused` if the checks find an error.
    """
    submission = _submission_of(words)
    if submission.runs[0].spec.dry_run:
        raise Refused(Problem("dry_run", "true", "would submit nothing", "Call batchyard.plan instead."))
    final = carry_out(submission, may_run_here=False)
    return _described(final or statuses([run.run for run in submission.runs]))


@remembering()
def find_runs(name: str | None = None, *, root: str | os.PathLike[str] | None = None) -> list[RunInfo]:
    """Find runs by a name, an id, a sweep's id or a job id, or else all, oldest first. Raises `Refused`."""
    found = statuses(select_runs(Root.locate(None if root is None else os.fspath(root)), name))
    return _described(sorted(found, key=lambda status: status.submitted))


def plans_of(submission: Submission) -> list[RunPlan]:
    """Return the plan of each run of a submission. Runs that share a job share its cost."""
    jobs = {run.id: job for job in submission.jobs for run in job.runs}
    plans = []
    for run in submission.runs:
        job, where = jobs.get(run.id), run.spec.placement
        amount, most = (job.cost / len(job.runs), job.cost_with_requeues / len(job.runs)) if job else (0, 0)
        cost = Cost(round(amount, 6), run.spec.cluster.billing.unit, round(most, 6))
        script = (job.script or None) if job else None
        placed, links = (where.qos, where.partition, where.nodes), (run.spec.label, list(run.after))
        estimate = vars(found) if (found := submission.estimates.get(run.id)) else None
        plans.append(RunPlan(run.id, *placed, cost, script, run.point, not job, run.spec, *links, estimate))
    return plans


def _submission_of(words: Sequence[str]) -> Submission:
    if odd := [word for word in words if not isinstance(word, str)]:
        raise TypeError(f"Give each KEY=VALUE override as a str argument of its own, not {odd[0]!r}")
    planned = Planner().plan(words)
    for cluster in (run.spec.cluster for run in planned.runs):
        if cluster.host and cluster.scheduler != "local":
            fix = "Use the command with --json, or call this on the site with cluster.host=null."
            raise Refused(Problem("cluster.host", cluster.host, "the Python interface does not go through ssh", fix))
    return checked_submission(planned)


def _described(found: Sequence[Status]) -> list[RunInfo]:
    return [
        RunInfo(it.id, it.state, it.job_id, it.run.dir, it.step, it.reason, it.point, it.name, list(it.after))
        for it in found
    ]
