"""Run the action on one rank, and report how it ended."""

import atexit
import contextlib
import faulthandler
import gc
import io
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from batchyard.console.progress import ProgressDisplay
from batchyard.console.relay import Redactor
from batchyard.console.tee import logged
from batchyard.hpc_tech.caches import place_caches, remove_caches
from batchyard.hpc_tech.drivers import require_driver
from batchyard.hpc_tech.imports import hidden
from batchyard.hpc_tech.monitoring.sampler import monitored
from batchyard.hpc_tech.network import set_gloo_interface, why_infiniband_is_unused
from batchyard.hpc_tech.ranks import Rank, drop_second_gpu_filter, free_port, node_of_first, usable_cores
from batchyard.hpc_tech.secrets import secret_values
from batchyard.launch.job.signals import STACK_SIGNAL, StopSignals
from batchyard.launch.own_code.kept import require_unchanged
from batchyard.runs import failures, files, processes, scripts
from batchyard.runs.context import Context
from batchyard.runs.folder import Attempt
from batchyard.runs.orphans import ATTEMPT_VARIABLE
from batchyard.runs.outcome import Outcome
from batchyard.runs.roll_call import RollCall, Stage
from batchyard.spec.errors import Interrupted, Refused, RunError
from batchyard.spec.functions import import_function
from batchyard.spec.memo import remembering
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec

LAUNCHER_VARIABLE = "BATCHYARD_LAUNCHER"
_STOPPED = "it was told to stop"


def main(arguments: list[str]) -> int:
    """Run a rank that a supervisor has started, with its output going to its log."""
    attempt = Attempt(Path(os.environ[ATTEMPT_VARIABLE]))
    rank = Rank.from_launcher(os.environ[LAUNCHER_VARIABLE]) or Rank()
    RollCall(attempt).answer(rank.index, Stage.STARTED)
    # Straight to the file: srun's forwarding ends before a preempted rank has saved.
    with attempt.rank_log(rank.index).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Stacks hold no values, and must be written by a process that is about to die.
    faulthandler.enable(stacks := os.dup(2))
    faulthandler.register(STACK_SIGNAL, stacks)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    spec = load_spec(attempt.run.spec_file)
    output = contextlib.ExitStack()
    if secrets := secret_values(spec.cluster.secrets):
        output.enter_context(logged(attempt.rank_log(rank.index), secrets))
        # Last of all, since the action's threads and exit handlers may print too.
        atexit.register(output.close)
    outcome = run_rank(attempt, spec, rank, ProgressDisplay(live=False))
    if outcome.kind != "done":
        output.close()
        # Any other status ends the peers, which might otherwise wait for this rank in a call that no signal breaks.
        exit_now(0 if outcome.reason == _STOPPED else 1)
    return 0


