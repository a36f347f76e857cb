"""What the settings of a Primus run add to the steps that it prints."""

import math

from batchyard.hpc_tech.peaks import peak_tflops
from batchyard.runs.engine_logs import WARM_UP_STEPS, Row
from batchyard.spec import keys
from batchyard.spec.spec import PlannedSpec
from batchyard.training.primus.settings import PrimusSpec


def skipped_steps(primus: PrimusSpec, settings: keys.Tree) -> int:
    choices = (primus.skip_steps, settings.get("log_avg_skip_iterations"), WARM_UP_STEPS)
    return next(choice for choice in choices if isinstance(choice, int))


def completed(row: Row, tokens_per_step: int, gpus: int) -> Row:
    """Megatron's own lines hold no tokens/s, and TorchTitan's no time."""
    row, pair = dict(row), ("step_time_ms", "tokens_per_second_per_gpu")
    for missing, known in (pair, pair[::-1]):
        if tokens_per_step and row.get(known):
            row.setdefault(missing, 1000 * tokens_per_step / gpus / row[known])
    if "tokens_per_second_per_gpu" in row:
        row["tokens_per_second"] = row["tokens_per_second_per_gpu"] * gpus
    return row


def with_mfu(rates: Row, spec: PlannedSpec) -> Row:
    """Megatron prints none."""
    node = spec.placement.node
    if "mfu" not in rates and "tflops_per_gpu" in rates and (peak := node and peak_tflops(node.gpu or "")):
        return rates | {"mfu": rates["tflops_per_gpu"] / peak, "peak_tflops": peak}
    return rates


def tokens_per_step(primus: PrimusSpec, settings: keys.Tree, gpus: int) -> int:
    """0 where the settings do not tell."""

    def count(key: str) -> int:
        return value if isinstance(value := keys.get(settings, key), int) and value > 0 else 0

    if primus.backend == "megatron":
        return count("global_batch_size") * count("seq_length")
    degrees = (count(f"parallelism.{kind}_parallel_degree") or 1 for kind in ("tensor", "pipeline", "context"))
    batch = count("training.global_batch_size") or count("training.local_batch_size") * gpus // math.prod(degrees)
    return batch * count("training.seq_len")
