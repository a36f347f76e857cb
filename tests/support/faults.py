"""Faults, really caused, for the tests and for the benchmark that compares launchers."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil

from . import pacing
from .user import User, losses, wait_until

STRATEGIES = {"DDP": "none", "ZeRO-2": "zero2", "ZeRO-3": "zero3"}


class Scene:
    """A training run of two ranks on two nodes, held after step 5, with checkpoints at steps 2 and 4."""

    def __init__(self, folder, cluster, model, strategy):
        self.cluster, self.model, self.strategy = cluster, model, strategy
        self.pacing = folder / "pacing"
        self.pacing.mkdir(parents=True)
        self.user = User(folder, cluster.env | {"PACING_DIR": str(self.pacing)})
        self.user.root.mkdir()
        self.user.write("pacing.py", Path(pacing.__file__).read_text())
        self.cleanup = contextlib.ExitStack()

    def wait_until_held(self, ranks=2):
        wait_until(lambda: len(list(self.pacing.glob("held-*"))) >= ranks, 240, "the run to reach step 5")

    def release(self):
        (self.pacing / "go").touch()

    def rank(self, index):
        return psutil.Process(int((self.pacing / f"pid-{index}").read_text()))

    def steps_run(self):
        return [int(step) for step in (self.pacing / "steps").read_text().split()]

    def steps_lost(self):
        return len(self.steps_run()) - len(set(self.steps_run()))


class BatchyardScene(Scene):
    def words(self, *more):
        reads = "reads: [model, data, prompt, deepspeed]\nchecks: [batchyard.training.checks:check]"
        self.user.write("conf/action/paced.yaml", f"run: pacing:run\n{reads}\n")
        trainer = (
            f"max_steps={pacing.TOTAL_STEPS} save_steps={pacing.SAVE_STEPS} global_batch_size=7 learning_rate=3e-3"
        )
        trainer += " per_device_train_batch_size=2 weight_decay=0.1"
        return [
            *(
                "action=paced",
                f"model.name={self.model}",
                "data.max_examples=27",
                f"deepspeed={STRATEGIES[self.strategy]}",
            ),
            *(f"trainer.{setting}" for setting in trainer.split()),
            *more,
        ]

    def submit(self, nodes=2, minutes=20, hang_seconds=600):
        where = ["cluster=slurm", f"resources.nodes={nodes}", "resources.gpus_per_node=1", f"resources.time={minutes}"]
        self.run = self.user.submit(*self.words(*where, f"recovery.hang_after={hang_seconds}s"))

    def start_local(self, ranks=2):
        process = self.user.start(*self.words(f"resources.ranks_per_node={ranks}"), start_new_session=True)
        self.wait_until_held(ranks)
        (self.run,) = (self.user.root / "runs").iterdir()
        return process

    def job_id(self):
        return self.user.status(self.run)["job_id"]

    def checkpoint(self, step):
        return self.run / f"checkpoints/checkpoint-{step}"

    def cancel(self):
        self.user.run("cancel", self.run.name)

    def go_on(self, nodes=None):
        self.user.run("resume", self.run.name, "wait=false", *([f"resources.nodes={nodes}"] if nodes else []))

    def wait_for_end(self):
        return self.user.wait(self.run)["state"]

    def losses(self):
        return losses(self.run)


def unbroken(scene):
    scene.release()
    scene.submit()


def time_limit(scene):
    scene.submit(minutes=2)


def preemption(scene):
    scene.submit()
    scene.wait_until_held()
    scene.cluster.preempt()


def ctrl_c(scene):
    process = scene.start_local()
    os.killpg(process.pid, signal.SIGINT)
    scene.said = "".join(process.communicate())
    scene.release()
    scene.go_on()


def node_down(scene):
    """The first node, so that the batch script dies too, with no chance to do anything."""
    scene.submit()
    scene.wait_until_held()
    variables = scene.rank(0).environ()
    node, place = variables["SLURMD_NODENAME"], ("SLURM_CONF", "SLURM_JOB_ID", "SLURMD_NODENAME")
    on_node = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if all(process.environ().get(name) == variables[name] for name in place):
                process.suspend()
                on_node.append(process)
    scene.cluster.call("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    scene.cleanup.callback(scene.cluster.call, "scontrol", "update", f"NodeName={node}", "State=RESUME")
    for process in on_node:
        with contextlib.suppress(psutil.Error):
            process.kill()


def rank_killed(scene, before=lambda: None):
    scene.submit()
    scene.wait_until_held()
    before()
    scene.rank(1).kill()
    scene.release()


def rank_hung(scene):
    scene.submit(hang_seconds=10)
    scene.wait_until_held()
    (scene.pacing / "hang").touch()
    scene.rank(1).suspend()
    scene.release()


def _largest_file(folder):
    return max((path for path in folder.rglob("*optim*") if path.is_file()), key=lambda path: path.stat().st_size)


def checkpoint_cut_short(scene):
    rank_killed(scene, before=lambda: os.truncate(_largest_file(scene.checkpoint(4)), 1000))


def checkpoint_missing_a_file(scene):
    rank_killed(scene, before=lambda: _largest_file(scene.checkpoint(4)).unlink())


def killed_while_saving(scene):
    (scene.pacing / "hold-in-save").touch()
    scene.submit()
    scene.wait_until_held(ranks=1)
    scene.rank(0).kill()


def can_mount(folder):
    mounted = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "test", folder], capture_output=True, check=False
    )
    return mounted.returncode == 0 and subprocess.run(["umount", folder], check=True).returncode == 0


def disk_full(scene):
    root = scene.user.root
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "test", root], check=True)
    scene.cleanup.callback(subprocess.run, ["umount", "--lazy", root], check=True)
    scene.submit()
    scene.wait_until_held()
    # Room for a step's records, and not for a checkpoint.
    (root / "filler").write_bytes(bytes(shutil.disk_usage(root).free - 120_000))
    scene.release()
    scene.state_while_full = scene.wait_for_end()
    wait_until(lambda: not scene.cluster.queue(), 60, "the job to end")
    (root / "filler").unlink()
    scene.go_on()


def _on_other_ranks(scene, before, after):
    scene.submit(nodes=before)
    scene.wait_until_held(ranks=before)
    scene.cancel()
    scene.release()
    scene.go_on(nodes=after)


def two_ranks_to_one(scene):
    _on_other_ranks(scene, 2, 1)


def one_rank_to_two(scene):
    _on_other_ranks(scene, 1, 2)


def exception(scene):
    (scene.pacing / "raise").touch()
    scene.submit()
    scene.wait_until_held()
    scene.released_at = time.monotonic()
    scene.release()
