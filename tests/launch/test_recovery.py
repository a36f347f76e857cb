"""Faults in training, each compared with an unbroken run. benchmarks/faults.py runs every fault with every strategy."""

import contextlib
import itertools
import random
import time

import pytest
from safetensors.numpy import load_file

from support import faults
from support.faults import BatchyardScene
from support.tiny_model import write_tiny_model
from support.user import all_logs, attempts, losses, processes_of, rank_process, read_json, wait_until


@pytest.fixture(scope="module")
def dropout_model(tmp_path_factory):
    """Equal losses then show that random numbers are restored too."""
    return write_tiny_model(tmp_path_factory.mktemp("dropout"), attention_dropout=0.1)


@pytest.fixture
def stage(tmp_path_factory, cluster, dropout_model):
    with contextlib.ExitStack() as cleanups:

        def new(strategy, model=dropout_model):
            scene = BatchyardScene(tmp_path_factory.mktemp("scene"), cluster, model, strategy)
            cleanups.push(scene.cleanup)
            return scene

        yield new


def assert_same_weights(run, other):
    weights, expected = (load_file(folder / "model/model.safetensors") for folder in (run, other))
    assert weights.keys() == expected.keys()
    assert all((weights[name] == expected[name]).all() for name in expected)


# By the step at which it strikes: a fault, the steps that it makes run again, and what the logs say.
# A run that is told to stop takes one more step, and saves there even if no checkpoint is due.
FAULTS = {
    "DDP": {
        2: (faults.ctrl_c, [], ["Resuming from checkpoint-3"]),
        5: (faults.node_down, [5], ["Resuming from checkpoint-4"]),
        8: (faults.killed_while_saving, [7, 8, 9], ["checkpoint-8 was not finished", "Resuming from checkpoint-6"]),
    },
    "ZeRO-2": {
        2: (faults.time_limit_brought_forward, [], ["the time limit; it will go on", "Resuming from checkpoint-3"]),
        5: (faults.rank_hung, [5], ["it hung", "in training_step", "in _hold", "Resuming from checkpoint-4"]),
        7: (faults.disk_full, [7, 8, 9], ["the disk is full", "Resuming from checkpoint-6"]),
    },
    "ZeRO-3": {
        # After the first save, which is the slowest: Slurm leaves five seconds.
        3: (faults.preemption, [], ["Slurm requeued it", "Resuming from checkpoint-4"]),
        7: (
            faults.checkpoint_cut_short,
            [5, 6, 7],
            ["rank 1 on 127.0.1.", ": its process died (Killed)", "checkpoint-6 is damaged", "has 1000 bytes"],
        ),
    },
}


@pytest.mark.parametrize("strategy", ["DDP", *(pytest.param(f"ZeRO-{n}", marks=pytest.mark.slowest) for n in (2, 3))])
def test_faults_in_turn_change_no_loss(stage, strategy):
    scene, whole = stage(strategy), stage(strategy)
    can_fill_disk = faults.can_mount(scene.user.root)
    cases = {step: case for step, case in FAULTS[strategy].items() if can_fill_disk or case[0] is not faults.disk_full}
    whole.run = whole.user.submit(*whole.words("resources.ranks_per_node=2", "wait=false"))
    scene.play({step: fault for step, (fault, _, _) in cases.items()})
    assert [scene.wait_for_end(), whole.wait_for_end()] == ["completed"] * 2, all_logs(scene.run)
    assert scene.losses() == whole.losses()
    assert_same_weights(scene.run, whole.run)
    assert scene.steps_lost() == [step for _, lost, _ in cases.values() for step in lost]
    assert len(attempts(scene.run)) == len(cases) + 1
    logs = all_logs(scene.run)
    assert [text for _, _, said in cases.values() for text in said if text not in logs] == [], logs
    wait_until(lambda: not processes_of(scene.run), 20, "every process to end")
    if strategy == "DDP":
        assert f"resume {scene.run.name}" in scene.said
    if strategy == "ZeRO-2":
        if not can_fill_disk:
            pytest.skip("all but the full disk passed, which needs the right to mount a small one")
        assert scene.state_while_full == "failed"


@pytest.mark.parametrize(
    ("fault", "strategy"),
    [(faults.two_ranks_to_one, "ZeRO-3"), pytest.param(faults.one_rank_to_two, "ZeRO-2", marks=pytest.mark.slowest)],
)
def test_resume_on_another_number_of_ranks(stage, run_here, tiny_model, fault, strategy):
    scene = stage(strategy, tiny_model)
    scene.play({5: fault})
    whole = run_here(*scene.words("action=training", "deepspeed=none"))
    assert scene.wait_for_end() == "completed", all_logs(scene.run)
    assert scene.losses() == pytest.approx(losses(whole), abs=1e-5)
    assert scene.steps_lost() == []
    assert {read_json(attempt / "started.json")["placement"]["nodes"] for attempt in attempts(scene.run)} == {1, 2}


