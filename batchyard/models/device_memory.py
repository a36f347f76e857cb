"""Find how much memory a rank will have, and compare an estimate with it."""

from dataclasses import dataclass

import psutil

from batchyard.hpc_tech.drivers import has_driver
from batchyard.models.memory import GIB
from batchyard.models.shape import ModelShape
from batchyard.spec.errors import Level, Problem
from batchyard.spec.spec import PlannedSpec

# Between these shares of a device's memory the estimate cannot tell, and only warns.
_SURELY_FITS, _SURELY_FAILS = 0.85, 1.1


@dataclass(frozen=True)
class DeviceMemory:
    size_bytes: float
    on_gpu: bool
    owner: str

    @classmethod
    def of(cls, spec: PlannedSpec) -> "DeviceMemory | None":
        placement, node = spec.placement, spec.placement.node
        if spec.cluster.scheduler == "local" and not node and (spec.resources.gpus_per_node == 0 or not has_driver()):
            return cls(psutil.virtual_memory().total / placement.ranks_per_node, False, "rank here")
        if placement.gpus_per_node and node and node.gpu_memory_gb:
            return cls(node.gpu_memory_gb * GIB, True, node.gpu or "GPU")
        return None

    @classmethod
    def of_host(cls, spec: PlannedSpec) -> "DeviceMemory | None":
        """Return the host memory of one node, which its ranks share."""
        placement, node = spec.placement, spec.placement.node
        size_gb = placement.memory_gb or (node and node.memory_gb)
        return cls(size_gb * GIB, False, "node") if size_gb else None

    def holds(self, needed: float) -> bool:
        return needed <= _SURELY_FITS * self.size_bytes

    def too_small(self, spec: PlannedSpec, work: str, needed: float, length: int | None, fix: str) -> Problem:
        reason = f"{work} needs about {needed / GIB:.0f} GiB" + (f" at length {length}" if length else "")
        reason += f", and each {self.owner} has {self.size_bytes / GIB:.0f}"
        level: Level = "error" if needed > _SURELY_FAILS * self.size_bytes else "warning"
        return Problem("model.name", spec.model.name, reason, fix, "memory", level)


def fit_unknown(shape: ModelShape | None) -> Problem:
    unknown = "the model's size" if shape is None else "cluster.node.gpu_memory_gb"
    return Problem("", None, f"Whether the model fits, as {unknown} is not known", check="memory", level="unchecked")


def in_half_precision(spec: PlannedSpec, *, on_gpu: bool) -> bool:
    return spec.model.precision in ("bf16", "fp16") or (spec.model.precision == "auto" and on_gpu)
