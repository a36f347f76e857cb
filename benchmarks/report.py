"""How long `report` takes on 10,000 runs beside `status`, and how much memory the page of a million steps takes.

    PYTHONPATH=tests .venv/bin/python benchmarks/report.py [--runs N] [--keep FOLDER]

The runs are copies of one real run of `mt-train`, each with a seed and a learning rate of its own. Times are CPU
seconds, which is what a login node limits.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from batchyard.spec.storage import dump_spec, load_spec

from support.tiny_model import write_tiny_model
from support.user import User, read_rows


def measure(user: User, *words: str) -> tuple[float, float]:
    """Return a command's CPU seconds and peak megabytes."""
    process = user.start(*words, stdout=subprocess.DEVNULL, stderr=None)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def copy_run(run: Path, root: Path, count: int) -> Path:
    spec = load_spec(run / "spec.yaml")
    for number in range(count):
        copy = root / f"runs/mt-train-{number:010x}"
        shutil.copytree(run, copy, ignore=shutil.ignore_patterns("model", "checkpoints", "*.log", "spec.yaml"))
        trainer = spec.trainer.model_copy(update={"seed": number // 10, "learning_rate": (1 + number % 10) / 1e4})
        (copy / "spec.yaml").write_text(dump_spec(spec.model_copy(update={"trainer": trainer})))
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--keep", type=Path, help="work in this new folder, and leave it for a profiler")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        user = User(folder := options.keep or Path(scratch))
        model = write_tiny_model(folder / "tiny")
        run = user.submit("experiment=mt-train", f"model.name={model}", "trainer.max_steps=20")
        copy_run(run, folder / "many", options.runs)
        rounds = [[measure(user, command, "--root=many") for command in ("status", "report")] for _ in range(3)]
        status, report = (statistics.median(seconds for seconds, _ in own) for own in zip(*rounds, strict=True))
        print(f"{options.runs:,} runs: status {status:.2f} s, report {report:.2f} s ({report / status:.1f} times)")
        print(f"That report takes {rounds[0][1][1]:.0f} MB")

        row = read_rows(run / "metrics.jsonl")[1]
        with (copy_run(run, folder / "long", 1) / "metrics.jsonl").open("w") as file:
            file.writelines(json.dumps(row | {"step": step, "loss": 9 / step**0.1}) + "\n" for step in range(1, 10**6))
        seconds, megabytes = measure(user, "report", "--root=long", "--html=page.html")
        print(f"The page of a million steps: {seconds:.1f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
