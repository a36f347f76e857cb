"""What a submission tells its user: the plan, what was queued, and how it ended."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from batchyard.console.messages import as_text, command_line, counted, site_overrides
from batchyard.console.tables import print_table, terminal_width, wrapped
from batchyard.launch.control.headlines import result_line, result_rows
from batchyard.launch.control.ranking import default_metric
from batchyard.launch.control.submit import ClaimedJob
from batchyard.launch.control.tree import as_tree
from batchyard.launch.job.policy import max_requeues
from batchyard.launch.plan.estimate import Estimate
from batchyard.launch.plan.jobs import Job, follow_up_depths
from batchyard.launch.plan.planned import PlannedRun
from batchyard.launch.plan.submission import Submission
from batchyard.launch.snapshot import snapshot_of
from batchyard.launch.status import Status
from batchyard.runs.folder import Root, Run
from batchyard.spec.durations import to_rough_text, to_text
from batchyard.spec.storage import load_spec

_MOST_LISTED = 20
_USERS_ROOT = ContextVar[Root]("users_root")
# Prints a table of runs that have ended, and returns its rows.
Reporter = Callable[[Sequence[Status]], Iterable[dict[str, Any]]]


@contextlib.contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """Enter another folder, and go on suggesting commands that work where the user is."""
    token = _USERS_ROOT.set(Root.locate())
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        _USERS_ROOT.reset(token)


def _default_root() -> Root:
    return _USERS_ROOT.get(Root.locate())


def show_plan(submission: Submission, *, scripts: bool) -> None:
    for job in submission.jobs:
        print(f"Would run {counted(len(job.runs), 'run')} {_request(job)}:")
        _list(_rows(job.runs))
        if scripts and job.script and job is not submission.jobs[0]:
            _show_differences(submission.jobs[0].script, job.script)
        elif scripts and job.script:
            print(f"\n{job.script}")
    if len(submission.jobs) > 1 and any(run.after for run in submission.runs):
        print("In this order:")
        _list(_rows(submission.runs))
    _show_cost(submission.jobs)
    show_estimates(submission)


def _show_differences(first: str, script: str) -> None:
    """Print the lines in which a job's script differs from the first job's, but for the job's name."""
    before, after = (
        dict.fromkeys(line.strip() for line in text.splitlines() if not line.startswith("#SBATCH --job-name="))
        for text in (first, script)
    )
    added = [line for line in after if line not in before]
    replaced = {line.partition("=")[0] for line in added}
    gone = [f"without {line}" for line in before if line not in after and line.partition("=")[0] not in replaced]
    print("  Its script differs from the first in:" if added or gone else "  Its script is like the first.")
    print("".join(f"    {as_text(line)}\n" for line in added + gone))


def _request(job: Job) -> str:
    """Describe what a job asks for: its nodes, GPUs, time and queue."""
    placement = job.placement
    if job.spec.cluster.scheduler == "local":
        return "on this machine"
    gpus = placement.gpus_per_node
    each = counted(gpus, "GPU") if gpus else counted(placement.ranks_per_node, "rank")
    queue = ", ".join(filter(None, (placement.partition, placement.qos)))
    text = f"on {counted(placement.nodes, 'node')} × {each} for up to {to_text(60 * (placement.minutes or 0))}"
    text += f" ({queue})" if queue else ""
    if (chains := list(follow_up_depths(job.runs).values()).count(0)) > len(job.tasks) * job.width:
        text += f", {counted(len(job.tasks), 'job')} taking turns at {chains:,} points to stay within Slurm's limits"
    return text


def _rows(runs: Sequence[PlannedRun]) -> list[tuple[str, ...]]:
    """Return each run's name, id and swept values, as a tree where runs wait for each other."""
    by_id, rows = {run.id: run for run in runs}, []
    has_names = any(run.entry or run.spec.label for run in runs)
    for run_id, branch in as_tree({run.id: run.after for run in runs}).items():
        run = by_id[run_id]
        lead = (branch + (run.entry or run.spec.label or ""), run.id) if has_names else (branch + run.id,)
        rows.append((*lead, f"{run.point} {_best(run)}".strip()))
    return rows


