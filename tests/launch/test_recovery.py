"""Faults in training, each compared with an unbroken run. benchmarks/faults.py runs every fault with every strategy."""

import itertools
import random
import signal
import time

import pytest
from safetensors.numpy import load_file

from support import faults
from support.faults import BatchyardScene
from support.tiny_model import write_tiny_model
from support.user import all_logs, attempts, processes_of, rank_process, read_json, wait_until


@pytest.fixture(scope="module")
def dropout_model(tmp_path_factory):
    """Equal losses then show that random numbers are restored too."""
    return write_tiny_model(tmp_path_factory.mktemp("dropout"), attention_dropout=0.1)


@pytest.fixture(scope="module")
def reference(tmp_path_factory, shared_cluster):
    scenes = {}

    def unbroken(model, strategy):
        if (model, strategy) not in scenes:
            scene = scenes[model, strategy] = BatchyardScene(
                tmp_path_factory.mktemp("whole"), shared_cluster, model, strategy
            )
            faults.unbroken(scene)
            assert scene.wait_for_end() == "completed"
        return scenes[model, strategy]

    return unbroken


@pytest.fixture
def stage(tmp_path, cluster, dropout_model):
    scenes = []

    def new(strategy, model=dropout_model):
        scenes.append(BatchyardScene(tmp_path, cluster, model, strategy))
        return scenes[-1]

    yield new
    for scene in scenes:
        scene.cleanup.close()


def assert_same_weights(run, other):
    weights, expected = (load_file(folder / "model/model.safetensors") for folder in (run, other))
    assert weights.keys() == expected.keys()
    assert all((weights[name] == expected[name]).all() for name in expected)


@pytest.mark.parametrize(
    ("fault", "strategy", "lost", "said"),
    [
        (faults.time_limit, "ZeRO-2", 0, ["reached the time limit; it will go on", "Resuming from checkpoint-6"]),
        (faults.preemption, "ZeRO-3", 0, ["Slurm requeued it", "Resuming from checkpoint-6"]),
        (faults.ctrl_c, "DDP", 0, ["Resuming from checkpoint-6"]),
        (faults.node_down, "DDP", 1, ["Resuming from checkpoint-4"]),
        (faults.rank_hung, "ZeRO-2", 1, ["it hung", "in training_step", "pacing.py", "Resuming from checkpoint-4"]),
        (
            faults.checkpoint_cut_short,
            "ZeRO-3",
            3,
            ["rank 1: its process died (Killed)", "checkpoint-4 is damaged", "has 1000 bytes"],
        ),
        (faults.killed_while_saving, "DDP", 2, ["checkpoint-4 was not finished", "Resuming from checkpoint-2"]),
        (faults.disk_full, "ZeRO-2", 2, ["the disk is full", "Resuming from checkpoint-4"]),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_fault_changes_no_loss(stage, reference, dropout_model, fault, strategy, lost, said):
    scene = stage(strategy)
    if fault is faults.disk_full and not faults.can_mount(scene.user.root):
        pytest.skip("filling a disk needs the right to mount a small one")
    fault(scene)
    assert scene.wait_for_end() == "completed", all_logs(scene.run)
    whole = reference(dropout_model, strategy)
    assert scene.losses() == whole.losses()
    assert_same_weights(scene.run, whole.run)
    assert scene.steps_lost() == lost
    logs = all_logs(scene.run)
    assert [text for text in said if text not in logs] == [], logs
    wait_until(lambda: not processes_of(scene.run), 20, "every process to end")
    if fault is faults.ctrl_c:
        assert f"resume {scene.run.name}" in scene.said
    if fault is faults.disk_full:
        assert scene.state_while_full == "failed"


@pytest.mark.parametrize(
    ("fault", "strategy"), [(faults.two_ranks_to_one, "ZeRO-3"), (faults.one_rank_to_two, "ZeRO-2")]
)
def test_resume_on_another_number_of_ranks(stage, reference, tiny_model, fault, strategy):
    scene = stage(strategy, tiny_model)
    fault(scene)
    assert scene.wait_for_end() == "completed", all_logs(scene.run)
    assert scene.losses() == pytest.approx(reference(tiny_model, "DDP").losses(), abs=1e-5)
    assert scene.steps_lost() == 0
    assert {read_json(attempt / "started.json")["placement"]["nodes"] for attempt in attempts(scene.run)} == {1, 2}


def test_exception_on_one_rank_fails_the_job_at_once(stage, cluster):
    scene = stage("ZeRO-2")
    faults.exception(scene)
    status = scene.user.wait(scene.run)
    assert cluster.final_state(status["job_id"]) == "FAILED"
    assert time.monotonic() - scene.released_at < 30
    assert (status["state"], status["reason"]) == ("failed", "rank 1: ZeroDivisionError: a bug on one rank")
    assert "Traceback" in scene.user.run("logs", scene.run.name).stdout
    assert len(attempts(scene.run)) == 1
    assert not processes_of(scene.run)


def test_a_run_never_silently_starts_over(stage):
    scene = stage("DDP")
    process = scene.start_local(ranks=1)
    process.send_signal(signal.SIGINT)
    assert "Go on with" in process.communicate()[0]
    for step in (4, 6):
        (scene.checkpoint(step) / "optimizer.pt").unlink()
    done = scene.user.run("resume", scene.run.name, status=1)
    assert "no whole checkpoint is left (checkpoint-6 is damaged: optimizer.pt is missing" in done.stdout
    assert "Traceback" not in done.stderr
    assert len(scene.losses()) == 6
    assert (scene.checkpoint(6) / "model.safetensors").exists()


def test_checkpoints_by_time(stage):
    scene = stage("DDP")
    scene.release()
    scene.user.env["PACING_SECONDS"] = "0.4"
    run = scene.user.submit(
        *scene.words("trainer.save_steps=null", "recovery.save_every=1s", "trainer.save_total_limit=null")
    )
    steps = sorted(int(path.name.partition("-")[2]) for path in run.glob("checkpoints/checkpoint-*"))
    assert steps[-1] == 9
    # Four steps take over a second.
    assert all(later - earlier <= 4 for earlier, later in itertools.pairwise([0, *steps]))


def test_soak_twenty_kills_at_random_moments(stage, tmp_path_factory, cluster, dropout_model):
    words = ["trainer.max_steps=200", "trainer.save_steps=3", "recovery.max_retries=20"]
    whole = BatchyardScene(tmp_path_factory.mktemp("soak"), cluster, dropout_model, "DDP")
    whole.release()
    whole.run = whole.user.submit(*whole.words(*words))

    scene, chance = stage("DDP"), random.Random(0)
    scene.release()
    scene.user.env["PACING_SECONDS"] = "0.02"
    run = scene.run = scene.user.submit(*scene.words(*words, "wait=false"))
    for number in range(1, 21):
        attempt = run / f"attempts/{number}"
        wait_until((attempt / "rank-0.log").exists)
        # Most kills fall among steps and saves, and some in the start.
        if chance.random() < 0.75:
            wait_until(lambda attempt=attempt: "total" in read_json(attempt / "progress.json"))
        time.sleep(chance.uniform(0, 0.3))
        rank_process(run, 0).kill()
    assert scene.wait_for_end() == "completed"
    assert len(attempts(run)) == 21
    assert len(scene.losses()) == 200
    assert scene.losses() == whole.losses()
    assert_same_weights(run, whole.run)
