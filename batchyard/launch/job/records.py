"""Record the hardware and the package versions that an attempt runs on."""

import functools
import importlib.metadata
import os
import platform
import time
from typing import Any

import psutil

from batchyard.runs.folder import Attempt
from batchyard.spec.spec import PlannedSpec

# Identifies this job's allocation, to tell the attempts that it starts from those of earlier jobs.
THIS_ALLOCATION = time.time()
_PACKAGES = ("batchyard", "torch", "transformers", "accelerate", "peft", "deepspeed", "bitsandbytes", "sacrebleu")


@functools.cache
def installed_versions() -> dict[str, str]:
    installed = {name: found.version for name in _PACKAGES for found in importlib.metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}


def recorded_versions(installed: dict[str, str]) -> dict[str, str]:
    return {name: installed[name] for name in ("python", *_PACKAGES) if name in installed}


def record_start(attempt: Attempt, spec: PlannedSpec, versions: dict[str, str] | None = None, width: int = 1) -> None:
    hardware: dict[str, Any] = {
        "host": platform.node(),
        "nodes": os.environ.get("SLURM_JOB_NODELIST") if spec.cluster.scheduler == "slurm" else None,
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
    }
    attempt.hold_reserve()
    attempt.write(
        "started",
        {
            "time": time.time(),
            "allocation": THIS_ALLOCATION,
            "placement": spec.placement.model_dump(exclude={"queue", "node"}),
            "width": width,
            "versions": installed_versions() if versions is None else versions,
            "hardware": hardware,
        },
    )


def allocation_of(attempt: Attempt) -> float | None:
    return (attempt.read("started") or {}).get("allocation")
