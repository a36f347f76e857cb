"""DPO's speed, losses and memory beside the fastest TRL setting, on the GPU if there is one.

PYTHONPATH=tests .venv/bin/python benchmarks/preference.py [WORK...] [--settings precomputed:2 ...]

For each work it tries TRL's settings once. Then batchyard and the fastest take turns, each in a process of its own, on
the same pairs in the same steps. The time is that of one epoch with its reference pass, without loading and tokenizing.
Nothing else should run meanwhile. It needs the data in ../shared.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support.user import SHARED_DATA, User, losses, result

NTREX = ("ntrex/newstest2019-src.eng.txt", "ntrex/newstest2019-ref.hrv.txt")
TATOEBA = ("tatoeba/tatoeba.hrv-eng.eng", "tatoeba/tatoeba.hrv-eng.hrv")
# The files, the pairs in a step, and whether an adapter is trained.
WORKS = {"ntrex": (NTREX, 8, False), "ntrex-lora": (NTREX, 8, True), "tatoeba": (TATOEBA, 16, False)}
# Where TRL's reference log-probabilities come from, and the pairs in a micro-batch.
SETTINGS = [f"precomputed:{size}" for size in (1, 2, 4, 8)] + ["each-step:2", "each-step:4"]
RATE, SEED = 5e-6, 42
# batchyard sets this for itself, so the peer gets it too.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**31 - 1), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


class Stopwatch:
    """Sums the time spent in some methods, and counts the tokens that go through the model's layers."""

    def __init__(self, cpu_time: bool) -> None:
        self._clock, self.seconds, self.computed = time.process_time if cpu_time else time.perf_counter, 0.0, 0

    def watch(self, kind: type, name: str) -> None:
        import torch

        method = getattr(kind, name)

        def count(module: Any, inputs: Any) -> None:
            self.computed += inputs[0].numel() if isinstance(module, torch.nn.Embedding) else 0

        def timed(*arguments: Any, **options: Any) -> Any:
            began = self._clock()
            with torch.nn.modules.module.register_module_forward_pre_hook(count):
                returned = method(*arguments, **options)
            self.seconds += self._clock() - began
            return returned

        setattr(kind, name, timed)


def timed_action(spec: Any, context: Any) -> dict[str, Any]:
    from batchyard.training.preference.action import prefer
    from batchyard.training.recovery import Recovery

    watch = Stopwatch(spec.params["cpu_time"])
    watch.watch(Recovery, "train")
    return prefer(spec, context) | {"seconds": watch.seconds, "computed": watch.computed}


def give_trl_its_gpu_head() -> None:
    """Spare TRL the work that it does only on a CPU.

    On a GPU its head scores the replies alone, and its kernel gets entropy and the like for next to nothing.
    """
    import torch
    from trl.trainer import utils

    score: Callable[..., Any] = utils._ChunkedLogProbFunction.apply

    def only_log_probs(*arguments: Any) -> tuple[Any, ...]:
        log_probs = score(*arguments[:8], ("log_probs",), *arguments[9:])[0]
        zeros = torch.zeros_like(log_probs)
        return log_probs, zeros, None, zeros, zeros.bool(), None

    utils._use_triton, utils._ChunkedLogProbFunction.apply = lambda device: True, only_log_probs


def train_with_trl(job: dict[str, Any]) -> dict[str, Any]:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from batchyard.data_tools.batching import steps_of_epoch
    from batchyard.hpc_tech import devices

    on_gpu, (reference, size) = torch.cuda.is_available(), job["setting"].split(":")
    if not on_gpu:
        give_trl_its_gpu_head()
    # Each step is sorted by length, which leaves the least padding that the same steps allow.
    steps = steps_of_epoch(len(job["pairs"]), job["batch"], SEED, 0)
    pairs = [job["pairs"][index] for step in steps for index in sorted(step, key=job["lengths"].__getitem__)]
    arguments = trl.DPOConfig(
        job["folder"],
        per_device_train_batch_size=int(size),
        gradient_accumulation_steps=job["batch"] // int(size),
        precompute_ref_log_probs=reference == "precomputed",
        train_sampling_strategy="sequential",
        pad_to_multiple_of="auto" if on_gpu else None,
        activation_checkpointing=False,
        max_length=None,
        num_train_epochs=1,
        learning_rate=RATE,
        optim="adamw_torch_fused",
        bf16=on_gpu,
        use_cpu=not on_gpu,
        save_strategy="no",
        logging_steps=1,
    )
    watch = Stopwatch(job["cpu_time"])
    for name in ("_precompute_ref_logps", "train"):
        watch.watch(trl.DPOTrainer, name)
    dtype = torch.bfloat16 if on_gpu and job["lora"] else torch.float32
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.DPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=transformers.AutoTokenizer.from_pretrained(job["model"]),
        peft_config=adapter if job["lora"] else None,
    )
    trainer.train()
    return {
        "seconds": watch.seconds,
        "computed": watch.computed,
        "losses": [row["loss"] for row in trainer.state.log_history if "loss" in row],
        "peak_memory_gib": devices.peak_memory(arguments.device) / 2**30,
    }


