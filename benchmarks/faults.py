"""Cause every fault under every strategy, for batchyard and for hydra-submitit-launcher, and print the table.

    PYTHONPATH=tests .venv/bin/python benchmarks/faults.py [--strategies DDP] [--tools batchyard] [--faults preemption]

Filling a disk needs root. Each case has a test cluster of its own.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from batchyard.hpc_tech.ranks import free_port

from support import faults, pacing
from support.cluster import Cluster
from support.tiny_model import write_tiny_model
from support.user import attempts, processes_of, wait_until

FAULTS = [
    faults.time_limit,
    faults.preemption,
    faults.ctrl_c,
    faults.node_down,
    faults.rank_killed,
    faults.rank_hung,
    faults.bad_node,
    faults.outage_at_time_limit,
    faults.rank_never_connects,
    faults.checkpoint_cut_short,
    faults.checkpoint_missing_a_file,
    faults.killed_while_saving,
    faults.disk_full,
    faults.two_ranks_to_one,
    faults.one_rank_to_two,
    faults.exception,
]
# Dropout draws by rank, so only a model without it can agree across numbers of ranks.
WITHOUT_DROPOUT = (faults.two_ranks_to_one, faults.one_rank_to_two)
# Where a fault strikes, if not after step 5.
STEPS = {faults.killed_while_saving: 4, faults.rank_never_connects: 0}
# How long a job of the peer's may take no step before it counts as stuck.
PATIENCE_SECONDS = 120


class PeerScene(faults.Scene):
    """The same faults for a Trainer app that resumes from its last checkpoint, with requeueing turned on."""

    def _start(self, launcher: str, *options: str) -> subprocess.Popen[str]:
        self.user.main = shutil.copy(Path(__file__).parent / "peers/trainer_app.py", self.user.cwd)
        stage = {"DDP": 0, "ZeRO-2": 2, "ZeRO-3": 3}[self.strategy]
        values = [f"+model={self.model}", f"+out={self.user.root}", f"+stage={stage}", f"+port={free_port()}"]
        words = ["-m", f"hydra/launcher={launcher}", *values, *(f"hydra.launcher.{option}" for option in options)]
        process = self.user.start(*words, start_new_session=True)
        self.cleanup.callback(self._end, process)
        return process

    @staticmethod
    def _end(process: subprocess.Popen[str]) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def submit(self, nodes: int, minutes: int = 20) -> None:
        self._start(
            "submitit_slurm", f"nodes={nodes}", f"timeout_min={minutes}", "max_num_timeout=10", "signal_delay_s=30"
        )
        wait_until(self.cluster.queue)

    def start_local(self) -> subprocess.Popen[str]:
        return self._start("submitit_local", "tasks_per_node=2")

    def checkpoint(self, step: int) -> Path:
        return self.user.root / f"checkpoint-{step}"

    def cancel(self) -> None:
        self.cluster.empty()

    def go_on(self, nodes: int = 2) -> None:
        self.submit(nodes)

    def wait_for_end(self) -> str:
        seen, since = None, time.monotonic()
        while self.cluster.queue():
            now = self.steps_run()
            seen, since = now, since if now == seen else time.monotonic()
            if time.monotonic() - since > PATIENCE_SECONDS:
                self.cluster.empty()
                return "stuck"
            time.sleep(1)
        if (self.user.root / "done").exists():
            return "completed"
        job = self.cluster.call("sacct", "--noheader", "--parsable2", "-X", "--format=JobID").split()[-1]
        return f"unfinished; Slurm says {self.cluster.final_state(job)}"

    def losses(self) -> list[float]:
        lines = file.read_text().splitlines() if (file := self.user.root / "losses").exists() else []
        return list({step: float(loss) for step, loss in map(str.split, lines)}.values())


SCENES = {"batchyard": faults.BatchyardScene, "peer": PeerScene}


def play(tool: str, strategy: str, fault: Callable[[Any], None] | None, model: Path, scratch: str) -> dict[str, Any]:
    with Cluster() as cluster:
        scene = SCENES[tool](Path(tempfile.mkdtemp(dir=scratch)), cluster, model, strategy)
        with scene.cleanup:
            scene.play({STEPS.get(fault, 5): fault} if fault else {})
            seen = {"state": scene.wait_for_end(), "lost": len(scene.steps_lost()), "losses": scene.losses()}
            if tool == "batchyard":
                seen["left"] = len(psutil.wait_procs(processes_of(scene.run), timeout=20)[1])
                if seen["state"] != "completed":
                    slurm_state = cluster.final_state(scene.job_id())
                    seen["state"] += f" after {len(attempts(scene.run))} start; Slurm says {slurm_state}"
            return seen


def describe(seen: dict[str, Any], unbroken: dict[str, Any]) -> str:
    left = f", {seen['left']} processes left" if seen.get("left") else ""
    if seen["state"] != "completed":
        return seen["state"] + left
    assert len(seen["losses"]) == pacing.TOTAL_STEPS
    gap = max(abs(one - other) for one, other in zip(seen["losses"], unbroken["losses"], strict=True))
    return f"{seen['lost']} lost, {'same' if gap == 0 else f'off by {gap:.0e}'}{left}"


def main() -> None:
    by_name = {fault.__name__: fault for fault in FAULTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", choices=faults.STRATEGIES, default=list(faults.STRATEGIES))
    parser.add_argument("--tools", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--faults", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument("--at-once", type=int, default=3, help="cases that run side by side")
    options = parser.parse_args()
    columns = [(tool, strategy) for tool in options.tools for strategy in options.strategies]

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.at_once) as pool:
        plain = write_tiny_model(Path(scratch, "plain"))
        dropout = write_tiny_model(Path(scratch, "dropout"), attention_dropout=0.1)
        models = {by_name[name]: plain if by_name[name] in WITHOUT_DROPOUT else dropout for name in options.faults}
        cases = [(None, model) for model in dict.fromkeys(models.values())] + list(models.items())
        results = {
            (fault, model, *column): pool.submit(play, *column, fault, model, scratch)
            for fault, model in cases
            for column in columns
        }
        print(f"| Fault | {' | '.join(f'{tool}, {strategy}' for tool, strategy in columns)} |")
        print("|---" * (len(columns) + 1) + "|")
        for fault, model in models.items():
            cells = []
            for column in columns:
                seen, unbroken = (results[case, model, *column] for case in (fault, None))
                error = seen.exception() or unbroken.exception()
                cells.append(f"not measured: {error!r}" if error else describe(seen.result(), unbroken.result()))
            print(f"| {fault.__name__.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
