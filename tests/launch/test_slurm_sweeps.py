import shutil

import pytest

from support.user import read_json, result, wait_until

COMMAND = ("action=command", "cluster=slurm", "command.line=echo $N >> ran; [ $N != 13 ]")


def ran(member):
    return sorted(map(int, (member.cwd / "ran").read_text().split()))


def test_points_with_the_same_resources_are_one_throttled_array(member, cluster):
    with cluster.closed():
        rows = member.json(*COMMAND, "env.N=range(3)", "resources.nodes=1,2", "sweep.throttle=2")
        arrays = {row["job_id"].partition("_")[0] for row in rows}
        assert (len(arrays), len(cluster.queue())) == (2, 6)
        assert all("ArrayTaskThrottle=2" in cluster.call("scontrol", "show", "job", array) for array in arrays)
        member.run("cancel", rows[0]["id"])
        assert len(cluster.queue()) == 5
    assert sorted(row["state"] for row in member.wait_for_all()) == ["cancelled"] + ["completed"] * 5


def test_submitting_again_skips_what_is_done_or_queued(member, cluster):
    member.run(*COMMAND, "env.N=1,13", "wait=true", status=1)
    with cluster.closed():
        shells = [member.start(*COMMAND, "env.N=1,13,2,3,4,5") for _ in range(2)]
        assert [(shell.communicate(), shell.returncode)[1] for shell in shells] == [0, 0]
        assert len(cluster.queue()) == 5
        assert "Skipping 6 runs" in member.run(*COMMAND, "env.N=1,13,2,3,4,5").stdout
    member.wait_for_all()
    assert ran(member) == [1, 2, 3, 4, 5, 13, 13]


@pytest.mark.parametrize(
    "limit",
    ["cluster.qos=boost_qos_dbg", "cluster.max_array_size=2", "cluster.qos=boost_qos_dbg cluster.requeue=false"],
)
def test_sweep_beyond_a_limit_runs_to_its_end(member, cluster, limit):
    """The debug QOS takes two jobs from a user."""
    with cluster.closed():
        member.run(*COMMAND, "env.N=13,1,2,3", "resources.time=5m", *limit.split())
        assert 1 <= len(cluster.queue()) <= 2
        assert {row["state"] for row in member.json("status")} == {"pending"}
    assert sorted(row["state"] for row in member.wait_for_all()) == ["completed"] * 3 + ["failed"]
    assert ran(member) == [1, 2, 3, 13]


def test_one_gpu_points_share_a_node(member, cluster):
    line = "command.line=touch up-$N; until [ $(ls up-* | wc -l) -ge 4 ]; do sleep 0.1; done; echo $SLURM_JOB_ID $CUDA_VISIBLE_DEVICES"
    site = ("cluster=leonardo", "cluster.account=test_project", "resources.gpus_per_node=1", "sweep.share_node=true")
    rows = member.json("action=command", *site, line, "env.N=range(4)", "wait=true")
    seen = [member.run("logs", row["id"], "--rank=0").stdout.split() for row in rows]
    assert len({job for job, _ in seen}) == 1
    assert sorted(gpu for _, gpu in seen) == ["0", "1", "2", "3"]


def test_status_of_many_runs_asks_slurm_once(member, cluster):
    with cluster.closed():
        rows = member.json(*COMMAND, "env.N=range(1100)")
        assert len(cluster.queue()) == 1001
        cluster.call("scancel", f"{rows[0]['job_id'].partition('_')[0]}_[500-599]")
        for name in ("squeue", "sacct"):
            member.write(f"bin/{name}", f'#!/bin/sh\necho {name} >> calls\nexec {shutil.which(name)} "$@"\n').chmod(
                0o755
            )
        member.env["PATH"] = f"{member.cwd}/bin:{member.env['PATH']}"
        states = [row["state"] for row in member.json("status")]
        cluster.empty()
    assert states.count("pending") == 1000
    assert (member.cwd / "calls").read_text().split() == ["squeue", "sacct"]


def test_evaluation_follows_training_and_is_dropped_if_that_fails(member, tiny_model):
    training = ("experiment=mt-train", f"model.name={tiny_model}", "trainer.max_steps=4", "trainer.warmup_steps=0")
    follow = ("then=mt-eval", "generation.max_new_tokens=4", "cluster=slurm", "wait=true")
    good, scored, diverged, dropped = member.json(*training, "trainer.learning_rate=1e-3,1e30", *follow, status=1)
    assert [row["state"] for row in (good, scored, diverged, dropped)] == [
        "completed",
        "completed",
        "failed",
        "cancelled",
    ]
    assert result(member.root / "runs" / scored["id"])["examples"] == 8
    assert "is nan at step" in diverged["reason"]
    assert "lower trainer.learning_rate" in diverged["reason"]
    assert dropped["reason"] == f"dropped, because {diverged['id']} did not complete"
    # Asked for by itself, it is the same run.
    alone = ("experiment=mt-eval", f"model.name={good['id']}", "generation.max_new_tokens=4", "cluster=slurm")
    assert member.json(*alone, "dry_run=true")[0]["id"] == scored["id"]


def test_rehearsal_runs_a_few_steps_on_the_debug_queue(member, cluster, tiny_model):
    site = ("cluster=leonardo", "cluster.account=test_project", "resources.gpus_per_node=1", "resources.time=20h")
    run = member.submit("experiment=mt-train", f"model.name={tiny_model}", *site, "rehearse=true")
    assert wait_until(lambda: cluster.call("squeue", "--noheader", "--format=%q %l")) == "boost_qos_dbg 20:00"
    assert member.wait(run)["state"] == "completed"
    assert result(run)["steps"] == 5
    assert read_json(run / "checkpoints/checkpoint-5/manifest.json")["step"] == 5
