"""Time training on random models and tokens against TRL, and compare the peak memory with our estimate."""

import dataclasses
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from batchyard.data_tools import batching
from batchyard.data_tools.random_tokens import RandomExamples
from batchyard.launch.doctor import Finding
from batchyard.launch.gpu_check.workspace import Workspace, is_installed
from batchyard.models.checks import model_shape
from batchyard.models.memory import GIB, peak_bytes
from batchyard.models.shape import read_shape
from batchyard.models.source import SAMPLES
from batchyard.runs import files
from batchyard.runs.folder import Run
from batchyard.spec.storage import load_spec
from batchyard.training.memory_checks import memory_settings

# The first step warms up, and is not timed.
_STEPS = 5
# The accepted ratio of the estimate to the peak. Too low an estimate costs a job, and too high only some speed.
_ESTIMATE_RANGE = (0.95, 1.1)


@dataclass(frozen=True)
class Workload:
    """A training job to time: a sample model, its batch size and length, and the GPU memory that it needs."""

    model: str
    lora: bool
    batch: int
    length: int
    # TRL's micro-batch sizes to try without activation checkpointing.
    micro_batches: tuple[int, ...]
    least_gib: float = 0

    def __str__(self) -> str:
        return f"{self.model}, {'LoRA' if self.lora else 'all weights'}, {self.batch} x {self.length:,} tokens"


WORKLOADS = {
    "cuda": [
        Workload("llama-3.2-1b", lora=False, batch=16, length=2048, micro_batches=(4, 8), least_gib=30),
        Workload("llama-3.1-8b", lora=True, batch=8, length=2048, micro_batches=(2, 4), least_gib=23),
    ],
    "cpu": [Workload("tiny", lora=True, batch=4, length=64, micro_batches=(4,))],
}


def check_speed(workspace: Workspace, workload: Workload) -> Iterator[Finding]:
    device = workspace.device
    if device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory < workload.least_gib * GIB:
        yield Finding("speed", "unchecked", f"{workload}: it needs a GPU of {workload.least_gib} GiB.")
        return
    overrides = [
        f"action={'finetuning' if workload.lora else 'training'}", f"model.name=sample:{workload.model}",
        "model.random_weights=true", f"data.random_examples={_STEPS * workload.batch}", "data.validation=0",
        f"data.max_length={workload.length}", f"trainer.global_batch_size={workload.batch}", "trainer.save_strategy=no",
    ]  # fmt: skip
    run = workspace.train(workload.model, overrides)
    metrics = run.metrics()
    mfu = f", MFU {metrics['mfu']:.1%}" if "mfu" in metrics else ""
    rates = f"{metrics['tokens_per_second']:,.0f} tokens/s, {metrics['tflops_per_gpu']:.3g} TFLOP/s{mfu}"
    yield Finding("speed", "ok", f"{workload}: {rates}.")
    yield _check_estimate(run, workload, device)
    yield _compare_with_trl(workspace, workload, metrics["tokens_per_second"])


def _blocks(workload: Workload) -> RandomExamples:
    shape = read_shape(SAMPLES[f"sample:{workload.model}"])
    assert shape
    return RandomExamples(workload.batch, workload.length, shape.vocabulary)


def _check_estimate(run: Run, workload: Workload, device: torch.device) -> Finding:
    """Compare the run's peak memory with the estimate for the micro-batch that it chose."""
    spec, choice = load_spec(run.spec_file), files.read_json(run.dir / "micro_batch.json")["choice"]
    shape, blocks, limit = model_shape(spec), list(_blocks(workload)), batching.MicroBatch(choice["tokens"])
    passes = batching.into_micro_batches(blocks, limit, batching.count_micro_batches(blocks, limit))
    assert shape
    layout = memory_settings(spec, shape, workload.length, on_gpu=device.type == "cuda")
    layout = dataclasses.replace(layout, micro_batch=max(map(len, passes)), recompute=choice["recompute"])
    estimate, peak = peak_bytes(shape, layout) / GIB, run.metrics()["peak_memory_gib"]
    text = f"{workload.model}, micro-batch {layout.micro_batch}: estimated {estimate:.3g} GiB"
    if device.type != "cuda":
        return Finding("memory", "unchecked", f"{text}. On a CPU the peak of {peak:.3g} is mostly Python's own.")
    text += f", and the peak was {peak:.3g} ({estimate / peak - 1:+.0%})."
    return Finding("memory", "ok" if _ESTIMATE_RANGE[0] <= estimate / peak <= _ESTIMATE_RANGE[1] else "warning", text)


def _compare_with_trl(workspace: Workspace, workload: Workload, our_rate: float) -> Finding:
    """Time TRL on the same workload with several settings, and report our speed relative to its best."""
    if missing := [package for package in ("trl", "pandas", "pyarrow") if not is_installed(package)]:
        return Finding("TRL", "unchecked", f"This Python lacks {', '.join(missing)}, which the benchmarks extra has.")
    tries: dict[str, dict[str, Any]] = {f"micro-batch {size}": {"micro_batch": size} for size in workload.micro_batches}
    tries["activation checkpointing"] = {"micro_batch": workload.micro_batches[-1], "activation_checkpointing": True}
    if workspace.device.type == "cuda" and is_installed("liger-kernel"):
        # These come last, since Liger's patches to Transformers cannot be undone.
        tries |= {f"Liger, {name}": settings | {"use_liger_kernel": True} for name, settings in tries.items()}
    rows = [{"input_ids": block.ids.tolist()} for block in _blocks(workload)]
    job = {
        "model": str(SAMPLES[f"sample:{workload.model}"]), "random_weights": True, "lora": workload.lora,
        "tokenizer": str(workspace.tiny_model), "on_gpu": workspace.device.type == "cuda",
        "examples": rows, "batch": workload.batch, "epochs": _STEPS, "settings": list(tries.values()),
        "folder": "trl", "results": "trl.json",
    }  # fmt: skip
    files.write_json(workspace.dir / "job.json", job)
    workspace.python("trl", "-m", "batchyard.launch.gpu_check.trl_peer", "job.json")
    results = dict(zip(tries, files.read_json(workspace.dir / "trl.json"), strict=True))
    tokens = workload.batch * workload.length
    rates = {name: tokens / statistics.fmean(row["epochs"][1:]) for name, row in results.items() if "epochs" in row}
    tried = "; ".join(
        f"{name}: {rates[name]:,.0f} in {row['peak_gib']:.3g} GiB" if name in rates else f"{name}: {row['error'][:60]}"
        for name, row in results.items()
    )
    if not rates:
        return Finding("TRL", "unchecked", f"{workload.model}: no setting ran. {tried}")
    ratio = our_rate / max(rates.values())
    return Finding(
        "TRL", "ok", f"{workload.model}: batchyard is {ratio:.2f} times as fast as its best. Tokens/s: {tried}."
    )
