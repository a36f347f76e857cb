"""A fake CUDA device that runs the GPU paths on the CPU, at full model size, and counts what they do.

It cannot show values, time, fragmentation, or the memory that CUDA and NCCL take for themselves. It runs no kernels of
Triton or bitsandbytes, no offloading, no CUDA graph, and no mixture of experts, whose routing needs values.
"""

import json
import subprocess
import sys

from support.user import REPO, base_environment

# The shapes of the models in conf/model, from the smallest up.
SHIPPED = (
    "qwen3-0.6b",
    "gemma-2-2b",
    "llama-3.2-3b",
    "mistral-7b",
    "llama-3.1-8b",
    "aya-expanse-8b",
    "qwen3-8b",
    "gemma-2-9b",
)
LAYOUTS = {"DDP": "deepspeed=none", "ZeRO-2": "deepspeed=zero2", "ZeRO-3": "deepspeed=zero3"}


def count(work, model, *overrides):
    """Train or decode in a process of its own, since the device must be set up before torch is imported."""
    command = [sys.executable, "-m", "support.fakecuda", work, model, *overrides]
    done = subprocess.run(command, cwd=REPO / "tests", env=base_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def count_training(model, layout, peft):
    """Count two steps of three passes of 2,048 tokens, as rank 0 of 8."""
    sizes = "data.max_length=2048 trainer.per_device_train_batch_size=1 trainer.global_batch_size=24"
    place = "resources.nodes=2 resources.gpus_per_node=4 trainer.activation_checkpointing=false"
    return count("train", model, LAYOUTS[layout], f"peft={peft}", *sizes.split(), *place.split())
