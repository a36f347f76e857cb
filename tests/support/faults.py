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
from .user import User, attempts, losses, wait_until

STRATEGIES = {"DDP": "none", "ZeRO-2": "zero2", "ZeRO-3": "zero3"}
WARNING_MINUTES = 5
_ACTION = """
import pacing

from batchyard.hpc_tech.imports import hidden
from batchyard.training.action import train

def run(spec, context):
    with hidden(*["deepspeed"] * (spec.deepspeed.config is None)):
        return pacing.paced(train, spec, context)
"""


class Scene:
    """A training run of two ranks on two nodes, with a checkpoint every two steps."""

    def __init__(self, folder, cluster, model, strategy):
        self.cluster, self.model, self.strategy = cluster, model, strategy
        self.pacing = folder / "pacing"
        self.pacing.mkdir(parents=True)
        self.user = User(folder, cluster.env | {"PACING_DIR": str(self.pacing)})
        (self.pacing / "steps").touch()
        self.user.root.mkdir()
        self.user.write("pacing.py", Path(pacing.__file__).read_text())
        self.cleanup = contextlib.ExitStack()

    def play(self, faults):
        """Start the run, and strike it with each fault in turn. `faults` is by the step at which the run is held."""
        for step, fault in faults.items():
            (self.pacing / f"{'hold-in-save' if fault is killed_while_saving else 'hold'}-{step}").touch()
        if disk_full in faults.values():
            _mount(self.user.root).check_returncode()
            self.cleanup.callback(subprocess.run, ["umount", "--lazy", self.user.root], check=True)
        first = next(iter(faults.values()), None)
        is_short = first in (time_limit, outage_at_time_limit)
        if first is ctrl_c:
            self.process = self.start_local()
        else:
            self.submit(nodes=1 if first is one_rank_to_two else 2, minutes=2 if is_short else 20)
        for self.step, fault in faults.items():
            fault(self)

    def wait_until_held(self, ranks=2):
        wait_until(lambda: len(list(self.pacing.glob(f"held-{self.step}-*"))) >= ranks, 240, f"step {self.step}")

    def release(self, ranks=(0, 1)):
        for rank in ranks:
            (self.pacing / f"go-{self.step}-{rank}").touch()

    def rank(self, index):
        return psutil.Process(int(str((self.pacing / f"held-{self.step}-{index}").readlink())))

    def steps_run(self):
        return [int(step) for step in (self.pacing / "steps").read_text().split()]

    def steps_lost(self):
        """Those that ran again."""
        steps = self.steps_run()
        return [step for index, step in enumerate(steps) if step in steps[:index]]


class BatchyardScene(Scene):
    def words(self, *more):
        extra = "reads: [model, data, prompt, deepspeed]\nchecks: [batchyard.training.checks:check]"
        trainer = f"max_steps={pacing.TOTAL_STEPS} save_steps={pacing.SAVE_STEPS} global_batch_size=7"
        trainer += " learning_rate=3e-3 per_device_train_batch_size=2 weight_decay=0.1"
        return [
            self.user.own_action(_ACTION, "paced", extra),
            f"model.name={self.model}",
            "data.max_examples=27",
            f"deepspeed={STRATEGIES[self.strategy]}",
            *(f"trainer.{setting}" for setting in trainer.split()),
            *more,
        ]

    @staticmethod
    def _on_slurm(nodes, minutes=20):
        resources = f"nodes={nodes} gpus_per_node=1 ranks_per_node=1 time={minutes}"
        recovery = ["recovery.hang_after=10s", f"recovery.warning={WARNING_MINUTES}m"]
        return ["cluster=slurm", *(f"resources.{setting}" for setting in resources.split()), *recovery]

    def submit(self, nodes, minutes):
        self.run = self.user.submit(*self.words(*self._on_slurm(nodes, minutes)))

    def start_local(self):
        process = self.user.start(*self.words("resources.ranks_per_node=2"), start_new_session=True)
        self.run = wait_until(lambda: next(self.user.root.glob("runs/paced-*"), None))
        return process

    def job_id(self):
        return self.user.status(self.run)["job_id"]

    def checkpoint(self, step):
        return self.run / f"checkpoints/checkpoint-{step}"

    def cancel(self):
        self.user.run("cancel", self.run.name)

    def go_on(self, nodes=2):
        self.user.run("resume", self.run.name, *self._on_slurm(nodes))

    def wait_for_end(self):
        return self.user.wait(self.run)["state"]

    def losses(self):
        return losses(self.run)


def time_limit(scene):
    """The job has two minutes, and is held until they are up."""


def time_limit_brought_forward(scene):
    """Slurm's own warning, with less waiting."""
    scene.wait_until_held()
    job = f"JobId={scene.job_id()}"
    scene.cluster.call("scontrol", "update", job, f"TimeLimit={WARNING_MINUTES}")
    wait_until((attempts(scene.run)[-1] / "stop.json").exists)
    scene.cluster.call("scontrol", "update", job, "TimeLimit=20")


def outage_at_time_limit(scene):
    """The controller is away for two minutes, in which the job's two minutes run out."""
    scene.wait_until_held()
    with scene.cluster.outage():
        time.sleep(120)


def bad_node(scene):
    """From now on, a rank on the second node dies at its first step."""
    scene.wait_until_held()
    (scene.pacing / f"bad-{scene.rank(1).environ()['SLURMD_NODENAME']}").touch()
    scene.release()


def rank_never_connects(scene):
    """In the first start. It is held at step 0, before it connects."""


def preemption(scene):
    scene.wait_until_held()
    scene.cluster.preempt()


def ctrl_c(scene):
    """On a laptop, and the run goes on on the cluster."""
    scene.wait_until_held()
    os.killpg(scene.process.pid, signal.SIGINT)
    scene.said = "".join(scene.process.communicate())
    scene.go_on()


def node_down(scene):
    """The first node, so that the batch script dies too, with no chance to do anything."""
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
    scene.wait_until_held()
    before()
    scene.rank(1).kill()
    scene.release()


def rank_hung(scene):
    scene.wait_until_held()
    scene.rank(1).suspend()
    scene.release(ranks=[0])


def _largest_file(scene):
    """Of the newest checkpoint's optimizer."""
    folder = scene.checkpoint(scene.step - scene.step % pacing.SAVE_STEPS)
    return max((path for path in folder.rglob("*optim*") if path.is_file()), key=lambda path: path.stat().st_size)


def checkpoint_cut_short(scene):
    rank_killed(scene, before=lambda: os.truncate(_largest_file(scene), 1000))


def checkpoint_missing_a_file(scene):
    rank_killed(scene, before=lambda: _largest_file(scene).unlink())


def killed_while_saving(scene):
    scene.wait_until_held(ranks=1)
    scene.rank(0).kill()


def _mount(folder):
    return subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "test", folder], capture_output=True, check=False)


def can_mount(folder):
    return _mount(folder).returncode == 0 and subprocess.run(["umount", folder], check=True).returncode == 0


def disk_full(scene):
    scene.wait_until_held()
    filler = scene.user.root / "filler"
    # Room for a step's records, and not for a checkpoint.
    filler.write_bytes(bytes(shutil.disk_usage(scene.user.root).free - 120_000))
    scene.release()
    scene.state_while_full = scene.wait_for_end()
    wait_until(lambda: not scene.cluster.queue(), 60, "the job to end")
    filler.unlink()
    scene.go_on()


def _on_other_ranks(scene, before, after):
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
    scene.wait_until_held()
    scene.release()