def exit_now(status: int) -> NoReturn:
    """Exit without Python's cleanup, which would wait for peers that are stuck in a collective operation."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    remove_caches()
    os._exit(status)


def _end_with_parent(parent: int) -> None:
    """Exit when the parent process dies, or this rank would go on writing to a run that `status` calls interrupted."""
    while os.getppid() == parent:
        time.sleep(0.5)
    processes.send(processes.descendants(), signal.SIGKILL)
    os._exit(1)


@remembering()
def run_rank(attempt: Attempt, spec: PlannedSpec, rank: Rank, display: ProgressDisplay) -> Outcome:
    context = Context(attempt, rank.index, rank.world_size, rank.local_index, show_progress=display.show)
    _set_environment(spec, rank, attempt)
    with StopSignals(context) as signals:
        try:
            with signals.interrupting(), monitored(attempt, spec, rank):
                _run_action(spec, context)
            outcome = Outcome("done", "", rank.index, time.time())
        except (Interrupted, KeyboardInterrupt):
            context.flush()
            reason = _STOPPED if context.can_stop_cleanly else "it was stopped early"
            outcome = Outcome("stopped", reason, rank.index, time.time())
        except (Exception, SystemExit) as error:
            outcome = _describe_failure(error, spec, context)
        attempt.report(outcome)
    if outcome.kind == "done" and (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()
    return outcome


def _run_action(spec: PlannedSpec, context: Context) -> None:
    if spec.cluster.scheduler == "slurm" and spec.placement.gpus_per_node:
        require_driver(spec.placement.gpus_per_node)
    require_unchanged(context.attempt, spec)
    action = _import_action(spec, context)
    # Accelerate would import DeepSpeed at the first save, which may have only the grace time before preemption.
    unused = ["deepspeed"] if spec.runs_our_model and spec.deepspeed.config is None else []
    with hidden(*unused), context.as_current():
        metrics = action(spec.with_users_classes(), context) or {}
    if not isinstance(metrics, Mapping):
        raise RunError(f"{spec.action.run} returned a {type(metrics).__name__}. Return a dict of metrics, or None.")
    if context.rank == 0 and ("model" in spec.action.reads or spec.leaves_model):
        from batchyard.models.fingerprints import record_model

        record_model(context.run)
    context.flush()
    if context.rank == 0:
        metrics = {**(context.attempt.read(scripts.SUMMARY) or {}), **metrics}
        context.attempt.write("metrics", files.without_nan(files.as_plain(metrics)))


def _import_action(spec: PlannedSpec, context: Context) -> Callable[..., Any]:
    # The collector would scan torch's and Transformers' million objects again and again as they are made.
    gc.disable()
    try:
        action = import_function(spec.action.run)
    finally:
        gc.freeze()
        # The command line has raised the threshold, and training relies on cycles being collected soon.
        gc.set_threshold(700)
        gc.enable()
    if context.rank == 0:
        context.attempt.write("imported", True)
    return action


def _describe_failure(error: BaseException, spec: PlannedSpec, context: Context) -> Outcome:
    attempt, failed_at, disk_full = context.attempt, time.time(), failures.is_disk_full(error, context.run_dir)
    if disk_full:
        failures.free_disk_space(context)
    redactor = Redactor(secret_values(spec.cluster.secrets))
    kind, reason = failures.explain(error, redactor.whole, disk_full=disk_full)
    with contextlib.suppress(OSError):
        if not isinstance(error, RunError | Refused):
            traceback.print_exception(error)
        print(f"error: {reason}", file=sys.stderr, flush=True)
        context.flush()
    # Ending a job kills its ranks' children and breaks their connections. A real bug will show again in the next start.
    if not disk_full and (context.is_being_ended() or any(peer.kind == "stopped" for peer in attempt.reports())):
        return Outcome("stopped", reason, context.rank, time.time())
    return Outcome(kind, reason, context.rank, failed_at)


def _set_environment(spec: PlannedSpec, rank: Rank, attempt: Attempt) -> None:
    """Set the environment variables that the action and its libraries read."""
    placement, env = spec.placement, os.environ
    env[ATTEMPT_VARIABLE] = str(attempt.dir)
    if placement.node:
        drop_second_gpu_filter(placement.node.vendor)
    env.update(spec.env)
    if spec.runs_our_model:
        # torch would send some matrix products to Triton, which needs a C compiler on the node in the middle of a run.
        env.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    is_training_alone = rank.world_size == 1 and "deepspeed" in spec.action.reads and spec.deepspeed.config is None
    if is_training_alone:
        # Accelerate would take any launcher's variables for a reason to start a process group.
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"):
            env.pop(name, None)
    else:
        rank.export(placement.ranks_per_node)
    is_spread = spec.cluster.scheduler == "slurm" and placement.nodes > 1
    if "MASTER_ADDR" not in env:
        env["MASTER_ADDR"] = node_of_first(attempt, rank) if is_spread else "127.0.0.1"
    if is_spread:
        set_gloo_interface(env["MASTER_ADDR"])
        is_first_in_image = rank.index == 0 and spec.cluster.software.container.image
        if is_first_in_image and placement.gpus_per_node and (reason := why_infiniband_is_unused()):
            print(f"warning: {reason}", file=sys.stderr)
    env.setdefault("MASTER_PORT", str(free_port()))
    # Ranks that each start a thread for every core run 50 times slower.
    fair_share = max(1, min(usable_cores(), (os.cpu_count() or 1) // placement.ranks_per_node))
    granted = placement.cpus_per_rank or (fair_share if spec.cluster.scheduler == "local" else 1)
    if rank.world_size > 1 or spec.cluster.scheduler == "slurm" or placement.cpus_per_rank:
        env.setdefault("OMP_NUM_THREADS", str(min(granted, fair_share)))
    place_caches(spec.cluster)
    # Tools beside this Python, such as ninja for DeepSpeed, even when its environment was never activated.
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
