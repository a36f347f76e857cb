"""The time and the allocation that a run has used."""

from collections.abc import Iterator

from batchyard.hpc_tech.billing import job_cost
from batchyard.hpc_tech.monitoring.usage import usage_file
from batchyard.hpc_tech.placement import shared_node
from batchyard.runs import files
from batchyard.runs.folder import Attempt, Run
from batchyard.spec.cluster import ClusterSpec, Placement
from batchyard.spec.spec import PlannedSpec

# An end that was written down later than this after the last sign of life is the work of the next job.
_QUIET_SECONDS = 300


def per_hour(cluster: ClusterSpec, placement: Placement) -> float:
    return job_cost(cluster, placement.model_copy(update={"minutes": 60}))


def spent(run: Run, spec: PlannedSpec) -> dict[str, float]:
    """Over all attempts, failed ones too, each at the price of its resources. `width` runs shared a node."""
    hours = gpu_hours = cost = 0.0
    for attempt in run.attempts():
        if not (started := attempt.read("started")):
            continue
        held = (_last_sign_of_life(attempt, started["time"]) - started["time"]) / 3600
        hours += held
        placement = spec.placement.model_copy(update=started.get("placement", {}))
        gpu_hours += held * placement.nodes * placement.gpus_per_node
        if (claim := attempt.claim()) and claim["scheduler"] != "local":
            width = started.get("width", 1)
            cost += held * per_hour(spec.cluster, shared_node(placement, width) if width > 1 else placement) / width
    return {name: amount for name, amount in (("hours", hours), ("gpu_hours", gpu_hours), ("cost", cost)) if amount}


def _last_sign_of_life(attempt: Attempt, start: float) -> float:
    outcome, last = attempt.outcome(), start
    for sign in _signs_of_life(attempt, start):
        last = max(last, sign)
        if outcome and 0 <= outcome.time - last < _QUIET_SECONDS:
            return outcome.time
    return last


def _signs_of_life(attempt: Attempt, start: float) -> Iterator[float]:
    """The cheapest to read come first."""
    yield start
    yield (attempt.read("progress") or {}).get("time", 0)
    yield from (report.time for report in attempt.reports())
    yield from (sample["time"] for sample in files.read_json_lines(usage_file(attempt, 0))[-1:])
