"""Work out from a Primus run's settings the figures that its log does not print."""

import math

from batchyard.hpc_tech.peaks import peak_tflops
from batchyard.runs.engine_logs import WARM_UP_STEPS, Row
from batchyard.spec import keys
from batchyard.spec.spec import PlannedSpec
from batchyard.training.primus.settings import PrimusSpec


def skipped_steps(primus: PrimusSpec, settings: keys.Tree) -> int:
    """Return how many first steps count as warm-up, and are left out of the averages."""
    choices = (primus.skip_steps, settings.get("log_avg_skip_iterations"), WARM_UP_STEPS)
    return next(choice for choice in choices if isinstance(choice, int))


def with_throughput(row: Row, tokens_per_step: int, gpus: int) -> Row:
    """Add tokens per second or the step time to a row that lacks it.

    Megatron's own log lines have no tokens per second, and TorchTitan's have no step time.
    """
    row, pair = dict(row), ("step_time_ms", "tokens_per_second_per_gpu")
    for missing, known in (pair, pair[::-1]):
        if tokens_per_step and row.get(known):
            row.setdefault(missing, 1000 * tokens_per_step / gpus / row[known])
    if "tokens_per_second_per_gpu" in row:
        row["tokens_per_second"] = row["tokens_per_second_per_gpu"] * gpus
    return row


def with_mfu(rates: Row, spec: PlannedSpec) -> Row:
    """Add MFU to a row that lacks it, as Megatron's do, if the GPU's peak TFLOP/s is known."""
    node = spec.placement.node
    if "mfu" not in rates and "tflops_per_gpu" in rates and (peak := node and peak_tflops(node.gpu or "")):
        return rates | {"mfu": rates["tflops_per_gpu"] / peak, "peak_tflops": peak}
    return rates


def tokens_per_step(primus: PrimusSpec, settings: keys.Tree, gpus: int) -> int:
    """Return the global batch size in tokens, or 0 if the settings do not give it."""

    def count(key: str) -> int:
        return value if isinstance(value := keys.get(settings, key), int) and value > 0 else 0

    if primus.backend == "megatron":
        return count("global_batch_size") * count("seq_length")
    degrees = (count(f"parallelism.{kind}_parallel_degree") or 1 for kind in ("tensor", "pipeline", "context"))
    batch = count("training.global_batch_size") or count("training.local_batch_size") * gpus // math.prod(degrees)
    return batch * count("training.seq_len")