def pairs_of(files: list[Path], count: int) -> list[dict[str, str]]:
    """Take sentences from all over a corpus, and reject each reference with its words in reverse order.

    Replies of one length that begin differently are the hardest case: TRL needs no padding, and they share no start.
    """
    sources, targets = (file.read_text().splitlines() for file in files)
    usable = [(source, target) for source, target in zip(sources, targets, strict=True) if " " in target.strip()]
    return [
        {
            "prompt": f"Translate English into Croatian.\nEnglish: {source.strip()}\nCroatian:",
            "chosen": " " + " ".join(target.split()),
            "rejected": " " + " ".join(reversed(target.split())),
        }
        for source, target in usable[:: len(usable) // count][:count]
    ]


def compare(name: str, user: User, options: argparse.Namespace) -> None:
    files, batch, lora = WORKS[name]
    pairs = pairs_of([Path(options.data, file) for file in files], options.steps * (batch := batch * options.scale))
    words = [f"data.path={user.write('pairs.jsonl', json.dumps(pairs))}", f"model.name={options.model}"]
    words += ["action=preference", "data.validation=0", f"peft={'lora' if lora else 'none'}"]
    lengths = [len(row["input_ids"]) for row in user.json("preview", *words, "--limit", 0)]
    words += [f"trainer.global_batch_size={batch}", f"trainer.learning_rate={RATE}", "trainer.save_strategy=no"]
    words += ["action.run=timing:timed_action", f"params.cpu_time={options.cpu_time}", "fresh=true", *options.overrides]
    job = {"pairs": pairs, "lengths": lengths, "batch": batch, "lora": lora, "folder": str(user.cwd / "trl")}
    print(f"\n## {name}: {len(pairs)} pairs of {statistics.mean(lengths):.0f} tokens, in steps of {batch}", flush=True)

    def ours() -> dict[str, Any]:
        return result(run := user.submit(*words)) | {"losses": losses(run)}

    def theirs(setting: str) -> dict[str, Any]:
        path = user.write("job.json", json.dumps(job | vars(options) | {"setting": setting}))
        done = subprocess.run([sys.executable, __file__, "--trl", path], env=user.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    tried = {}
    for setting in options.settings if len(options.settings) > 1 else ():
        tried[setting] = (found := theirs(setting))["seconds"]
        print(f"TRL {setting}: {found['seconds']:.1f} s, {found['peak_memory_gib']:.2f} GiB", flush=True)
    best = min(tried, key=tried.__getitem__, default=options.settings[0])
    turns = [(ours(), theirs(best)) for _ in range(options.repeats)]
    ratios = sorted(other["seconds"] / own["seconds"] for own, other in turns)
    for label, runs in zip(("batchyard", f"TRL {best}"), zip(*turns, strict=True), strict=True):
        seconds, memory = (statistics.median(run[key] for run in runs) for key in ("seconds", "peak_memory_gib"))
        print(f"{label}: {seconds:.1f} s, {memory:.2f} GiB, {runs[0]['computed']:,} tokens computed", end=", ")
        print("losses", *(f"{loss:.6f}" for loss in runs[0]["losses"]))
    gap = max(abs(a - b) for own, other in turns for a, b in zip(own["losses"], other["losses"], strict=True))
    print(f"{statistics.median(ratios):.2f} times as fast ({ratios[0]:.2f} to {ratios[-1]:.2f})", end="; ")
    print(f"losses differ by up to {gap:.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(WORKS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--settings", nargs="+", default=SETTINGS, help="those of TRL to try")
    parser.add_argument("--overrides", nargs="+", default=[], help="for batchyard's runs")
    parser.add_argument("--data", default=str(SHARED_DATA), help="the folder with ntrex/ and tatoeba/")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the batch size, for a GPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="one thread's processor time, for a busy machine")
    parser.add_argument("--trl", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trl:
        print(json.dumps(train_with_trl(json.loads(Path(options.trl).read_text()))))
        return
    with tempfile.TemporaryDirectory() as folder:
        user = User(Path(folder))
        repository = Path(__file__).resolve().parents[1]
        user.env |= ALLOCATOR | {"PYTHONPATH": f"{repository}:{repository / 'tests'}"}
        if not options.cpu_time:
            del user.env["OMP_NUM_THREADS"], user.env["CUDA_VISIBLE_DEVICES"]
        user.write("timing.py", Path(__file__).read_text())
        for name in options.works:
            compare(name, user, options)


if __name__ == "__main__":
    main()
