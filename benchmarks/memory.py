"""The memory estimate beside measured peaks: on this machine's device, and AMD-LLM-Reproduce's on MI210s.

PYTHONPATH=tests .venv/bin/python benchmarks/memory.py
"""

import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchyard.models.checks import model_shape
from batchyard.models.memory import GIB, MemorySettings, adapter_parameters, peak_bytes
from batchyard.models.shape import read_shape
from batchyard.models.source import SAMPLES
from batchyard.runs.context import Context
from batchyard.spec.model import PeftSpec
from batchyard.spec.spec import PlannedSpec
from batchyard.training.memory_checks import memory_settings

MICRO = "trainer.per_device_train_batch_size"
ON_CPU = [
    f"{MICRO}=1",
    f"{MICRO}=4",
    f"{MICRO}=4 trainer.activation_checkpointing=true",
    f"{MICRO}=4 peft=lora",
    f"{MICRO}=4 peft=qlora",
    f"{MICRO}=1 resources.ranks_per_node=2",
    f"{MICRO}=1 resources.ranks_per_node=2 deepspeed=zero2",
    f"{MICRO}=1 resources.ranks_per_node=2 deepspeed=zero3",
]
RECOMPUTE = "trainer.activation_checkpointing=true"
# A shipped shape, the length and the micro-batch, and other settings. They need a GPU of 64 GiB.
ON_GPU = [
    ("llama-3.2-1b", 2048, 4, RECOMPUTE),
    ("llama-3.2-1b", 2048, 4, "deepspeed=zero2"),
    ("llama-3.2-1b", 2048, 4, "deepspeed=zero3"),
    ("llama-3.2-1b", 2048, 4, "deepspeed=zero2_offload"),
    ("llama-3.1-8b", 2048, 2, "peft=lora"),
    ("llama-3.1-8b", 2048, 2, "peft=qlora"),
    ("gemma-2-9b", 2048, 1, "peft=lora"),
    ("gemma-2-9b", 8192, 1, f"peft=lora {RECOMPUTE}"),
]


def measure(spec: PlannedSpec, context: Context) -> dict[str, Any]:
    """An action: train, and give the estimate and the peak. On a CPU that is resident memory above the imports'."""
    import peft  # noqa: F401
    import psutil
    import torch

    from batchyard.training.action import train

    before = psutil.Process().memory_info().rss
    train(spec, context)
    on_gpu, shape = torch.cuda.is_available(), model_shape(spec)
    assert shape is not None
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    estimate = peak_bytes(shape, memory_settings(spec, shape, spec.data.block_length, on_gpu=on_gpu))
    return {"measured": torch.cuda.max_memory_allocated() if on_gpu else resident, "estimate": estimate}


def print_row(name: str, estimate: float, measured: float) -> None:
    print(f"| {name} | {estimate / GIB:.2f} | {measured / GIB:.2f} | {estimate / measured - 1:+.0%} |", flush=True)


def published() -> None:
    """Compare the estimate with the published peaks, at length 350 and a micro-batch of 1.

    Those peaks are read as GiB; the fine-tuning rows are taken to be on 3 GPUs too."""
    shape = read_shape(SAMPLES["sample:llama-2-7b"])
    assert shape is not None
    lora: dict[str, Any] = {"adapter_parameters": adapter_parameters(shape, PeftSpec(r=64))}
    offload: dict[str, Any] = {"offload_optimizer": True}
    rows: list[tuple[str, dict[str, Any], float]] = [
        ("ZeRO-2 with offload", {"zero_stage": 2, "recompute": True, **offload}, 15.06),
        ("ZeRO-3", {"zero_stage": 3, "recompute": True}, 40.34),
        ("ZeRO-3 with offload", {"zero_stage": 3, "recompute": True, "offload_parameters": True, **offload}, 4.58),
        ("LoRA", lora, 17.49),
        ("LoRA, ZeRO-2", {"zero_stage": 2, **lora}, 19.22),
        ("LoRA, ZeRO-2 with offload", {"zero_stage": 2, **lora, **offload}, 17.44),
        ("QLoRA", {"quantization": "4bit", **lora}, 8.475),
    ]
    for name, settings, measured in rows:
        layout = MemorySettings(3, 1, 350, half_gradients=True, **settings)
        print_row(f"Llama-2 7B, MI210: {name}", peak_bytes(shape, layout), measured * GIB)


def here() -> None:
    import torch

    from support.user import User, result

    with tempfile.TemporaryDirectory() as folder:
        user = User(Path(folder))
        # Freed tensors go back to the system at once, so that resident memory follows what is allocated.
        user.env |= {"MALLOC_MMAP_THRESHOLD_": "65536"}
        del user.env["OMP_NUM_THREADS"], user.env["CUDA_VISIBLE_DEVICES"]
        user.write("memory.py", Path(__file__).read_text())
        user.write("conf/action/measure.yaml", "run: memory:measure\nreads: [model, data, prompt, deepspeed]")
        # The third step is the first that holds the optimizer's state and accumulates a full batch.
        job = "experiment=wiki-pretrain action=measure data.max_length=128 data.validation=0 trainer.max_steps=3"
        job += " trainer.save_strategy=no trainer.activation_checkpointing=false"
        for name, overrides in gpu_rows() if torch.cuda.is_available() else cpu_rows():
            figures = result(user.submit(*job.split(), *overrides.split()))
            print_row(name, figures["estimate"], figures["measured"])


def cpu_rows() -> Iterator[tuple[str, str]]:
    for settings in ON_CPU:
        name = settings.replace(f"{MICRO}=", "micro-batch ").replace("resources.ranks_per_node=2", "on 2 ranks")
        yield (
            f"SmolLM2-135M, CPU: {name}",
            f"trainer.global_batch_size={4 if f'{MICRO}=1' in settings else 8} {settings}",
        )


def gpu_rows() -> Iterator[tuple[str, str]]:
    for model, length, micro_batch, settings in ON_GPU:
        random = f"model.name=sample:{model} model.random_weights=true data.random_examples=64 data.max_length={length}"
        batches = f"{MICRO}={micro_batch} trainer.global_batch_size={2 * micro_batch}"
        yield f"{model}, GPU: {micro_batch} x {length}, {settings}", f"{random} {batches} {settings}"


if __name__ == "__main__":
    print("| Run | Estimate, GiB | Measured, GiB | Error |\n|---|---|---|---|")
    published()
    here()
