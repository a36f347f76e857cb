"""The memory estimate beside the peak that the fake CUDA device counts, for each shipped model. Not a GPU's figures.

PYTHONPATH=tests .venv/bin/python benchmarks/counts.py

It needs the CPU build of torch and g++, and takes a quarter of an hour on two cores.
"""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from support import fakecuda

RUNS = list(itertools.product(("none", "lora"), fakecuda.LAYOUTS))
ON_ONE_GPU = (
    "action=finetuning data.max_length=2048 trainer.global_batch_size=4 trainer.per_device_train_batch_size=2 "
    "trainer.activation_checkpointing=false"
)


def cell(counted: dict[str, Any]) -> str:
    return f"{counted['peak_gib']:.1f} ({counted['estimate_as_run_gib'] / counted['peak_gib'] - 1:+.0%})"


def row(model: str) -> str:
    trained = [fakecuda.count_training(model, layout, peft) for peft, layout in RUNS]
    decoded = fakecuda.count("decode", model)
    traffic = trained[RUNS.index(("lora", "DDP"))]["elementwise_mb_a_token"]["all"]
    return " | ".join(
        [model, *map(cell, [*trained, decoded]), f"{traffic:.0f}", f"{decoded['kernels_a_token']['all']:.0f}"]
    )


if __name__ == "__main__":
    headings = [f"{'LoRA, ' * (peft == 'lora')}{layout}" for peft, layout in RUNS]
    headings = ["Model", *headings, "Decoding", "Element-wise MB a token, LoRA", "Kernels a decoded token"]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for line in pool.map(row, fakecuda.SHIPPED):
            print(f"| {line} |", flush=True)
    ours, theirs = (fakecuda.count(work, "llama-3.1-8b", *ON_ONE_GPU.split())["peak_gib"] for work in ("train", "trl"))
    print(f"llama-3.1-8b with LoRA on one GPU: {ours:.1f} GiB, and TRL {theirs:.1f}: {ours / theirs:.2f} times")
