"""What holds a step up: saving a checkpoint, and sharding a step's examples over many ranks.

PYTHONPATH=tests .venv/bin/python benchmarks/stalls.py [--model ID]

Training gets one thread, so that a core is left for writing, as beside a GPU. It needs the data in ../shared.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from batchyard.data_tools import batching
from batchyard.data_tools.token_files import StoredExamples

from support.user import SHARED_DATA, User, read_rows, result

NTREX = (
    f"data.source={SHARED_DATA}/ntrex/newstest2019-src.eng.txt data.target={SHARED_DATA}/ntrex/newstest2019-ref.hrv.txt"
)
STEPS, SAVE_STEPS = 17, 3
EXAMPLES, RANKS = 16384, 256


def timed_training(spec: Any, context: Any) -> dict[str, Any]:
    """An action: train, and note when each step ends."""
    from batchyard.training.action import train
    from batchyard.training.saving import Saver

    ends: list[float] = []
    context.step_done = lambda *_: ends.append(time.perf_counter())
    if spec.params["waits"]:
        checkpoint = Saver.checkpoint
        Saver.checkpoint = lambda saver, step, in_background: checkpoint(saver, step, in_background=False)
    return train(spec, context) | {"ends": ends}


def saving(user: User, model: str) -> None:
    user.write("stalls.py", Path(__file__).read_text())
    user.write("conf/action/timed.yaml", "run: stalls:timed_training\nreads: [model, data, prompt, deepspeed]")
    words = f"action=timed model.name={model} {NTREX} data.validation=0 trainer.global_batch_size=4"
    words += f" trainer.max_steps={STEPS} trainer.save_steps={SAVE_STEPS}"
    pauses, steps = {}, {}
    for waits in (True, False):
        run = user.submit(*words.split(), f"params.waits={waits}")
        times = [row["step_time_ms"] / 1000 for row in read_rows(run / "metrics.jsonl")][1:]
        spans = [later - earlier for earlier, later in itertools.pairwise(result(run)["ends"])]
        pauses[waits], steps[waits] = np.subtract(spans, times)[SAVE_STEPS - 1 :: SAVE_STEPS], sum(times)
    for waits, name in ((True, "waiting for the write"), (False, "writing in the background")):
        listed = ", ".join(f"{pause:.2f}" for pause in pauses[waits])
        print(f"{name}: pauses of {listed} s, and {steps[waits]:.1f} s in steps")
    print(f"the median pause is {statistics.median(pauses[False]) / statistics.median(pauses[True]):.0%} as long")


def sharding(user: User) -> None:
    """Time the way from the token files to one rank's micro-batches, without the ranks' exchange of two numbers."""
    dataset = StoredExamples(next(user.root.rglob("train.ends")).parent, "train")
    step, limit = np.random.default_rng(0).integers(len(dataset), size=EXAMPLES), batching.MicroBatch(4096)

    def shard(rank: int) -> list[Any]:
        share = batching.share_of_step(dataset, step, limit, rank, RANKS)
        return batching.into_micro_batches(share, limit, batching.count_micro_batches(share, limit))

    for name, size in (("in groups", batching._GROUP_SIZE), ("all ranks as one group", RANKS)):
        with mock.patch.object(batching, "_GROUP_SIZE", size):
            seconds = statistics.median(timeit.repeat(functools.partial(shard, 0), number=1, repeat=9))
            tokens = [sum(len(one.ids) for batch in shard(rank) for one in batch) for rank in range(RANKS)]
        print(
            f"{name}: {1000 * seconds:.0f} ms; the busiest rank has {max(tokens) / np.mean(tokens) - 1:.1%} more tokens"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    with tempfile.TemporaryDirectory() as folder:
        user = User(Path(folder))
        user.env["PYTHONPATH"] = str(Path(__file__).parents[1] / "tests")
        del user.env["CUDA_VISIBLE_DEVICES"]
        saving(user, parser.parse_args().model)
        sharding(user)
