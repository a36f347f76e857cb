"""Training speed beside the fastest TRL setting, on the GPU if there is one.

PYTHONPATH=tests .venv/bin/python benchmarks/speed.py [WORK...] [--model ID] [--scale N]

For each work it tries TRL's settings for an epoch each. Then ours and the fastest take turns, an epoch at a time, on
the same tokens; the first epoch warms up. Nothing else should run meanwhile. It needs the data in ../shared.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.user import SHARED_DATA, User, read_rows, result

NTREX = (
    f"data.source={SHARED_DATA}/ntrex/newstest2019-src.eng.txt data.target={SHARED_DATA}/ntrex/newstest2019-ref.hrv.txt"
)
TATOEBA = f"data.source={SHARED_DATA}/tatoeba/tatoeba.hrv-eng.eng data.target={SHARED_DATA}/tatoeba/tatoeba.hrv-eng.hrv"
# batchyard sets this for itself, so the peer gets it too.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**31 - 1), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
PEER = "batchyard.launch.gpu_check.trl_peer"
RECIPE = {"micro_batch": 4, "pad_to_multiple_of": 512, "activation_checkpointing": True}
SETTINGS: dict[str, Any] = {
    "default": lambda size: {"micro_batch": size, "activation_checkpointing": True},
    "plain": lambda size: {"micro_batch": size},
    "grouped": lambda size: {"micro_batch": size, "train_sampling_strategy": "group_by_length"},
    "rebalanced": lambda size: {"micro_batch": size, "train_sampling_strategy": "batch_rebalance"},
    "padding-free": lambda size: {"micro_batch": size, "padding_free": True},
    "packed": lambda size: {"micro_batch": 1, "packing": True, "max_length": size},
    "flash": lambda size: {"micro_batch": size, "padding_free": True, "attention": "flash_attention_2"},
    "liger-grouped": lambda size: SETTINGS["grouped"](size) | {"use_liger_kernel": True},
    "liger-padding-free": lambda size: SETTINGS["padding-free"](size) | {"use_liger_kernel": True},
}
# Also tried on a GPU. Liger is last, since it patches Transformers for good.
ON_GPU = (
    "grouped:16 padding-free:16 flash:16 liger-grouped:8 liger-grouped:16 liger-padding-free:8 liger-padding-free:16"
)


@dataclass(frozen=True)
class Work:
    words: str
    # A name from SETTINGS, and the examples or tokens of a micro-batch.
    tries: str
    examples: int = 32
    batch: int = 16
    with_recipe: bool = False


WORKS = {
    "ntrex": Work(
        NTREX,
        "default:8 plain:1 grouped:2 grouped:4 grouped:8 rebalanced:4 padding-free:2 padding-free:4 padding-free:8 "
        "packed:512",
        with_recipe=True,
    ),
    "ntrex-de": Work(
        f"{NTREX.replace('ref.hrv', 'ref.deu')} data.target_lang=de",
        "grouped:2 grouped:4 grouped:8 rebalanced:4 padding-free:4 packed:512",
    ),
    "ntrex-lora": Work(
        f"{NTREX} peft=lora", "grouped:2 grouped:4 rebalanced:4 padding-free:4 packed:512", with_recipe=True
    ),
    "tatoeba": Work(TATOEBA, "grouped:4 grouped:8 grouped:16 rebalanced:8 padding-free:8 padding-free:16 packed:512"),
    "5-shot": Work(f"{TATOEBA} prompt.shots=5", "grouped:2 grouped:4 padding-free:2", examples=16),
    "text": Work(
        f"data.task=text data.path={SHARED_DATA}/croatian/ud-hr-dev.txt data.max_length=1024",
        "plain:1 plain:2",
        examples=2,
        batch=2,
    ),
}


def take_turns(spec: Any, context: Any) -> dict[str, Any]:
    """An action: train, and stand still after each epoch."""
    from batchyard.training.action import train

    step_done = context.step_done

    def then_wait(step: int, total: int) -> None:
        step_done(step, total)
        if step % spec.params["steps_per_epoch"] == 0:
            os.kill(os.getpid(), signal.SIGSTOP)

    context.step_done = then_wait
    return train(spec, context)


def time_ranks(spec: Any, context: Any) -> dict[str, Any]:
    """An action: train, and note each rank's own processor time in each step's passes. Waiting uses none."""
    import torch

    from batchyard.training.action import train
    from batchyard.training.trainer import StepTrainer

    passes, seconds = StepTrainer.training_step, []

    def timed(*arguments: Any) -> Any:
        began = time.thread_time()
        loss = passes(*arguments)
        seconds.append(time.thread_time() - began)
        return loss

    StepTrainer.training_step = timed
    assert not torch.cuda.is_available(), "a GPU's work does not show in processor time"
    return train(spec, context) | {"seconds": context.peers.gather(seconds)}


def matrix_rate() -> float:
    """Return the best TFLOP/s of one large matrix product."""
    import torch
    from torch.utils.benchmark import Timer

    size, options = (8192, {"device": "cuda", "dtype": torch.bfloat16}) if torch.cuda.is_available() else (2048, {})
    timer = Timer("a @ a", globals={"a": torch.randn(size, size, **options)}, num_threads=torch.get_num_threads())
    return 2 * size**3 / min(timer.timeit(2).mean for _ in range(8)) / 1e12


class Bench:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.user, self.options = User(folder), options
        self.user.env |= ALLOCATOR | {"PYTHONPATH": str(Path(__file__).parents[1] / "tests")}
        del self.user.env["OMP_NUM_THREADS"], self.user.env["CUDA_VISIBLE_DEVICES"]
        self.user.write("speed.py", Path(__file__).read_text())
        for name in ("take_turns", "time_ranks"):
            self.user.write(f"conf/action/{name}.yaml", f"run: speed:{name}\nreads: [model, data, prompt, deepspeed]")

    def words(self, work: Work) -> list[str]:
        common = f"model.name={self.options.model} data.validation=0 trainer.save_strategy=no fresh=true"
        return [*work.words.split(), *common.split(), f"trainer.global_batch_size={work.batch * self.options.scale}"]

    def examples(self, work: Work) -> tuple[list[str], list[dict[str, Any]]]:
        """Return the overrides that choose the first so many examples, and those examples' tokens."""
        words, wanted = self.words(work), work.examples * self.options.scale
        rows = self.user.json("preview", *words, "--limit", wanted + 5)[:wanted]
        if "data.task=text" in words:
            # Random tokens of the same shape, since a count of documents cannot ask for whole blocks.
            words.append(f"data.random_examples={wanted}")
        else:
            words.append(f"data.max_examples={wanted}")
            rows = self.user.json("preview", *words, "--limit", 0)
        return words, [{name: row[name] for name in ("input_ids", "labels")} for row in rows]

    def start_peer(self, job: dict[str, Any], settings: list[dict[str, Any]], **more: Any) -> subprocess.Popen[bytes]:
        results = self.user.cwd / "peer.json"
        job = job | {"settings": settings, "results": str(results), "epochs": 1, "takes_turns": False} | more
        command = [sys.executable, "-m", PEER, self.user.write("job.json", json.dumps(job))]
        with (self.user.cwd / "peer.log").open("w") as log:
            return subprocess.Popen(command, env=self.user.env, stdout=log, stderr=log)

    def results_of(self, peer: subprocess.Popen[bytes]) -> list[dict[str, Any]]:
        assert peer.wait() == 0, (self.user.cwd / "peer.log").read_text()
        return json.loads((self.user.cwd / "peer.json").read_text())

    def compare(self, name: str, work: Work) -> None:
        import torch

        (words, rows), batch = self.examples(work), work.batch * self.options.scale
        tokens, steps = sum(len(row["input_ids"]) for row in rows), -(-len(rows) // batch)
        job = {"examples": rows, "batch": batch, "lora": "peft=lora" in words, "on_gpu": torch.cuda.is_available()}
        job |= {"model": self.options.model, "folder": str(self.user.cwd / "trl")}
        print(f"\n## {name}: {len(rows)} examples of {tokens / len(rows):.0f} tokens, in steps of {batch}")

        tries = [word.split(":") for word in f"{work.tries} {ON_GPU * torch.cuda.is_available()}".split()]
        tried = {f"{kind}:{size}": SETTINGS[kind](int(size) * self.options.scale) for kind, size in tries}
        tried = ({"recipe": RECIPE} if work.with_recipe else {}) | tried
        # The first is run twice, to warm up.
        found = self.results_of(self.start_peer(job, [tried[work.tries.split()[-1]], *tried.values()]))[1:]
        rates = {label: tokens / row["epochs"][0] for label, row in zip(tried, found, strict=True) if "epochs" in row}
        for label, row in zip(tried, found, strict=True):
            print(f"TRL {label}:", row.get("error") or f"{rates[label]:,.0f} tokens/s, {row['padding']:.0%} padding")

        best, epochs = max(rates, key=rates.__getitem__), self.options.repeats + 1
        schedule = [f"trainer.num_train_epochs={epochs}", f"params.steps_per_epoch={steps}"]
        ours = self.user.start("action=take_turns", *words, *schedule, "--json")
        _until_it_stands(ours)
        peer = self.start_peer(job, [tried[best]], epochs=epochs, takes_turns=True)
        _until_it_stands(peer)
        for process in [ours, peer] * (epochs - 1):
            process.send_signal(signal.SIGCONT)
            _until_it_stands(process)
        for process in (ours, peer):
            process.send_signal(signal.SIGCONT)
        (theirs,), run = self.results_of(peer), Path(json.loads(ours.communicate()[0])[0]["dir"])

        logged, metrics = read_rows(run / "metrics.jsonl"), result(run)
        assert metrics["tokens"] == epochs * tokens
        seconds = [sum(row["step_time_ms"] for row in logged[n * steps :][:steps]) / 1000 for n in range(1, epochs)]
        ratios = sorted(other / own for own, other in zip(seconds, theirs["epochs"][1:], strict=True))
        rate, peer_rate = (tokens / statistics.median(times) for times in (seconds, theirs["epochs"][1:]))
        print(f"ours {rate:,.0f} tokens/s, TRL {best} {peer_rate:,.0f}: {statistics.median(ratios):.2f} times", end="")
        print(f" ({ratios[0]:.2f} to {ratios[-1]:.2f})")
        if "recipe" in rates:
            print(f"{rate / rates['recipe']:.1f} times the recipe")
        tflops, most = sum(row["tflop"] for row in logged[:steps]) / statistics.median(seconds), matrix_rate()
        print(f"{tflops:.3f} TFLOP/s: {tflops / most:.0%} of the matrix rate, {most:.3f}")
        print(f"peak memory {metrics['peak_memory_gib']:.2f} GiB, TRL {theirs['peak_gib']:.2f}")
        print(f"first step after {metrics['time_to_first_step_s']:.1f} s, TRL {theirs['first_step']:.1f}", flush=True)

    def balance(self) -> None:
        two = ("resources.ranks_per_node=2", "resources.gpus_per_node=0", "trainer.max_steps=7")
        run = self.user.submit("action=time_ranks", *self.words(WORKS["ntrex"]), *two)
        steps = zip(read_rows(run / "metrics.jsonl"), *result(run)["seconds"], strict=True)
        waits = [abs(one - other) / (row["step_time_ms"] / 1000) for row, one, other in steps][1:]
        print(
            f"\n## two-ranks\nthe earlier rank waits {statistics.mean(waits):.1%} of a step; at most {max(waits):.1%}"
        )


def _until_it_stands(process: subprocess.Popen[Any]) -> None:
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]), process.communicate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=[*WORKS, "two-ranks"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the examples and batches, for a GPU")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options)
        for name in options.works:
            bench.balance() if name == "two-ranks" else bench.compare(name, WORKS[name])