def _best(run: PlannedRun) -> str:
    return f"(after the best of {len(run.choice.specs):,} by {run.choice.metric})" if run.choice else ""


def _list(rows: Sequence[tuple[str, ...]]) -> None:
    print_table(rows[:_MOST_LISTED], indent="  ")
    if len(rows) > _MOST_LISTED:
        print(f"  and {len(rows) - _MOST_LISTED:,} more")


def _show_cost(jobs: Sequence[Job]) -> None:
    for unit in dict.fromkeys(job.spec.cluster.billing.unit for job in jobs if job.script):
        billed = [job for job in jobs if job.spec.cluster.billing.unit == unit]
        once, most = sum(job.cost for job in billed), sum(job.cost_with_requeues for job in billed)
        requeues = f", or {_amount(most)} if every run used its {max_requeues(billed[0].spec)} requeues" * (most > once)
        print(f"Cost: at most {_amount(once)} {unit}{requeues}.")


def show_estimates(submission: Submission) -> None:
    """Print the expected time and cost of each job's runs, and say which runs no earlier run is like."""
    unknown, timed = [], [run for job in submission.jobs for run in job.runs if run.spec.action.timing]
    groups: dict[tuple[int, str | None], list[Estimate]] = {}
    for number, job in enumerate(submission.jobs):
        for run in job.runs:
            if estimate := submission.estimates.get(run.id):
                groups.setdefault((number, run.entry or run.id.rpartition("-")[0]), []).append(estimate)
            elif run.spec.action.timing and not run.spec.rehearse:
                unknown.append(run)
    for (number, label), own in groups.items():
        job, longest = submission.jobs[number], max(own, key=lambda estimate: estimate.seconds)
        times = dict.fromkeys(to_rough_text(pick(one.seconds for one in own)) for pick in (min, max))
        subject = f"Time of {label}" if len(own) < len(timed) else "Time"
        each, in_all = (" a run", " in all") if len(own) > 1 else ("", "")
        text, advice = f"{subject}: about {' to '.join(times)}{each}", ""
        if job.script:
            cost = float(f"{sum(estimate.cost for estimate in own):.2g}")
            text += f" and {_amount(cost)} {job.spec.cluster.billing.unit}{in_all}"
            advice = f" resources.time={longest.time} would suit."
        text += f", going by {longest.based_on}.{advice}"
        print(wrapped(as_text(text), terminal_width()))
    if unknown:
        which = f" for {counted(len(unknown), 'run')}" * (len(unknown) < len(timed))
        fix = " rehearse=true measures it." * any(run.spec.action.trains for run in unknown)
        text = f"Time: not known{which}, as no run of the same model, layout and settings has completed here.{fix}"
        print(wrapped(text, terminal_width()))


def _amount(cost: float) -> str:
    return f"{cost:,.2f}".rstrip("0").rstrip(".")


def show_skipped(submission: Submission) -> None:
    if not (skipped := submission.skipped):
        return
    rows, other_code = [], False
    # A run's snapshot also holds the code of those that shared its job.
    shared = frozenset(run.spec.action.code for run in submission.runs)
    for run in skipped:
        status = submission.earlier.get(run.id)
        lead = (run.entry or run.spec.label or run.run.name() or "", run.id, run.point)
        if status is None or not (status.is_active or status.state == "completed"):
            first = next((one for one in run.after if not run.run.root.run(one).is_completed()), run.after[0])
            rows.append((*lead, f"submit again once {first} has completed"))
            continue
        rows.append((*lead, f"already {status.state}"))
        claim = run.run.latest_claim()
        today = (
            snapshot_of(code, Path(run.spec.root)).dir.name for code in (frozenset([run.spec.action.code]), shared)
        )
        other_code |= bool(claim and claim["code"] not in today)
    print(f"Skipping {counted(len(rows), 'run')}:")
    _list(rows)
    print("The code has changed since. " * other_code + "To run anew beside an earlier run, add fresh=true.")


def show_taken(submission: Submission, claimed: int) -> None:
    """Say how many runs another shell submitted first."""
    if taken := sum(len(job.runs) for job in submission.jobs) - claimed:
        print(f"Skipping {counted(taken, 'run')} that another shell has just submitted.")


