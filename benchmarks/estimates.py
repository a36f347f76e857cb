"""How far the time that a dry run predicts is from the time that the run then takes.

PYTHONPATH=tests .venv/bin/python benchmarks/estimates.py

Each case is rehearsed, planned and run with SmolLM2-135M. It needs the data in ../shared.
"""

import tempfile
import time
from pathlib import Path

from support.user import SHARED_DATA, User

NTREX = [
    f"data.source={SHARED_DATA}/ntrex/newstest2019-src.eng.txt",
    f"data.target={SHARED_DATA}/ntrex/newstest2019-ref.hrv.txt",
]
TATOEBA = [
    f"data.source={SHARED_DATA}/tatoeba/tatoeba.hrv-eng.eng",
    f"data.target={SHARED_DATA}/tatoeba/tatoeba.hrv-eng.hrv",
]
# What both runs share, what the first adds, and what the predicted one adds.
CASES = {
    "Tatoeba, from a rehearsal": (TATOEBA, ["rehearse=true"], ["trainer.max_steps=25"]),
    "NTREX with LoRA and validation, from a rehearsal": (
        [*NTREX, "action=finetuning", "data.validation=0.016", "trainer.global_batch_size=4"],
        ["rehearse=true"],
        ["trainer.max_steps=30", "trainer.eval_steps=10"],
    ),
    "Two ranks under ZeRO-2, from a shorter run": (
        [*TATOEBA, "resources.ranks_per_node=2", "deepspeed=zero2"],
        ["trainer.max_steps=6"],
        ["trainer.max_steps=20", "trainer.seed=1"],
    ),
}

if __name__ == "__main__":
    print("| Run | Predicted | Real | Error |\n|---|---|---|---|")
    for title, (shared, first, second) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            user = User(Path(folder))
            del user.env["OMP_NUM_THREADS"]
            user.run("experiment=mt-train", *shared, *first)
            (plan,) = user.json("experiment=mt-train", *shared, *second, "dry_run=true")
            predicted, began = plan["estimate"]["seconds"], time.monotonic()
            user.run("experiment=mt-train", *shared, *second)
            real = time.monotonic() - began
            print(f"| {title} | {predicted:.0f} s | {real:.0f} s | {predicted / real - 1:+.0%} |", flush=True)
