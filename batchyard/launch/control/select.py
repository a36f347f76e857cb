"""Find the runs that a user means."""

import re
from collections.abc import Sequence

from batchyard.runs.folder import RUN_ID, Root, Run
from batchyard.runs.names import runs_named
from batchyard.spec.errors import Problem, Refused, nearest

_JOB_ID = re.compile(r"(local-)?\d+(_\d+)?")


def refuse_bad_name(name: str) -> None:
    """Refuse a name by which commands could not find its runs, or might find others."""
    if not name.strip() or re.search(r"^-|[=@]", name) or _JOB_ID.fullmatch(name) or RUN_ID.fullmatch(name):
        reason = "would be taken for an id, a step, an option or an override" if name.strip() else "is empty"
        raise Refused(Problem("name", name, reason, "Choose one such as final-hr."))


def select_runs(root: Root, name: str | None) -> list[Run]:
    """Find runs by a name, an id, a unique prefix, a sweep's id or a job id. None means all runs."""
    if name is None:
        return [root.run(run_id) for run_id in root.run_ids()]
    if _JOB_ID.fullmatch(name) and (held := _runs_of_job(root, name)):
        return held
    if not (RUN_ID.fullmatch(name) and root.run(name).dir.exists()) and (named := runs_named(root, name)):
        return named
    found = root.matching(name)
    sweeps = [] if found or not name else [sweep for sweep in root.sweep_ids() if sweep.startswith(name)]
    if len(candidates := found or sweeps) > 1:
        listed = ", ".join(sorted(candidates)[:5]) + (" and others" if len(candidates) > 5 else "")
        raise Refused(Problem("", None, f"{name} fits {len(candidates)} ids: {listed}", "Give more of it."))
    if sweeps:
        found = [run_id for run_id in root.runs_of_sweep(sweeps[0]) if root.run(run_id).dir.exists()]
    if not found:
        known = [*root.run_ids(), *filter(None, (run.name() for run in select_runs(root, None)))]
        fix = nearest(name, dict.fromkeys(known)) or "If it lies elsewhere, add --root DIR."
        raise Refused(Problem("", None, f"No run, sweep or job is called {name} in {root.dir}", fix))
    return [root.run(run_id) for run_id in found]


def select_several(root: Root, names: Sequence[str]) -> list[Run]:
    """Find the runs that any of these names mean, each once. No names mean all runs."""
    found = [run for name in names for run in select_runs(root, name)]
    return list(dict.fromkeys(found)) if names else select_runs(root, None)


def with_those_after(runs: Sequence[Run]) -> list[Run]:
    """Add the unfinished runs that wait for these, and those that wait for them."""
    found = dict.fromkeys(runs)
    others = [run for run in select_runs(runs[0].root, None) if run not in found] if runs else []
    waiting = {run: own for run in others if not run.is_completed() and (own := run.waits_for())}
    while later := [run for run, own in waiting.items() if run not in found and not found.keys().isdisjoint(own)]:
        found |= dict.fromkeys(later)
    return list(found)


def chain_to_resume(runs: Sequence[Run]) -> list[Run]:
    """Return these runs, the unfinished ones that they wait for, and their latest submission's that wait for them.

    Each run comes after those that it waits for.
    """
    root, ids = runs[0].root, {run.id for run in runs}
    # An earlier form of the pipeline may have left runs that nobody wants now.
    latest = next((own for sweep in reversed(root.sweep_ids()) if ids & (own := {*root.runs_of_sweep(sweep)})), ids)
    ordered: dict[Run, None] = {}
    entered = set()

    def add(run: Run) -> None:
        if run not in entered:
            entered.add(run)
            for earlier in () if run.is_completed() else run.waits_for():
                if earlier.id in ids or not earlier.is_completed():
                    add(earlier)
            ordered[run] = None

    for run in runs if ids == latest else with_those_after(runs):
        if run.id in ids | latest:
            add(run)
    return list(ordered)


def _runs_of_job(root: Root, job_id: str) -> list[Run]:
    """Return the runs of a job id. Slurm reuses ids, so the latest submission that had this one is meant."""
    held: dict[float, dict[str, Run]] = {}
    for run in select_runs(root, None):
        for attempt in run.attempts():
            job = attempt.job()
            if job and job_id in (job["id"], job["id"].partition("_")[0]) and (claim := attempt.claim()):
                held.setdefault(claim["time"], {})[run.id] = run
    return list(held[max(held)].values()) if held else []


def latest_sweep_of(runs: Sequence[Run]) -> str:
    """Return the id of the latest sweep of exactly these runs and any removed ones, or an empty text."""
    root, ids = runs[0].root, {run.id for run in runs}
    known = ids.union(root.run_ids())
    return next((name for name in reversed(root.sweep_ids()) if known & {*root.runs_of_sweep(name)} == ids), "")


def in_order_of_submission(root: Root) -> list[Run]:
    """Return all runs in the order in which they were first submitted."""
    submitted = [run_id for sweep_id in root.sweep_ids() for run_id in root.runs_of_sweep(sweep_id)]
    return [run for run in map(root.run, dict.fromkeys(submitted + root.run_ids())) if run.dir.exists()]


def latest_run(root: Root) -> Run:
    def submitted(run: Run) -> float:
        return claim["time"] if (claim := run.latest_claim()) else 0.0

    if not (runs := select_runs(root, None)):
        raise Refused(Problem("", None, f"There are no runs in {root.dir}", "If they lie elsewhere, add --root DIR."))
    return max(runs, key=submitted)
