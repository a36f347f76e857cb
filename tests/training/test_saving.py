"""Checkpoints that are written while training goes on."""

import threading
from types import SimpleNamespace

import pytest

from batchyard.hpc_tech import host_memory
from batchyard.runs.checkpoints import Checkpoints, is_whole
from batchyard.runs.context import Context
from batchyard.runs.folder import Root

from support.user import losses


@pytest.fixture
def saving(tmp_path):
    from batchyard.training.saving import Saver

    context = Context(Root(tmp_path).run("training-0").attempt(1))
    context.attempt.dir.mkdir(parents=True)
    checkpoints = Checkpoints(context, keep=None)
    (staged := checkpoints.staging_dir / "checkpoint-1").mkdir(parents=True)
    placement = SimpleNamespace(ranks_per_node=1, memory_gb=None)
    saver = Saver(checkpoints, placement, lambda seconds: None)
    return SimpleNamespace(saver=saver, placement=placement, staged=staged, final=checkpoints.dir / "checkpoint-1")


@pytest.mark.slow
def test_a_checkpoint_holds_its_own_steps_state_and_counts_only_once_written(saving):
    import torch

    weight, frozen, go = torch.zeros(3), torch.ones(2), threading.Event()
    state = {"embedding": weight, "head": weight.detach(), "frozen": frozen, "groups": [{"lr": 1}]}

    def write(copied):
        assert go.wait(30) and copied["frozen"] is frozen
        torch.save(copied, saving.staged / "state.pt")

    with saving.saver.checkpoint(1, in_background=True):
        saving.saver.write(write, state, unchanging=[frozen])
    weight += 1
    state["groups"][0]["lr"] = 2
    assert not saving.final.exists()
    go.set()
    saving.saver.wait()
    saved = torch.load(saving.final / "state.pt")
    assert is_whole(saving.final)
    assert (saved["embedding"].tolist(), saved["groups"]) == ([0, 0, 0], [{"lr": 1}])
    assert saved["head"].data_ptr() == saved["embedding"].data_ptr()


@pytest.mark.slow
def test_without_room_for_a_copy_the_state_is_written_at_once(saving):
    import torch

    saving.placement.memory_gb = 0.01
    with saving.saver.checkpoint(1, in_background=True):
        saving.saver.write(torch.save, torch.zeros(3), saving.staged / "state.pt")
        assert (saving.staged / "state.pt").exists()
    saving.saver.wait()
    assert is_whole(saving.final)


FAILS_WHILE_SAVING = """
import time
import torch
from batchyard.training.action import train

def run(spec, context):
    save = torch.save
    torch.save = lambda *arguments: time.sleep(0.3) or save(*arguments)
    context.step_done = lambda step, total: 1 / (3 - step)
    try:
        train(spec, context)
    finally:
        torch.save = save
"""


@pytest.mark.slow
def test_a_run_that_fails_first_finishes_the_checkpoint_that_it_is_writing(user, cli, tiny_model):
    action = user.own_action(FAILS_WHILE_SAVING, "fails_while_saving", "reads: [model, data, prompt, deepspeed]")
    words = "data.max_examples=27 trainer.max_steps=5 trainer.global_batch_size=2 trainer.save_steps=2"
    cli(action, f"model.name={tiny_model}", *words.split(), status=1)
    (run,) = (user.root / "runs").iterdir()
    assert is_whole(run / "checkpoints/checkpoint-2")
    assert len(losses(run)) == 3


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7/step_0/memory.max": "max\n", "slurm/job_7/memory.max": "4096\n"}),
        ("5:cpu:/other\n4:memory:/slurm/job_7", {"memory/slurm/job_7/memory.limit_in_bytes": "4096\n"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "4096\n"}),
    ],
)
def test_a_jobs_or_a_containers_memory_limit_is_found(user, own, files):
    user.write("proc/self/cgroup", own)
    for name, text in files.items():
        user.write(f"sys/fs/cgroup/{name}", text)
    assert list(host_memory.cgroup_limits(user.cwd)) == [4096]
