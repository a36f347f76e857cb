"""Check that the ranks' torch runs on the site's GPUs."""

import importlib.metadata
from collections.abc import Iterator

from batchyard.hpc_tech.staging.needs import extras_for, requirements_for
from batchyard.hpc_tech.staging.torch_builds import Torch, torch_among, torch_needed_by, why_unfit
from batchyard.spec.cluster import Placement
from batchyard.spec.errors import Level, Problem
from batchyard.spec.memo import remembered
from batchyard.spec.spec import Spec


@remembered
def torch_here() -> Torch | None:
    """Return the version and build of this Python's torch, without importing it."""
    names = ("torch", "nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12")
    return torch_among({name: found.version for name in names for found in importlib.metadata.distributions(name=name)})


@remembered
def _needed_by(extras: frozenset[str]) -> str | None:
    return torch_needed_by(requirements_for(extras))


def check_torch(spec: Spec, placement: Placement, torch: Torch | None) -> Iterator[Problem]:
    """Refuse a torch that is too old or the wrong build, for a job with GPUs whose action is known to use it."""
    if not torch or not placement.gpus_per_node or (needed := _needed_by(frozenset(extras_for(spec)))) is None:
        return
    if reason := why_unfit(torch, spec.cluster, needed):
        fix = "Let the stage command fetch another, or correct cluster.software.torch_builds."
        # A build for the CPU does run where the GPUs are stand-ins, as on the test cluster.
        level: Level = "warning" if torch.build == "cpu" else "error"
        yield Problem("", None, f"The ranks' {reason}", fix, "torch-build", level)
