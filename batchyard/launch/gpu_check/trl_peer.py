"""Time TRL's SFTTrainer on tokenized examples, as the baseline of `doctor --gpu` and benchmarks/speed.py.

Run the module with a JSON file that lists settings. Each gets a row in the `results` file that it names.
"""

import gc
import json
import math
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from batchyard.hpc_tech import devices
from batchyard.models.loading import with_random_weights


class Clock(transformers.TrainerCallback):
    """Times each epoch and the first step. With `takes_turns`, the process pauses after each epoch until SIGCONT."""

    def __init__(self, takes_turns: bool) -> None:
        self.takes_turns, self.epochs, self.first_step = takes_turns, list[float](), 0.0

    def on_epoch_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        self.first_step = self.first_step or devices.seconds_since_start(args.device)

    def on_epoch_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self.epochs.append(time.perf_counter() - self.began)
        if self.takes_turns:
            os.kill(os.getpid(), signal.SIGSTOP)


def train(job: dict[str, Any], micro_batch: int, attention: str = "sdpa", **settings: Any) -> dict[str, Any]:
    """Train with one setting, and return the epochs' times, the time to the first step, peak memory and padding."""
    rows, on_gpu = job["examples"], job["on_gpu"]
    per_step = job["batch"]
    if settings.get("packing"):
        # As many optimizer steps to an epoch as without packing.
        packed = trl.pack_dataset(datasets.Dataset.from_list(rows), settings["max_length"], "bfd")
        per_step = math.ceil(len(packed) / (len(rows) / job["batch"]))
    common = {"activation_checkpointing": False, "max_length": None, "optim": "adamw_torch_fused", "bf16": on_gpu}
    if on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        common |= {"bf16": False, "fp16": True}
    arguments = trl.SFTConfig(
        job["folder"],
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=math.ceil(per_step / micro_batch),
        num_train_epochs=job["epochs"],
        use_cpu=not on_gpu,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **common | settings,
    )
    adapter = None
    if job["lora"]:
        import peft

        adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    dtype = devices.DTYPES[devices.resolve_precision("auto", arguments.device) if adapter else "fp32"]
    options = {"dtype": dtype, "attn_implementation": attention}
    if job.get("random_weights"):
        model = with_random_weights(transformers.AutoConfig.from_pretrained(job["model"]), arguments.device, options)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.get("tokenizer", job["model"]))
    clock, dataset = Clock(job.get("takes_turns", False)), datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(
        model, arguments, train_dataset=dataset, processing_class=tokenizer, peft_config=adapter, callbacks=[clock]
    )
    devices.forget_peak_memory(arguments.device)
    computed: list[int] = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].numel()))
    trainer.train()
    padding = 1 - job["epochs"] * sum(len(row["input_ids"]) for row in rows) / sum(computed)
    # In a large corpus, grouping by length leaves almost no padding, so the time spent on it here is not counted.
    charged = 1 - padding if settings.get("train_sampling_strategy") == "group_by_length" else 1
    return {
        "epochs": [seconds * charged for seconds in clock.epochs],
        "first_step": clock.first_step,
        "peak_gib": devices.peak_memory(arguments.device) / 2**30,
        "padding": padding,
    }


if __name__ == "__main__":
    job, results = json.loads(Path(sys.argv[1]).read_text()), []
    for settings in job["settings"]:
        try:
            results.append(train(job, **settings))
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            results.append({"error": f"{type(error).__name__}: {error}".splitlines()[0]})
        gc.collect()
        torch.cuda.empty_cache()
    Path(job["results"]).write_text(json.dumps(results))
