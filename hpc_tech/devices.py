"""Select this rank's device and connect it to the other ranks. Only workers import this."""

import ctypes
import functools
import os
import platform
import re
import resource
import socket
import time
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from batchyard.hpc_tech.drivers import has_driver, has_stand_ins
from batchyard.hpc_tech.imports import hidden
from batchyard.hpc_tech.stragglers import Stragglers
from batchyard.runs.context import Context, Peers
from batchyard.runs.roll_call import RollCall, Stage
from batchyard.spec.durations import to_seconds
from batchyard.spec.errors import MachineFault, RunError
from batchyard.spec.spec import PlannedSpec

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class _ConnectedPeers(Peers):
    """Communication between ranks over Gloo, so that agreeing on a flag never waits for a GPU as NCCL would."""

    def __init__(self, timeout: timedelta) -> None:
        self._timeout, self._group = timeout, dist.new_group(backend="gloo", timeout=timeout)
        self._stragglers: Stragglers | None = None

    def slow_nodes(self, waited: float) -> list[str]:
        if os.environ.get("SLURM_JOB_NUM_NODES", "1") == "1":
            return []
        if self._stragglers is None:
            device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
            self._stragglers = Stragglers(self.gather, device)
        return self._stragglers.after_vote(waited)

    def for_another_thread(self) -> Peers:
        return _ConnectedPeers(self._timeout)

    def any(self, flag: bool) -> bool:
        vote = torch.tensor(int(flag))
        dist.all_reduce(vote, group=self._group)
        return bool(vote)

    def gather(self, value: Any) -> list[Any]:
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=self._group)
        return values


@functools.cache
def rendezvous(rank: int, world_size: int) -> Any:
    """Return the TCP store through which the ranks find each other, at MASTER_ADDR and MASTER_PORT."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    # By default the store listens on every interface, even when all ranks are on one laptop.
    listener = socket.create_server((address, port)).detach() if serves and address.startswith("127.") else None
    return dist.TCPStore(address, port, world_size, serves, timedelta(minutes=30), master_listen_fd=listener)


def connect(spec: PlannedSpec, context: Context) -> torch.device:
    """Select this rank's device, join the process group, and return the device.

    Call it on every rank before anything else uses torch.distributed.
    """
    if not torch.version.hip:
        # Sequence lengths vary from batch to batch, which would fragment fixed-size memory segments.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    # An H100 prefers cuDNN's attention, which takes half a second to plan each new shape. Ours change with each batch.
    torch.backends.cuda.enable_cudnn_sdp(False)
    device = _select_device(spec, context)
    if device.type == "cpu":
        _keep_freed_memory()
    _join_ranks(spec, context, device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"
    devices = context.peers.gather({"rank": context.rank, "device": name, "threads": torch.get_num_threads()})
    if context.rank == 0:
        context.attempt.write("devices", devices)
    return device


def device_for_one(spec: PlannedSpec) -> torch.device:
    """Select the device for a single-process command that is not a run."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    return (
        torch.device("cuda", 0)
        if spec.resources.gpus_per_node != 0 and torch.cuda.is_available()
        else torch.device("cpu")
    )


def _join_ranks(spec: PlannedSpec, context: Context, device: torch.device) -> None:
    uses_deepspeed = "deepspeed" in spec.action.reads and spec.deepspeed.config is not None
    if spec.placement.nodes == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if platform.system() == "Darwin" else "lo")
    if context.world_size == 1 and not uses_deepspeed:
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    # Ranks wait for each other through slow phases; the watchdog decides what is a hang.
    timeout = timedelta(seconds=to_seconds(spec.recovery.slow_phase_limit))
    # DeepSpeed makes its own process groups, which would get NCCL's default timeout of ten minutes.
    dist.distributed_c10d.default_pg_nccl_timeout = timeout
    roll_call = RollCall(context.attempt)
    roll_call.answer(context.rank, Stage.CONNECTING)
    if context.rank == 0:
        # Rank 0 answers early, because its store is ready only once all the other ranks have reached it.
        roll_call.answer(context.rank, Stage.REACHED_FIRST_RANK)
    store = rendezvous(context.rank, context.world_size)
    roll_call.answer(context.rank, Stage.REACHED_FIRST_RANK)
    dist.init_process_group(
        backend,
        store=dist.PrefixStore(f"attempt-{context.attempt.number}", store),
        rank=context.rank,
        world_size=context.world_size,
        timeout=timeout,
        device_id=device if device.type == "cuda" else None,
    )
    if context.world_size > 1:
        # NCCL opens its links between nodes only when they are first used.
        dist.all_reduce(ones := torch.ones(1, device=device))
        ones.item()
    roll_call.answer(context.rank, Stage.CONNECTED)
    if uses_deepspeed:
        _import_deepspeed(device).init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    context.peers = peers_of_this_world(spec)


