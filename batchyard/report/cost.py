"""The time and the allocation that a run has used."""

from batchyard.hpc_tech.billing import allocation_cost
from batchyard.hpc_tech.placement import shared_node
from batchyard.runs.elapsed import elapsed_seconds
from batchyard.runs.folder import Run
from batchyard.spec.spec import PlannedSpec


def spent(run: Run, spec: PlannedSpec) -> dict[str, float]:
    """Add up the hours, GPU-hours and cost of all attempts, failed ones too, each at the price of its resources."""
    hours = gpu_hours = cost = 0.0
    for attempt in run.attempts():
        if not (started := attempt.read("started")):
            continue
        held = elapsed_seconds(attempt, started["time"]) / 3600
        hours += held
        placement = spec.placement.model_copy(update=started.get("placement", {}))
        gpu_hours += held * placement.nodes * placement.gpus_per_node
        if (claim := attempt.claim()) and claim["scheduler"] != "local":
            width = started.get("width", 1)
            billed = shared_node(placement, width) if width > 1 else placement
            cost += held * allocation_cost(spec.cluster, billed, 3600) / width
    return {name: amount for name, amount in (("hours", hours), ("gpu_hours", gpu_hours), ("cost", cost)) if amount}
