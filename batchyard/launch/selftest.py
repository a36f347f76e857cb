"""The `selftest` action, which reports each rank's GPUs, the all-reduce speed, and whether the model loads offline."""

import os
import socket
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from batchyard.hpc_tech.devices import connect
from batchyard.models import locate
from batchyard.models.checks import model_folder
from batchyard.runs.context import Context
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec

_BYTES = {"cuda": 1 << 28, "cpu": 1 << 22}
_WARM_UPS, _REPEATS = 2, 7
# The two halves of an MI250X, or GPUs in a virtual machine, may share a uuid.
_GPU_IDENTITY = ("uuid", "pci_domain_id", "pci_bus_id", "pci_device_id")


def run(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    return examine_ranks(spec, context, connect(spec, context))


def examine_ranks(spec: PlannedSpec, context: Context, device: torch.device) -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    seen = {
        "rank": context.rank,
        "node": os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        "gpus_seen": torch.cuda.device_count(),
        "gpu": gpu and gpu.name,
        "gpu_id": gpu and " ".join(str(getattr(gpu, name, "")) for name in _GPU_IDENTITY).strip(),
    }
    metrics: dict[str, Any] = {"ranks": context.peers.gather(seen)}
    if context.world_size > 1:
        metrics["all_reduce_gb_per_second"] = _bus_bandwidth(device, context.world_size)
    if context.rank == 0 and locate.is_whole(model_folder(spec)):
        metrics["loading_error"] = _loading_error(spec)
    return metrics


def _bus_bandwidth(device: torch.device, ranks: int) -> float:
    """Measure an all-reduce's bus bandwidth in GB/s, as nccl-tests do: each rank sends 2(n-1)/n times the tensor."""
    size, seconds = _BYTES[device.type], []
    tensor = torch.empty(size // 4, dtype=torch.float32, device=device)
    for _ in range(_WARM_UPS + _REPEATS):
        tensor.fill_(1)
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(tensor)
        # Reading it waits for the device.
        total = tensor[-1].item()
        seconds.append(time.perf_counter() - began)
        if total != ranks:
            raise RunError(f"an all-reduce of ones over {ranks} ranks gave {total}. Tell the site's support.")
    return 2 * (ranks - 1) / ranks * size / statistics.median(seconds[_WARM_UPS:]) / 1e9


def _loading_error(spec: PlannedSpec) -> str | None:
    """Return any error in loading the tokenizer and config offline. The weights are skipped: they may not fit."""
    import transformers

    folder = model_folder(spec)
    try:
        transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True)
        if not locate.adapter_base(folder):
            transformers.AutoConfig.from_pretrained(folder, local_files_only=True)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    return None