def peers_of_this_world(spec: PlannedSpec) -> Peers:
    """Return a `Peers` for the current process group, whoever initialized it. All ranks must call this together."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return Peers()
    return _ConnectedPeers(timedelta(seconds=to_seconds(spec.recovery.slow_phase_limit)))


def _select_device(spec: PlannedSpec, context: Context) -> torch.device:
    count = torch.cuda.device_count() if spec.resources.gpus_per_node != 0 else 0
    ranks_here = spec.placement.ranks_per_node
    # Under --gpus-per-task each rank sees only its own GPUs.
    bound = spec.cluster.scheduler == "slurm" and 0 < count <= spec.placement.gpus_per_node // ranks_here
    if count >= ranks_here or bound:
        index = 0 if bound else context.local_rank
        if "LOCAL_RANK" in os.environ:
            os.environ["LOCAL_RANK"] = str(index)
        _refuse_older_than_build(index)
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    is_billed = spec.cluster.scheduler == "slurm"
    if spec.placement.gpus_per_node and (not has_stand_ins() if is_billed else has_driver()):
        # If torch sees no GPU at all, the cause is more often its build than the node.
        raise (MachineFault if count and is_billed else RunError)(
            f"{spec.placement.gpus_per_node} GPUs a node were asked for, and torch {torch.__version__} sees {count}. "
            "Install the torch build for this machine's GPUs, or ask for fewer."
        )
    if context.rank == 0 and (spec.placement.gpus_per_node or count):
        print(f"Running on the CPU: torch sees {count} GPUs, and this node needs {ranks_here}.")
    os.environ["DS_ACCELERATOR"] = "cpu"
    return torch.device("cpu")


def _refuse_older_than_build(index: int) -> None:
    """Refuse a GPU that is older than any that this torch was built for.

    Torch would only warn, and then fail in its first kernel. ROCm builds list no `sm_`, and so pass.
    """
    built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(index)
    if built_for and 10 * major + minor < min(built_for):
        raise RunError(
            f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(index)}. "
            "Install a build for an older CUDA, such as cu126 for a V100."
        )


def _keep_freed_memory() -> None:
    """Tell glibc to keep freed memory for reuse.

    By default it returns each large tensor to the kernel, which must clear the pages again for the next one.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_threshold = -1, -3
        for setting in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(setting, 2**31 - 1)


def forget_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int:
    """Return the peak memory in bytes: of the tensors on a GPU, or of the whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def seconds_since_start(device: torch.device) -> float:
    """Return the seconds since this process started, after waiting for the device to finish its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    # Linux gives the boot time in whole seconds only, so the start is compared on a clock that counts from there.
    now = psutil.boot_time() + time.clock_gettime(time.CLOCK_BOOTTIME) if psutil.LINUX else time.time()
    return round(now - psutil.Process().create_time(), 2)


def _import_deepspeed(device: torch.device) -> Any:
    # DeepSpeed's autotuner would import MLflow, which takes a second.
    with hidden("mlflow"):
        import deepspeed
    if device.type == "cpu":
        # DeepSpeed's shared-memory collectives take a minute to compile, and a killed build hangs every later start.
        # Only they read this table, and filling it would run the compiler for every op.
        deepspeed.ops.__compatible_ops__ = {}
    return deepspeed


def resolve_precision(precision: str, device: torch.device) -> str:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "auto":
        return "fp32" if device.type == "cpu" else "bf16" if has_bf16 else "fp16"
    if precision == "bf16" and device.type == "cuda" and not has_bf16:
        raise RunError(f"{torch.cuda.get_device_name(device)} has no bf16. Use model.precision=fp16.")
    return precision
