"""`batchyard KEY=VALUE...`: run or submit."""

import argparse
import contextlib
import json
import signal
import sys
from typing import Any

from batchyard.cli import summary
from batchyard.console.messages import print_problems
from batchyard.hpc_tech.ranks import LAUNCHERS, Rank
from batchyard.launch.control import submit
from batchyard.launch.control.status import Status, statuses
from batchyard.launch.plan.planner import Plan, Planner
from batchyard.launch.plan.submission import Submission, prepare
from batchyard.runs import processes
from batchyard.runs.folder import Attempt
from batchyard.spec.errors import Problem, Refused


def launch(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="batchyard", add_help=False, allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("-sc", "--shell-completion", action="store_true")
    parser.add_argument("--root")
    # Accepted and not needed: Hydra's, and the one that the deepspeed launcher adds.
    parser.add_argument("-m", "--multirun", "--resolve", action="store_true")
    parser.add_argument("--local_rank", "--local-rank")
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        fix = "Settings are written KEY=VALUE, without dashes; see --help."
        raise Refused(Problem("", None, f"No such option: {unknown[0]}", fix))
    words = options.words + ([f"root={options.root}"] if options.root else [])

    if options.help or options.shell_completion or not arguments:
        from batchyard.cli import help_text

        return help_text.complete(words) if options.shell_completion else help_text.show(words)
    if options.cfg:
        return summary.show_specs(Planner().plan(words), as_json=options.json)
    if any(map(Rank.from_launcher, LAUNCHERS)):
        from batchyard.cli.joined import join

        if (status := join(words)) is not None:
            return status
    return carry_out(Planner().plan(words), as_json=options.json)


def carry_out(plan: Plan, *, as_json: bool) -> int:
    submission = prepare(plan)
    print_problems(submission.notes)
    spec, output = submission.runs[0].spec, sys.stdout
    data: Any
    with contextlib.redirect_stdout(sys.stderr if as_json else output):
        if spec.dry_run:
            data, status = summary.show_plan(submission, scripts=not as_json), 0
        else:
            final, status = _submit(submission)
            data = (
                [entry.as_json() for entry in final or statuses([run.run for run in submission.runs])]
                if as_json
                else None
            )
    if as_json:
        print(json.dumps(data, ensure_ascii=False, indent=2), file=output)
    return status


def _submit(submission: Submission) -> tuple[list[Status] | None, int]:
    """The final states if it waited, and the exit status."""
    spec = submission.runs[0].spec
    is_local = spec.cluster.scheduler == "local"
    waits = is_local if spec.wait is None else spec.wait
    summary.show_skipped(submission)
    sweep_id, jobs = submit.claim(submission) if submission.jobs else ("", [])
    attempts = [attempt for job in jobs for lane in job.attempts for attempt in lane]
    handle = submission.runs[0].id if len(submission.runs) == 1 else sweep_id
    summary.show_taken(submission, len(attempts))

    supervisor = None
    if is_local and waits and len(attempts) == 1 and jobs[0].job.spec.placement.ranks == 1:
        _run_in_this_process(jobs[0], attempts[0])
    elif is_local and jobs:
        supervisor = submit.start_in_background(jobs[0])
        summary.show_started(jobs, handle, waits=waits)
    elif jobs:
        summary.show_queued(jobs, submit.queue_on_slurm(jobs), handle)
    if not waits:
        return None, 0
    final = _wait(submission, supervisor)
    summary.show_ends(final, handle)
    return final, int(any(status.state != "completed" for status in final))


def _run_in_this_process(job: submit.ClaimedJob, attempt: Attempt) -> None:
    from batchyard.launch.job.foreground import run_here

    print(f"Running {attempt.run.id}", flush=True)
    me = processes.identify()
    job.record(f"local-{me['pid']}", me)
    run_here(attempt, Rank())


def _wait(submission: Submission, supervisor: Any) -> list[Status]:
    from batchyard.launch.control.follow import wait_for

    runs = [run.run for run in submission.runs]
    now = statuses(runs)
    if supervisor is None and not any(status.is_active for status in now):
        return now

    def pass_on(number: int, frame: object) -> None:
        supervisor.send_signal(number)
        print("\nStopping after this step, with its work saved. Press Ctrl-C again to stop at once.", file=sys.stderr)

    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM) if supervisor}
    try:
        first = (
            submission.earlier[runs[0].id].attempt + bool(submission.jobs) if submission.earlier.get(runs[0].id) else 1
        )
        return wait_for(runs, from_attempt=first)
    except KeyboardInterrupt:
        print("\nNo longer waiting; the jobs go on.", file=sys.stderr)
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
