"""Train, fine-tune and evaluate language models on a laptop or a Slurm cluster, from one spec.

The names here are the whole Python interface (docs/python.md). Every module of the package is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batchyard.api import Cost, RunInfo, RunPlan, find_runs, plan, submit
    from batchyard.data_tools.inputs import data_path
    from batchyard.hpc_tech.devices import connect
    from batchyard.models.source import model_path
    from batchyard.runs.context import Context
    from batchyard.spec.errors import Interrupted, Problem, Refused, RunError
    from batchyard.spec.settings import Settings
    from batchyard.spec.spec import PlannedSpec
    from batchyard.training.scripts.entry import train

__version__ = "0.1.0"
__all__ = [
    "Context", "Cost", "Interrupted", "PlannedSpec", "Problem", "Refused", "RunError", "RunInfo", "RunPlan",
    "Settings", "connect", "data_path", "find_runs", "model_path", "plan", "submit", "train",
]  # fmt: skip

_OUTSIDE_API = {
    "connect": "hpc_tech.devices",
    "Context": "runs.context",
    "data_path": "data_tools.inputs",
    "model_path": "models.source",
    "PlannedSpec": "spec.spec",
    "Settings": "spec.settings",
    "train": "training.scripts.entry",
    **dict.fromkeys(("Interrupted", "Problem", "Refused", "RunError"), "spec.errors"),
}


def __getattr__(name: str) -> object:
    """Each name is imported when first used: `connect` needs torch, and every command starts by importing this."""
    if name not in __all__:
        raise AttributeError(f"module 'batchyard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"batchyard.{_OUTSIDE_API.get(name, 'api')}"), name)