def _claimed_rows(jobs: Sequence[ClaimedJob]) -> list[tuple[str, ...]]:
    claimed = {attempt.run.id for job in jobs for task in job.attempts for attempt in task}
    return _rows([run for job in jobs for run in job.job.runs if run.id in claimed])


def show_started(jobs: Sequence[ClaimedJob], handle: str, *, waits: bool) -> None:
    rows = _claimed_rows(jobs)
    print(f"{'Running' if waits else 'Started in the background:'} {handle}", flush=True)
    if len(rows) > 1:
        _list(rows)
    if not waits:
        print(f"Follow it with: {_hint('status', handle, jobs[0].job.runs[0].run.root)}")


def show_queued(submission: Submission, jobs: Sequence[ClaimedJob], job_ids: Sequence[str | None], handle: str) -> None:
    print(f"Submitted {handle}")
    for job, job_id in zip(jobs, job_ids, strict=True):
        title = f"Job {job_id}" if job_id else "Once that has ended and the queue has room"
        print(f"{title}: {counted(len(rows := _claimed_rows([job])), 'run')} {_request(job.job)}")
        if handle not in rows[0]:
            _list(rows)
    _show_cost([job.job for job in jobs])
    show_estimates(submission)
    print(f"Follow it with: {_hint('status', handle, jobs[0].job.runs[0].run.root)}", flush=True)


def _hint(command: str, handle: str, root: Root, *more: str) -> str:
    """Return a command about `handle` for the user to paste, with the site and the root where they are needed."""
    where = site_overrides() + ([] if root == _default_root() else ["--root", str(root.dir)])
    return command_line(command, *filter(None, [handle]), *more, *where)


def show_ends(final: Sequence[Status], handle: str, report: Reporter | None = None) -> None:
    """Print how the runs ended, and the commands that may follow."""
    rows: Iterable[dict[str, Any]] = ()
    if report and (len(final) > 1 or "sets" in final[0].run.metrics()):
        rows = report(final)
        print(f"\nFor a page with plots: {_hint('report', handle, final[0].run.root, '--html', 'report.html')}")
    elif len(final) > 1:
        print_table((it.name, it.id, it.point, it.state, it.reason or result_line(it.run.metrics())) for it in final)
    elif final[0].state == "completed":
        _show_result(final[0].run)
    else:
        print(as_text(f"\n{final[0].id} {final[0].state}: {final[0].reason}"))
    if len(final) > 1 and handle and site_overrides() and any(status.state == "completed" for status in final):
        best = ["--best", metric] if (metric := default_metric(rows)) else []
        print(f"Bring {'the best' if best else 'them'} home with: {_hint('fetch', handle, final[0].run.root, *best)}")
    if unfinished := [status for status in final if status.state != "completed"]:
        root = unfinished[0].run.root
        if failed := next((status for status in unfinished if status.state == "failed"), None):
            print(f"See the log with: {_hint('logs', failed.id, root)}")
        print(f"Go on with: {_hint('resume', handle or unfinished[0].id, root)}")


def _show_result(run: Run) -> None:
    rows = result_rows(run.metrics())
    rows.append(("Run folder", str(run.dir.relative_to(Path.cwd()) if run.dir.is_relative_to(Path.cwd()) else run.dir)))
    spec = load_spec(run.spec_file)
    if spec.rehearse:
        rows.append(("Next", "Submit without rehearse=true for the real run."))
    elif run.model_dir.is_dir() and spec.data.task == "translation":
        overrides = ["experiment=mt-eval", f"model.name={run.id}", *site_overrides()]
        overrides += [] if run.root == _default_root() else [f"root={run.root.dir}"]
        # Held-out preference pairs often have no reference.
        overrides += [] if spec.data.validation and not spec.data.preferences else ["data.path=TEST_SET"]
        rows.append(("Evaluate with", command_line(*overrides)))
    if site_overrides() and not spec.rehearse:
        rows.append(("Bring it home with", _hint("fetch", run.id, run.root)))
    print(f"\n{run.id} completed")
    print_table(rows, indent="  ")
