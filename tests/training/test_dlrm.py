import signal

import numpy as np
import pytest
import yaml

from batchyard.training.dlrm.schedule import learning_rate_at
from batchyard.training.dlrm.settings import DlrmSpec

from support.user import all_logs, attempts, losses, read_json, read_rows, result, wait_until

# Without a warm-up, Adagrad's first steps magnify rounding. A resume must also find its place in it.
SMALL = (
    "experiment=dlrm-cpu",
    "dlrm.table_rows=[50,300,400,5000]",
    "dlrm.multi_hot=[2,1,1,3]",
    "dlrm.global_batch_size=128",
    "dlrm.max_steps=400",
    "dlrm.warmup_steps=100",
)


def write_days(folder, sizes=(700, 900, 500)):
    """In Criteo's binary form. A click follows the first sparse feature, whose ids lie far outside its table."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for day, size in enumerate(sizes):
        ids = random.integers(0, 20, (size, 26), dtype=np.int32) - 2_000_000_000
        np.save(folder / f"day_{day}_sparse.npy", ids)
        np.save(folder / f"day_{day}_dense.npy", random.random((size, 13), dtype=np.float32))
        np.save(folder / f"day_{day}_labels.npy", ids[:, :1] % 2)
    return folder


@pytest.mark.slowest
def test_two_ranks_stopped_and_resumed_on_one_learn_what_one_rank_does(user):
    alone = user.submit(*SMALL)
    metrics, timed = result(alone), [row["step_time_ms"] for row in read_rows(alone / "metrics.jsonl")[10:]]
    assert abs(metrics["auroc_before"] - 0.5) < 0.1 and metrics["auroc"] > 0.85
    assert metrics["records_per_second"] == pytest.approx(128 * 390 / (sum(timed) / 1000))

    process = user.start(*SMALL, "resources.ranks_per_node=2")
    (run,) = wait_until(lambda: {path.parent for path in user.root.glob("runs/*/metrics.jsonl")} - {alone})
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert user.status(run)["state"] == "interrupted"
    assert {rank for ranks in read_json(attempts(run)[0] / "sharding.json").values() for rank in ranks} == {0, 1}
    stopped_at = len(losses(run))
    user.run("resume", run.name, "resources.ranks_per_node=1")
    assert f"Resuming from checkpoint-{stopped_at}." in all_logs(run)
    assert losses(run) == pytest.approx(losses(alone), abs=1e-4)
    resumed = [row["step_time_ms"] for row in read_rows(run / "metrics.jsonl")[stopped_at + 10 :]]
    assert result(run)["step_time_ms"] == pytest.approx(np.mean(resumed))
    assert result(run)["auroc"] == pytest.approx(metrics["auroc"], abs=0.01)


@pytest.mark.slowest
def test_criteo_on_two_nodes(member):
    words = ("dlrm.global_batch_size=128", "dlrm.max_steps=60", "dlrm.validation_records=500", "dlrm.precision=tf32")
    path = write_days(member.cwd / "criteo")
    run = member.submit("experiment=dlrm-cpu", f"dlrm.path={path}", *words, "cluster=slurm", "resources.nodes=2")
    assert member.wait(run)["state"] == "completed", all_logs(run)
    (row,) = member.json("report")
    assert row["auroc"] > 0.95 > row["auroc_before"] and row["records_per_second"] > 0
    assert result(run)["precision"] == "fp32"


def test_schedule():
    dlrm = DlrmSpec(learning_rate=1, warmup_steps=4, decay_start=6, decay_steps=4)
    assert [learning_rate_at(step, dlrm) for step in (1, 4, 6, 8, 10, 99)] == [0.25, 1, 1, 0.25, 1e-7, 1e-7]


def test_published_size(cli, planned):
    words = ("experiment=dlrm-v2", "cluster=amd-hpcfund", "cluster.partition=mi3008x")
    (spec,) = planned(*words)
    dlrm = spec["dlrm"]
    assert (sum(dlrm["table_rows"]), sum(dlrm["multi_hot"])) == (204_184_588, 214)
    assert dlrm["global_batch_size"] / spec["placement"]["ranks_per_node"] == 32768
    cli(*words, "dry_run=true")
    assert "take 195 GiB, of 163" in cli(*words, "resources.gpus_per_node=1", "dry_run=true", status=2).stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("resources.ranks_per_node=3", "cannot be split among 3 ranks"),
        ("dlrm.table_rows=[9,9]", "26 sizes for 2 tables"),
        ("dlrm.embedding_dim=16", "must end in dlrm.embedding_dim"),
        ("dlrm.embedding_dim=6", "multiple of 4"),
        ("dlrm.top_layers=[8,2]", "and then 1"),
        ("dlrm.warmup_steps=9 dlrm.decay_steps=9", "before the warm-up's end"),
        ("dlrm.path=nowhere", "no such folder"),
        ("dlrm.path=criteo", "the last day has only 500"),
    ],
)
def test_mistakes(cli, user, words, said):
    write_days(user.cwd / "criteo")
    assert said in cli("action=dlrm", *words.split(), status=2).stderr


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda file: file.unlink(), "day_1_labels.npy cannot be read"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "day_1_labels.npy is cut short"),
        (lambda file: np.save(file, np.zeros(7)), "900 dense, 900 sparse, 7 labels"),
        (lambda file: np.save(file, np.zeros((900, 2))), "shape (900, 2)"),
        (lambda file: np.save(file, np.arange(900)), "other than 0 and 1"),
    ],
)
def test_damaged_day(cli, user, damage, said):
    damage(write_days(user.cwd / "criteo") / "day_1_labels.npy")
    assert said in cli("action=dlrm", "dlrm.path=criteo", status=2).stderr


def test_every_record_counts(user, cli, planned):
    folder, words = write_days(user.cwd / "criteo", (3000, 500)), ("action=dlrm", "dlrm.path=criteo")
    (spec,) = planned(*words)
    user.write("outputs/runs/dlrm-0123456789/spec.yaml", yaml.safe_dump(spec))
    labels = np.load(folder / "day_0_labels.npy")
    labels[1500] ^= 1
    np.save(folder / "day_0_labels.npy", labels)
    assert planned(*words)[0]["fingerprints"] != spec["fingerprints"]
    assert "has changed since this run was submitted" in cli("resume", "dlrm-0123456789", status=2).stderr
