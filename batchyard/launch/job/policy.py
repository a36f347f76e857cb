"""Judge how an attempt ended, and decide whether another follows."""

import dataclasses
import time

from batchyard.launch.job import bad_nodes
from batchyard.launch.job.records import THIS_ALLOCATION, allocation_of
from batchyard.runs import files, scripts
from batchyard.runs.folder import Attempt
from batchyard.runs.outcome import Outcome, first_cause
from batchyard.runs.roll_call import RollCall
from batchyard.spec.durations import to_seconds
from batchyard.spec.spec import PlannedSpec

# Why a job was told to stop. The record `stop` of an attempt holds one of these keys.
STOP_REASONS = {
    "time": "it reached the time limit",
    "requeued": "Slurm requeued it, after preemption or a node's failure",
    "preempted": "it was preempted",
    "node_fail": "a node failed",
    "bad_node": "its job left a node where ranks keep failing",
    "signal": "it was told to stop by a signal",
    "user": "it was interrupted by its user",
    "cancelled": "cancelled by its user",
}
_MOST_STALLS = 2
_UNKNOWN_SAVES = (
    "nothing says that it can go on. Train with batchyard.train(trainer), set command.resumes=true if the script finds "
    "its own checkpoints, or raise resources.time"
)


def warning_seconds(spec: PlannedSpec) -> int:
    """Return how long before its time limit a job is told to save: at most a quarter of that limit."""
    return min(to_seconds(spec.recovery.warning), (spec.placement.minutes or 0) * 60 // 4)


def max_requeues(spec: PlannedSpec) -> int:
    queue = spec.placement.queue
    return 0 if spec.cluster.scheduler == "local" or (queue and not queue.chaining) else spec.recovery.max_requeues


def conclude(attempt: Attempt, spec: PlannedSpec, seen: Outcome | None = None, *, supervised: bool = True) -> Outcome:
    """Judge and record how an attempt ended. `seen` is what only the supervisor can know, such as a kill or a hang."""
    outcome = _with_node(_judge(attempt, spec, seen), attempt, spec)
    RollCall(attempt).close()
    own = scripts.take_result(attempt, is_done=outcome.kind == "done") if spec.shell_line else {}
    if outcome.kind == "done":
        files.write_json(attempt.run.result_file, {"metrics": (attempt.read("metrics") or {}) | own})
    elif supervised and outcome.kind in ("stopped", "fault"):
        outcome = _decide_on_next_attempt(outcome, attempt, spec)
    attempt.release_reserve()
    attempt.end(dataclasses.replace(outcome, time=time.time()))
    return outcome


def _judge(attempt: Attempt, spec: PlannedSpec, seen: Outcome | None) -> Outcome:
    reports, stop = attempt.reports(), attempt.read("stop")
    cause = first_cause(reports)
    if cause is None and len(reports) == spec.placement.ranks:
        return Outcome("done")
    if attempt.cancel_requested() or stop == "cancelled":
        return Outcome("cancelled", STOP_REASONS["cancelled"])
    if cause and cause.kind == "error":
        if allocation_of(attempt) == THIS_ALLOCATION:
            return cause
        # The job died with its first node, which may be the only reason why the other nodes' ranks failed.
        cause = None
    if stop:
        return Outcome("stopped", STOP_REASONS[stop])
    # A killed rank leaves no report, and its peers report only the lost connection.
    return seen or cause or Outcome("fault", "its node went down, or its job was killed without warning")


def _with_node(outcome: Outcome, attempt: Attempt, spec: PlannedSpec) -> Outcome:
    """Add to a fault the node where it happened: that of its rank, or the job's only node."""
    if outcome.kind != "fault" or outcome.node or spec.cluster.scheduler != "slurm":
        return outcome
    marks = RollCall(attempt).marks()
    if outcome.rank is not None and outcome.rank in marks:
        return dataclasses.replace(outcome, node=marks[outcome.rank].node or None)
    if spec.placement.nodes == 1:
        return dataclasses.replace(outcome, node=(attempt.read("started") or {}).get("hardware", {}).get("nodes"))
    return outcome


def _history(attempt: Attempt) -> list[Attempt]:
    """Return the run's attempts since the user last submitted or resumed it."""
    claim = attempt.claim()
    return [earlier for earlier in attempt.run.attempts() if earlier.claim() == claim]


def _allocations_used(attempt: Attempt) -> set[float | None]:
    return {allocation_of(earlier) for earlier in _history(attempt) if earlier.has_started()}


def may_leave(attempt: Attempt, spec: PlannedSpec) -> bool:
    """Return whether the run may have another job after this one."""
    return len(_allocations_used(attempt) | {THIS_ALLOCATION}) <= max_requeues(spec)


def requeues_left(attempt: Attempt, spec: PlannedSpec, *, is_running: bool) -> int:
    """Count the jobs that a run may still have after the one that is running or pending."""
    return max(0, max_requeues(spec) + is_running - len(_allocations_used(attempt)))


def _counted_faults(outcome: Outcome, attempt: Attempt, spec: PlannedSpec) -> list[Outcome]:
    """Record the nodes to blame, and return the faults that count: not those on a node that the run can leave."""
    ends = ((earlier, earlier.outcome() or outcome) for earlier in _history(attempt))
    faults = [(earlier, end) for earlier, end in ends if end.kind == "fault"]
    if not (claim := attempt.claim()) or claim["scheduler"] != "slurm":
        return [fault for _, fault in faults]
    folder, blamed = attempt.run.root.dir / claim["job"], bad_nodes.blamed(faults)
    bad_nodes.record(folder.parent, attempt.run.id, blamed)
    left = blamed.intersection(bad_nodes.of_submission(folder)) if may_leave(attempt, spec) else set()
    return [fault for _, fault in faults if fault.node not in left]


def _decide_on_next_attempt(outcome: Outcome, attempt: Attempt, spec: PlannedSpec) -> Outcome:
    """Return the outcome with `goes_on` set, or else with the reason why no further attempt follows."""
    stop = attempt.read("stop")
    if outcome.kind == "stopped" and (stop == "user" or spec.cluster.scheduler == "local"):
        return outcome
    history = _history(attempt)
    faults = _counted_faults(outcome, attempt, spec) if outcome.kind == "fault" else []
    allocations = len(set(map(allocation_of, history)))
    leaves_allocation = outcome.kind == "stopped" or allocation_of(attempt) != THIS_ALLOCATION

    if len(faults) > spec.recovery.max_retries:
        verdict = f"gave up after {len(faults) - 1} retries (recovery.max_retries)"
    elif outcome.is_unconnected and len(faults) > 1 and faults[-2].is_unconnected:
        verdict = "gave up, as the last try ended the same way"
    elif stop == "time" and not any(attempt.progress().get(key) for key in ("saved_step", "total", "phase")):
        verdict = _UNKNOWN_SAVES if spec.shell_line else "it saved nothing to go on from. Raise resources.time"
    elif stop == "time" and _stalls(history) >= _MOST_STALLS:
        outcome = dataclasses.replace(outcome, kind="error")
        verdict = f"{_MOST_STALLS} jobs in a row saved no progress. Raise resources.time or recovery.warning"
    elif leaves_allocation and allocations > max_requeues(spec):
        verdict = f"its {max_requeues(spec)} requeues are used up (recovery.max_requeues)"
    else:
        return dataclasses.replace(outcome, goes_on=True)
    if faults and may_leave(attempt, spec) and (claim := attempt.claim()):
        # The run has done no better on other nodes, so withdraw its blame.
        bad_nodes.record((attempt.run.root.dir / claim["job"]).parent, attempt.run.id, set())
    return dataclasses.replace(outcome, reason=f"{outcome.reason.rstrip('.')}; {verdict}")


def _stalls(history: list[Attempt]) -> int:
    """Count the attempts that reached their time limit since one last saved a new step."""
    before = (earlier for earlier in history[0].run.attempts() if earlier not in history)
    stalls, best = 0, max((earlier.progress().get("saved_step", 0) for earlier in before), default=0)
    for attempt in history:
        if (saved := attempt.progress().get("saved_step", 0)) > best:
            stalls, best = 0, saved
        elif attempt.read("stop") == "time":
            stalls += 1
    return stalls
