"""How long sweeps take to reach the queue, beside hydra-submitit-launcher, and how long `status` takes.

    PYTHONPATH=tests .venv/bin/python benchmarks/submission.py [--one-point]

batchyard plans, checks and queues `mt-train` on SmolLM2-135M; the plugin and the peer queue a function that does
nothing. Each time runs from the command's start until the points are queued. The peer then blocks, and is ended there.
Both start from compiled bytecode, as after `pip install`: an untimed first round writes it.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from support.cluster import Cluster
from support.user import User

APP = Path(__file__).parent / "peers" / "noop_app.py"
OURS = ("experiment=mt-train", "cluster=slurm", "resources.gpus_per_node=1")


def run_to_exit(user: User, *words: str, status: int = 0) -> tuple[float, float]:
    """Run a command, and return its seconds and peak megabytes."""
    began = time.perf_counter()
    process = user.start(*words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(wait_status) == status
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def ours(user: User, points: int) -> float:
    return run_to_exit(user, *OURS, f"trainer.seed=range({points})")[0]


def our_plugin(user: User, points: int) -> float:
    words = ("-m", "hydra/launcher=batchyard", "hydra/sweeper=batchyard", f"+n=range({points})")
    return run_to_exit(User(user.cwd, user.env, shutil.copy(APP, user.cwd)), *words)[0]


def peer(user: User, points: int) -> float:
    words = ("-m", "hydra/launcher=submitit_slurm", "hydra.sweep.dir=sweep", f"+n=range({points})")
    began = time.perf_counter()
    process = User(user.cwd, user.env, APP).start(*words, stdout=subprocess.DEVNULL)
    # It has queued a point once that point's pickle is in place; the last one goes last.
    last = f"*_{points - 1}_submitted.pkl" if points > 1 else "*_submitted.pkl"
    folder = user.cwd / "sweep/.submitit"
    while not any(folder.glob(f"*_{points - 1}/{last}" if points > 1 else f"*/{last}")):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.005 if points == 1 else 0.1)
    seconds = time.perf_counter() - began
    process.kill()
    process.wait()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--one-point", action="store_true", help="stop after the table's first row")
    only_one = parser.parse_args().one_point
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with Cluster() as cluster, cluster.closed(), tempfile.TemporaryDirectory() as scratch:

        def new_user() -> User:
            cluster.empty()
            return User(Path(tempfile.mkdtemp(dir=scratch)), cluster.env)

        def compare(points: int, repeats: int, *tools: Callable[[User, int], float]) -> list[float]:
            rounds = [[tool(new_user(), points) for tool in tools] for _ in range(repeats)]
            return [statistics.median(times) for times in zip(*rounds, strict=True)]

        compare(1, 1, ours, our_plugin, peer)
        print("| Points | batchyard | As a Hydra plugin | hydra-submitit-launcher |\n|---|---|---|---|")
        for points, repeats in ((1, 9), (1000, 3)):
            own, plugin, theirs = compare(points, repeats, ours, our_plugin, peer)
            cells = [f"{seconds:.2f} s ({seconds / theirs:.3f} of the peer's)" for seconds in (own, plugin)]
            print(f"| {points:,} | {' | '.join(cells)} | {theirs:.2f} s |", flush=True)
            if only_one:
                cluster.empty()
                return

        large = [run_to_exit(new_user(), *OURS, "trainer.seed=range(10000)") for _ in range(3)]
        seconds, megabytes = map(statistics.median, zip(*large, strict=True))
        print(f"\n10,000 points: {seconds:.2f} s ({seconds / own:.1f} times 1,000), {megabytes:.0f} MB")
        refusal = run_to_exit(new_user(), *OURS, "trainer.seed=range(1000000)", status=2)[0]
        print(f"A million points are refused in {refusal:.2f} s")
        ours(user := new_user(), 1000)
        seconds = statistics.median(run_to_exit(user, "status")[0] for _ in range(5))
        print(f"status of 1,000 queued runs: {seconds:.2f} s")
        cluster.empty()


if __name__ == "__main__":
    main()
