"""How a run's hardware is sampled."""

from batchyard.spec.section import Duration, Section


class MonitoringSpec(Section):
    enabled: bool = True
    """Record each node's use of its GPUs, cores and memory."""
    interval: Duration = "10s"
    """The time between samples."""
    idle_after: Duration = "5m"
    """Warn of a GPU that is idle for this long."""
