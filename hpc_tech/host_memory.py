"""Measure how much more host memory a rank may use."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from batchyard.spec.cluster import Placement


def spare_bytes(placement: Placement) -> float:
    """Return this rank's share of the node's free memory, within the limits of its job or container."""
    ranks, held = placement.ranks_per_node, psutil.Process().memory_info().rss
    limits = [*cgroup_limits(), *([placement.memory_gb * 2**30] if placement.memory_gb else [])]
    return min([psutil.virtual_memory().available / ranks, *(limit / ranks - held for limit in limits)])


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and those above it, under either version of cgroups."""
    own = root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            for folder in (Path(f".{group}"), *Path(f".{group}").parents):
                # A container sees only its own level, and no limit is written as "max".
                with contextlib.suppress(OSError, ValueError):
                    yield int((root / "sys/fs/cgroup" / controller / folder / name).read_text())
