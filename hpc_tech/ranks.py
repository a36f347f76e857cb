"""Find this process's rank from its launcher's variables, and choose the GPUs that it sees."""

import os
import socket
import time
from dataclasses import dataclass

from batchyard.runs.files import names_in
from batchyard.runs.folder import Attempt

# The variables that hold the rank, the number of ranks, and the rank within the node.
LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    "submitit": ("SUBMITIT_LOCAL_GLOBALID", "SUBMITIT_LOCAL_NTASKS", "SUBMITIT_LOCAL_LOCALID"),
}


@dataclass(frozen=True)
class Rank:
    index: int = 0
    world_size: int = 1
    local_index: int = 0

    @classmethod
    def from_launcher(cls, launcher: str) -> "Rank | None":
        values = [os.environ.get(name, "") for name in LAUNCHERS[launcher]]
        return cls(*map(int, values)) if all(value.isdigit() for value in values) else None

    def export(self, ranks_per_node: int) -> None:
        """Set the variables that PyTorch, Accelerate and DeepSpeed read."""
        os.environ.update(
            RANK=str(self.index),
            WORLD_SIZE=str(self.world_size),
            LOCAL_RANK=str(self.local_index),
            LOCAL_WORLD_SIZE=str(ranks_per_node),
            NODE_RANK=str(self.index // ranks_per_node),
        )


def node_of_first(attempt: Attempt, rank: Rank) -> str:
    """Return the name of rank 0's node, which rank 0 writes down for the others.

    It need not be the batch node, since Slurm may order ranks by the network's topology.
    """
    if rank.index == 0:
        attempt.write("first_node", os.environ["SLURMD_NODENAME"])
    # NFS would remember for a minute that a name was missing, unless its folder is listed.
    while "first_node.json" not in names_in(attempt.dir) or not (node := attempt.read("first_node")):
        time.sleep(0.2)
    return str(node)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpu_slot_env(slot: int, vendor: str) -> dict[str, str]:
    """Return the variables that limit a child process to the `slot`-th of the GPUs that this one sees."""
    name = "ROCR_VISIBLE_DEVICES" if vendor == "amd" else "CUDA_VISIBLE_DEVICES"
    visible = os.environ.get(name) or os.environ.get("CUDA_VISIBLE_DEVICES")
    device = visible.split(",")[slot] if visible else str(slot)
    # HIP counts within what ROCr leaves visible, and reads CUDA's variable too.
    return (
        {"CUDA_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": "0", name: device} if vendor == "amd" else {name: device}
    )


def drop_second_gpu_filter(vendor: str) -> None:
    """Unset CUDA_VISIBLE_DEVICES on AMD if it repeats ROCR_VISIBLE_DEVICES, as Slurm sets it by default.

    HIP applies one after the other, and would look for GPUs 2 and 3 among the two that ROCr has left.
    """
    if vendor == "amd" and os.environ.get("CUDA_VISIBLE_DEVICES") == os.environ.get("ROCR_VISIBLE_DEVICES"):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