@pytest.mark.slowest
@pytest.mark.parametrize("fault", [faults.bad_node, faults.outage_at_time_limit])
def test_a_bad_day_changes_no_loss(stage, fault):
    scene, whole = stage("DDP"), stage("DDP")
    scene.play({5: fault})
    whole.run = whole.user.submit(*whole.words("resources.ranks_per_node=2", "wait=false"))
    assert [scene.wait_for_end(), whole.wait_for_end()] == ["completed"] * 2, all_logs(scene.run)
    assert scene.losses() == whole.losses()


BUG_ON_ONE_RANK = """
from batchyard import connect

def run(spec, context):
    connect(spec, context)
    context.peers.any(1 / (1 - context.rank) > 0)
"""


def test_exception_on_one_rank_fails_the_job_while_its_peer_is_in_a_collective(member, cluster):
    run = member.submit(member.own_action(BUG_ON_ONE_RANK), "cluster=slurm", "resources.nodes=2")
    status = member.wait(run)
    assert cluster.final_state(status["job_id"]) == "FAILED"
    assert (status["state"], status["reason"]) == ("failed", "rank 1: ZeroDivisionError: division by zero")
    assert "Traceback" in member.run("logs", run.name).stdout
    assert len(attempts(run)) == 1
    wait_until(lambda: not processes_of(run), 20, "every process to end")


SLOW_TRAINING = """
import time
from batchyard.training.action import train

def run(spec, context):
    context.step_done = lambda step, total: time.sleep(0.4)
    train(spec, context)
    assert context.attempt.number > 1
"""


@pytest.mark.slow
def test_checkpoints_come_by_time_and_without_them_a_run_never_starts_over(user, cli, tiny_model):
    action = user.own_action(SLOW_TRAINING, "slow_training", "reads: [model, data, prompt, deepspeed]")
    words = "data.max_examples=27 trainer.max_steps=7 trainer.global_batch_size=2 trainer.save_total_limit=null"
    cli(action, f"model.name={tiny_model}", *words.split(), "recovery.save_every=1s", status=1)
    (run,) = (user.root / "runs").iterdir()
    checkpoints = sorted(run.glob("checkpoints/checkpoint-*"))
    steps = [int(path.name.partition("-")[2]) for path in checkpoints]
    assert steps[-1] == 7
    # Four steps take over a second.
    assert all(later - earlier <= 4 for earlier, later in itertools.pairwise([0, *steps]))

    for checkpoint in checkpoints:
        (checkpoint / "optimizer.pt").unlink()
    done = cli("resume", run.name, status=1)
    assert "no whole checkpoint is left (checkpoint-7 is damaged: optimizer.pt is missing" in done.stdout
    assert "Traceback" not in done.stderr
    assert len(losses(run)) == 7
    assert (checkpoints[-1] / "model.safetensors").exists()


@pytest.mark.slowest
def test_soak_twenty_kills_at_random_moments(stage, run_here):
    scene, chance = stage("DDP"), random.Random(0)
    words = ["trainer.max_steps=100", "trainer.save_steps=3", "recovery.max_retries=20"]
    # However late the kills come, the run cannot end before the last: each start gets past one more of these.
    last_steps = range(81, 101)
    for step in last_steps:
        (scene.pacing / f"hold-{step}").touch()
    run = scene.run = scene.user.submit(*scene.words(*words, "wait=false"))
    # These fall among steps and saves, and the others in the start.
    after_a_step = chance.sample(range(1, 21), 10)
    for number in range(1, 21):
        attempt = run / f"attempts/{number}"
        wait_until((attempt / "rank-0.log").exists)
        if number in after_a_step:
            wait_until(lambda attempt=attempt: "total" in read_json(attempt / "progress.json"))
        time.sleep(chance.uniform(0, 0.25))
        rank_process(run, 0).kill()
    for scene.step in last_steps:
        scene.release()
    whole = run_here(*scene.words(*words, "action=training"))
    assert scene.wait_for_end() == "completed"
    assert len(attempts(run)) == 21
    assert len(scene.losses()) == 100
    assert scene.losses() == losses(whole)
    assert_same_weights(run, whole)
