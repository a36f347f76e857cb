"""Estimate a run's time and cost from a completed run of the same model and layout, if there is one."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from batchyard.hpc_tech.billing import allocation_cost
from batchyard.launch.job.policy import warning_seconds
from batchyard.launch.plan.jobs import Job
from batchyard.launch.plan.planned import PlannedRun
from batchyard.launch.plan.specs import as_it_starts
from batchyard.models.locate import model_maker
from batchyard.runs.elapsed import elapsed_seconds, unsaved_shares
from batchyard.runs.folder import Root, Run
from batchyard.spec import keys
from batchyard.spec.durations import to_seconds, to_text
from batchyard.spec.errors import Refused
from batchyard.spec.functions import import_function
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec

# Reading a run's spec takes a millisecond or two, and a root may hold thousands.
_MOST_RUNS_READ = 300
_LAYOUT = {"nodes", "gpus_per_node", "ranks_per_node", "cpus_per_rank"}
_MARGIN = 1.25


@dataclass(frozen=True)
class Estimate:
    """A run's expected time and cost, going by the run `based_on`. `time` is a suitable `resources.time`."""

    seconds: float
    cost: float
    time: str
    based_on: str


def estimates_of(jobs: Sequence[Job]) -> dict[str, Estimate]:
    """Return an estimate, by id, for each run whose action has `timing` and that resembles a completed run."""
    timed = [(job, run, tuple(timing.keys)) for job in jobs for run in job.runs if (timing := run.spec.action.timing)]
    if not timed:
        return {}
    root = timed[0][1].run.root
    # A real run tells more than a rehearsal.
    earlier = sorted(_latest_completed(root), key=lambda one: one[1].rehearse)
    alike = defaultdict(list)
    for names in {names for _, _, names in timed}:
        for other, spec in earlier:
            alike[names, _likeness(spec, names, root)].append((other, spec))
    found = {}
    for job, run, names in timed if earlier else ():
        tried = (_estimate(job, run, *one) for one in alike[names, _likeness(run.spec, names, root)])
        if estimate := next(filter(None, tried), None):
            found[run.id] = estimate
    return found


def _latest_completed(root: Root) -> Iterator[tuple[Run, PlannedSpec]]:
    results = [run for run in map(root.run, root.run_ids()) if os.path.exists(run.result_file)]  # noqa: PTH110
    for run in sorted(results, key=lambda run: -run.result_file.stat().st_mtime)[:_MOST_RUNS_READ]:
        try:
            yield run, load_spec(run.spec_file)
        except Refused:
            continue


def _likeness(spec: PlannedSpec, names: Sequence[str], root: Root) -> str:
    """Return a text that is equal for runs of the same action, model, layout and values of `names`."""
    sections = {name.partition(".")[0] for name in names}
    tree, placement = spec.model_dump(mode="json", include=sections), spec.placement
    where = [spec.cluster.name, placement.node and placement.node.gpu, placement.model_dump(include=_LAYOUT)]
    model = spec.model.model_dump(mode="json", include={"precision", "attention", "quantization"})
    values = [keys.get(tree, name) for name in names]
    return json.dumps([spec.action.run, where, _first_model(spec, root), model, values], sort_keys=True)


def _first_model(spec: PlannedSpec, root: Root) -> str:
    """Name the model that a chain of runs started from. Training changes its weights, and not its speed."""
    is_tuned = False
    try:
        while (maker := model_maker(spec, root)) and not maker.action.copies:
            spec, is_tuned = maker, is_tuned or not spec.action.trains
    except Refused:
        pass
    # A tuned model stops generating where its base goes on.
    return f"{spec.model.name} tuned" if is_tuned else str(spec.model.name)


def _estimate(job: Job, planned: PlannedRun, earlier: Run, earlier_spec: PlannedSpec) -> Estimate | None:
    spec, seconds = planned.spec, _seconds_of(earlier, earlier_spec)
    assert spec.action.timing
    if seconds and (function := spec.action.timing.scale):
        seconds = import_function(function)(as_it_starts(spec) if spec.awaited else spec, earlier, seconds)
    if not seconds:
        return None
    done = [attempt.progress() for attempt in planned.run.attempts()]
    first = spec.first_step
    stopped = (one for one in done if one.get("total", 0) > first and one.get("saved_step", 0) > first)
    seconds *= 1 - max(((one["saved_step"] - first) / (one["total"] - first) for one in stopped), default=0)
    # Runs that share a node share its cost.
    cost = allocation_cost(spec.cluster, job.placement, seconds) / job.width
    return Estimate(seconds, cost, _time_limit(spec, seconds), earlier.id)


def _seconds_of(run: Run, spec: PlannedSpec) -> float | None:
    """Return how long a run took, without work that it did twice, or None if its layout changed on the way."""
    seconds = 0.0
    for attempt, unsaved in unsaved_shares(run).items():
        if started := attempt.read("started"):
            if any(started.get("placement", {}).get(key) != getattr(spec.placement, key) for key in _LAYOUT):
                return None
            seconds += elapsed_seconds(attempt, started["time"]) * (1 - unsaved)
    return seconds


def _time_limit(spec: PlannedSpec, seconds: float) -> str:
    """Return a round time limit with a margin for a slower day and for the warning, within what the queue allows."""
    needed = _MARGIN * seconds + max(warning_seconds(spec), 60)
    unit = 60 * (5 if needed < 3600 else 30 if needed < 12 * 3600 else 60)
    most = to_seconds(queue.max_time) if (queue := spec.placement.queue) and queue.max_time else math.inf
    return to_text(min(math.ceil(needed / unit) * unit, most))
