"""The job of `doctor --gpu`: the `selftest` action on all ranks, and then the checks on rank 0's node."""

import dataclasses
import functools
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from batchyard.hpc_tech import devices
from batchyard.launch import selftest
from batchyard.launch.doctor import GPU_REPORT, Finding
from batchyard.launch.gpu_check.fast_paths import check_fast_paths
from batchyard.launch.gpu_check.layouts import check_layouts
from batchyard.launch.gpu_check.speed import WORKLOADS, check_speed
from batchyard.launch.gpu_check.tiny_models import save_tiny_llama
from batchyard.launch.gpu_check.workspace import Workspace
from batchyard.launch.job.records import installed_versions
from batchyard.runs import files
from batchyard.runs.context import Context
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec


def run(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    device = devices.connect(spec, context)
    metrics = selftest.examine_ranks(spec, context, device)
    if context.rank == 0:
        with tempfile.TemporaryDirectory(prefix="batchyard-gpu-check-") as folder:
            _write_report(Workspace(Path(folder), device), context)
    context.peers.barrier()
    return metrics


def _write_report(workspace: Workspace, context: Context) -> None:
    """Run every check, even after one has failed, and write the report.

    The file is rewritten after each finding, in case the job's time runs out.
    """
    device, began = workspace.device, time.monotonic()
    precision = devices.resolve_precision("auto", device)
    report: dict[str, Any] = {
        "device": context.attempt.read("devices")[0]["device"],
        "precision": precision,
        "versions": installed_versions() | {"torch": torch.__version__},
        "findings": [],
    }
    transformers.logging.disable_progress_bar()
    save_tiny_llama(workspace.tiny_model, hidden=256 if device.type == "cuda" else 32)
    checks: list[tuple[str, Callable[[], Iterator[Finding]]]] = [
        ("fast paths", functools.partial(check_fast_paths, device, devices.DTYPES[precision])),
        ("layouts", functools.partial(check_layouts, workspace, precision)),
        *(("speed", functools.partial(check_speed, workspace, workload)) for workload in WORKLOADS[device.type]),
    ]
    for topic, check in checks:
        context.begin(f"checking {topic}")
        for finding in _or_its_failure(topic, check):
            report["findings"].append(dataclasses.asdict(finding))
            report["seconds"] = round(time.monotonic() - began)
            files.write_json(context.run_dir / GPU_REPORT, report)
        # The next check's processes need the memory.
        torch.cuda.empty_cache()


def _or_its_failure(topic: str, check: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    """Yield a check's findings, and turn an exception in it into an error finding."""
    try:
        yield from check()
    except RunError as error:
        yield Finding(topic, "error", f"A run failed: {error}")
    except RuntimeError as error:
        traceback.print_exception(error)
        yield Finding(topic, "error", f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
