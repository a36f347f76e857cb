"""A login node whose own cluster is not the one that runs the job, so that every command needs -M."""

import subprocess

import pytest

from batchyard.slurm.executor import submit_and_wait_lines

from support.user import User, all_logs, attempts, read_json, wait_until

PROFILE = """
slurm_cluster: mini
queues: [{partition: boost_usr_prod, constraint: fast|slow, node: {gpus: 4, gpu_type: a100, cores: 32}}]
"""
JOB = ("action=command", "cluster=far", "resources.gpus_per_node=1")


@pytest.fixture(scope="module")
def login_env(shared_cluster):
    for node, features in ((1, "nvme"), (2, "slow"), (3, "fast,nvme")):
        settings = [f"{kind}Features={features}" for kind in ("Available", "Active")]
        shared_cluster.call("scontrol", "update", f"NodeName=127.0.1.{node}", *settings)
    with shared_cluster.login_of_another() as env:
        yield env


@pytest.fixture
def visitor(tmp_path, cluster, login_env):
    user = User(tmp_path, login_env)
    user.write("conf/cluster/far.yaml", PROFILE)
    return user


def test_a_run_is_submitted_followed_cancelled_and_resumed(visitor, cluster):
    refusal = visitor.run(*JOB, "command.line=true", "cluster.slurm_cluster=mimi", status=2).stderr
    assert "cluster.slurm_cluster=mimi" in refusal and "Clusters: front, mini." in refusal
    with cluster.closed():
        run = visitor.submit(*JOB, "command.line=echo $SLURMD_NODENAME", "cluster.sbatch.constraint=nvme")
        status = visitor.status(run)
        assert (status["state"], [status["job_id"]]) == ("pending", cluster.queue())
        assert visitor.json("cancel", run.name)[0]["state"] == "cancelled" and not cluster.queue()
        visitor.run("resume", run.name)
        assert "gpu:a100:1" in cluster.call("squeue", "--noheader", "--format=%b")
        # Only that cluster's accounting knows of this end.
        cluster.call("scancel", "--me")
        wait_until(lambda: visitor.status(run)["reason"] == "cancelled in Slurm", 30)
    visitor.run("resume", run.name, "wait=true")
    assert (attempts(run)[-1] / "rank-0.log").read_text() == "127.0.1.3\n"


@pytest.mark.slowest
@pytest.mark.parametrize("requeue", ["true", "false"])
def test_a_run_goes_on_in_a_further_job(visitor, cluster, requeue):
    line = (
        "command.line=[ -e again ] && exit; trap 'touch again; exit 75' USR2; touch ready; while :; do sleep 0.1; done"
    )
    run = visitor.submit(*JOB, line, f"cluster.requeue={requeue}")
    wait_until((visitor.cwd / "ready").exists)
    cluster.call("scancel", "--batch", "--signal=USR2", *cluster.queue())
    assert visitor.wait(run)["state"] == "completed", all_logs(run)
    assert len({read_json(attempt / "job.json")["id"] for attempt in attempts(run)}) == (1 if requeue == "true" else 2)


@pytest.mark.slowest
def test_limits_dependencies_and_the_build_job_are_that_clusters(visitor, cluster, tiny_model):
    draft = visitor.json("doctor", "cluster=slurm", "cluster.slurm_cluster=mini", "model.name=null", "dry_run=true")
    assert (draft["profile"]["slurm_cluster"], draft["profile"]["account"]) == ("mini", "test_project")
    assert {queue["node"]["gpus"] for queue in draft["profile"]["queues"]} == {4}

    words = ("cluster=slurm", "cluster.slurm_cluster=mini")
    with cluster.closed():
        visitor.run("experiment=mt-train", f"model.name={tiny_model}", *words, "prepare.ahead=true")
        assert "afterok" in cluster.call("squeue", "--noheader", "--format=%E")
        full = visitor.run(*JOB, "command.line=true", "env.N=1,2", "cluster.max_submitted=2", status=2)
        assert "2 are there" in full.stderr
        cluster.empty()

    visitor.write("job.sh", "#!/bin/bash\n#SBATCH --job-name=build\nsleep 2; touch built")
    subprocess.run(["bash", "-c", submit_and_wait_lines(visitor.cwd, "build", "mini")], env=visitor.env, check=True)
    assert (visitor.cwd / "built").exists()
