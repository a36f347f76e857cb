"""Users' scripts with one line changed meet faults on two ranks, and end with the unchanged script's weights."""

import shutil

import pytest
import yaml

from support import faults, scripts
from support import site as sites
from support.scripts import ScriptScene, weights
from support.tiny_model import write_tiny_model
from support.user import User, all_logs, attempts, losses, processes_of, read_json, result, wait_until

pytestmark = [pytest.mark.slowest, pytest.mark.timeout(1200)]
TIME_LIMIT = faults.time_limit_brought_forward


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Equal weights then show that random numbers are restored too."""
    return write_tiny_model(tmp_path_factory.mktemp("dropout"), attention_dropout=0.1)


@pytest.fixture
def unchanged(tmp_path_factory, laptop_env, model):
    """Starts the unchanged script, and gives a function that holds a run to it."""
    user, ranks = User(tmp_path_factory.mktemp("unchanged"), laptop_env), []

    def compare(run):
        assert [rank.wait() for rank in ranks] == [0, 0]
        assert weights(run / "model") == weights(user.cwd / "final") != weights(model)
        logged = read_json(user.cwd / "out/checkpoint-9/trainer_state.json")["log_history"]
        assert losses(run) == pytest.approx([row["loss"] for row in logged], abs=1e-5)

    def start(kind, *arguments):
        ranks.extend(scripts.start_unchanged(user, kind, model, *arguments))
        return compare

    yield start
    for rank in ranks:
        rank.kill()


# The line, the faults by step, the steps that run again, and what the logs say.
CASES = {
    "Trainer": (
        "python train.py {model} 2>&1 | tee -a log-$RANK && echo $RANK >>ended",
        {2: TIME_LIMIT, 4: faults.preemption, 7: faults.checkpoint_cut_short},
        [6, 7],
        ["Resuming from checkpoint-3", "Slurm requeued it", "checkpoint-6 is damaged", "Resuming from checkpoint-5"],
    ),
    "SFT": ("python train.py {model} zero3.json", {4: TIME_LIMIT}, [], ["Resuming from checkpoint-5"]),
    "DPO": (
        "torchrun train.py {model}",
        {4: TIME_LIMIT, 7: faults.rank_hung},
        [7],
        ["Resuming from checkpoint-5", "it hung", "in _hold", "Resuming from checkpoint-6"],
    ),
}


@pytest.mark.parametrize("kind", CASES)
def test_a_script_ends_as_if_unbroken(kind, tmp_path, cluster, model, unchanged):
    line, struck, lost, said = CASES[kind]
    assert_as_unchanged = unchanged(kind, *["zero3.json"] * ("zero3" in line))
    scene = ScriptScene(tmp_path, cluster, kind, line.format(model=model))
    with scene.cleanup:
        scene.play(struck)
        assert scene.wait_for_end() == "completed", all_logs(scene.run)
    logs = all_logs(scene.run) + str([read_json(one / "outcome.json") for one in attempts(scene.run)])
    assert [text for text in ["the time limit; it will go on", *said] if text not in logs] == [], logs
    assert (scene.steps_lost(), len(attempts(scene.run))) == (lost, len(struck) + 1), logs
    wait_until(lambda: not processes_of(scene.run), 20, "every process to end")
    assert scene.user.status(scene.run)["step"] == result(scene.run)["steps"] == 9
    if "ended" in line:
        assert sorted((tmp_path / "ended").read_text().split()) == ["0", "1"]
    assert_as_unchanged(scene.run)


def test_ctrl_c_saves_behind_a_pipe(tmp_path, cluster, model, unchanged):
    scene = ScriptScene(tmp_path, cluster, "Trainer", f"python train.py {model} | tee -a log-$RANK")
    assert_as_unchanged = unchanged("Trainer")
    scene.play({4: faults.ctrl_c})
    assert scene.wait_for_end() == "completed", all_logs(scene.run)
    assert scene.steps_lost() == [] and f"resume {scene.run.name}" in scene.said
    assert_as_unchanged(scene.run)


def test_grpo_crosses_the_time_limit_at_a_staged_site(tmp_path, cluster, laptop_env, model, unchanged):
    # dill, with which datasets hashes a table, fails on packages that lie under no such name.
    (folder := tmp_path / "with-site-packages").mkdir()
    laptop, home = sites.make_laptop(folder, laptop_env), sites.make_home(tmp_path)
    profile = {"host": "login", "software": sites.make_software(folder), "storage": {"root": "$HOME/runs"}}
    laptop.write(".config/batchyard/cluster/far.yaml", yaml.safe_dump(profile))
    assert_as_unchanged = unchanged("GRPO")
    shutil.copytree(model, laptop.cwd / "tiny")
    scripts.write_project(laptop, "GRPO")
    scene = ScriptScene(tmp_path / "scene", cluster, "GRPO", 'ls "$BATCHYARD_DATA"; python train.py "$BATCHYARD_MODEL"')
    words = scene.words(*scene._on_slurm(2)[1:], "cluster=far", "model.name=tiny", f"env.PACING_DIR={scene.pacing}")
    words.append("data.path=pairs.tsv")
    scene.step, scene.job_id = 4, lambda: cluster.queue()[0]
    (scene.pacing / "hold-4").touch()
    with sites.Sshd(home, sites.offline_environment(cluster)) as sshd:
        laptop.env = sshd.client_env(laptop.env)
        laptop.run("stage", *words)
        scene.run = laptop.submit(*words)
        TIME_LIMIT(scene)
        assert scene.wait_for_end() == "completed", all_logs(scene.run)
        (row,) = laptop.json("report", scene.run.name, "cluster=far")
    assert scene.run.is_relative_to(home) and row["reward"] > 0
    assert scene.steps_lost() == [] and "Resuming from checkpoint-5" in all_logs(scene.run)
    assert_as_unchanged(scene.run)


def test_real_launchers_join_two_nodes_of_two_gpus(member):
    scripts.write_project(member, "Trainer")
    member.write("train.py", 'echo "$RANK of $WORLD_SIZE on $NODE_RANK" >>"$1"')
    launchers = {"torchrun": "torchrun --no_python", "accelerate": "accelerate launch --no_python"}
    shape = ("cluster=slurm", "resources.nodes=2", "resources.gpus_per_node=2")
    runs = [
        member.submit("action=command", f"command.line={scripts.RIG}{launcher} sh train.py {name}.txt", *shape)
        for name, launcher in launchers.items()
    ]
    for name, run in zip(launchers, runs, strict=True):
        assert member.wait(run)["state"] == "completed", all_logs(run)
        started = sorted((member.cwd / f"{name}.txt").read_text().splitlines())
        assert started == [f"{rank} of 4 on {rank // 2}" for rank in range(4)]
