"""Tell whether this machine has GPUs, without importing torch."""

import os
import socket
from pathlib import Path

from batchyard.spec.errors import MachineFault

# A test cluster sets this in its jobs, to say that the GPUs which Slurm lists do not exist.
STAND_IN_VARIABLE = "BATCHYARD_STAND_IN_GPUS"


def has_driver() -> bool:
    return any(Path(name).exists() for name in ("/dev/nvidiactl", "/dev/kfd"))


def has_stand_ins() -> bool:
    return os.environ.get(STAND_IN_VARIABLE) == "1"


def require_driver(gpus_per_node: int) -> None:
    """Raise `MachineFault` if the job pays for GPUs and this node has no GPU driver."""
    # The device files of WSL and of Intel's GPUs, which a user's own program may run on.
    has_another = Path("/dev/dxg").exists() or any(Path("/dev/dri").glob("renderD*"))
    if not (has_driver() or has_another or has_stand_ins()):
        raise MachineFault(
            f"the job asked for GPUs ({gpus_per_node} a node), and {socket.gethostname()} has no driver for any. "
            "Tell the site, or check that the container is given the GPUs. For CPUs, set resources.gpus_per_node=0."
        )
