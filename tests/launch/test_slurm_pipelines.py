"""Pipelines on a real Slurm."""

import shutil
from pathlib import Path

import pytest

from support.toys import by_name, ran, write_pipeline
from support.user import all_logs, attempts, losses, read_json, result, wait_until

NO_REQUEUES = ("cluster=slurm", "cluster.requeue=false")


def dependency(cluster, row):
    return cluster.call("squeue", "--noheader", "--array", f"--jobs={row['job_id']}", "--format=%E").replace(
        "(unfulfilled)", ""
    )


def wait_until_ready(row, attempt=1):
    wait_until(Path(row["dir"], f"attempts/{attempt}/ready").exists)


def test_each_point_waits_for_its_own_and_is_dropped_unstarted_if_that_fails(member, cluster):
    chain = write_pipeline(member, a={}, b={"takes": "from:a", "keys": {"resources": {"nodes": 2}}})
    failing = member.write("fail-2", "")
    with cluster.closed():
        rows = by_name(member.json(chain, "cluster=slurm", "pipeline.a.params.loss=1,2"))
        assert [dependency(cluster, row) for row in rows["b"]] == [f"afterok:{row['job_id']}" for row in rows["a"]]
        assert rows["b"][1]["reason"] == f"waiting for {rows['a'][1]['id']}"
    assert [row["state"] for row in member.wait_for_all()].count("completed") == 2
    wait_until(lambda: not cluster.queue())
    assert not list(member.root.glob(f"sweeps/*/*/slurm-{rows['b'][1]['job_id']}.log"))
    failing.unlink()
    again = member.json("resume", "chain", "pipeline.b.resources.nodes=1", "wait=true")
    assert {row["state"] for row in again} == {"completed"}
    assert read_json(Path(rows["b"][1]["dir"], "attempts/2/started.json"))["placement"]["nodes"] == 1


@pytest.mark.parametrize("is_told", [True, False])
def test_no_run_starts_before_its_own_has_completed_in_a_follow_on_job(member, cluster, is_told):
    """If the waiting job is not told of the follow-on, it starts, and queues itself again."""
    chain, hold = write_pipeline(member, a={}, b={"takes": "from:a"}, c={"takes": "from:b"}), member.write("hold-a", "")
    if not is_told:
        member.write("bin/scontrol", f'#!/bin/sh\n[ $# != 0 ] && exec {shutil.which("scontrol")} "$@"\n').chmod(0o755)
        member.env["PATH"] = f"{member.cwd}/bin:{member.env['PATH']}"
    a, b, _ = member.json(chain, *NO_REQUEUES)
    wait_until_ready(a)
    cluster.call("scancel", "--batch", "--signal=USR2", a["job_id"])
    wait_until_ready(a, 2)
    if is_told:
        cluster.preempt()
        wait_until_ready(a, 3)
    else:
        wait_until(lambda: member.status(Path(b["dir"]))["job_id"] != b["job_id"])
    now = by_name(member.json("status"))
    assert f"afterok:{now['a'][0]['job_id']}" in dependency(cluster, now["b"][0])
    assert (now["b"][0]["job_id"] == b["job_id"]) == is_told
    hold.unlink()
    assert {row["state"] for row in member.wait_for_all()} == {"completed"}, all_logs(Path(b["dir"]))
    assert ran(member) == [*"a" * (2 + is_told), "b", "c"]


def test_a_chain_longer_than_the_submit_limit_queues_itself_job_by_job(member, cluster):
    """The debug QOS takes two jobs from a user. Each run gets the secret that the first job was given."""
    line = {"action": "command", "command": {"line": "[ \\${#HF_TOKEN} = 16 ]"}, "after": ["c"]}
    chain = write_pipeline(member, a={}, b={"takes": "from:a"}, c={"takes": "best:b"}, d={"keys": line})
    member.env["HF_TOKEN"] = "not-a-real-token"
    with cluster.closed():
        words = (*NO_REQUEUES, "cluster.qos=boost_qos_dbg", "resources.time=5m", "pipeline.b.params.loss=2,1")
        rows = member.json(chain, *words)
        assert len(cluster.queue()) == 1 and {row["state"] for row in rows} == {"pending"}
    assert {row["state"] for row in member.wait_for_all()} == {"completed"}
    assert result(Path(rows[3]["dir"]))["took"] == rows[2]["id"]


def test_a_later_run_joins_a_queued_pipeline_and_cancel_takes_what_waits(member, cluster):
    chain = write_pipeline(member, a={}, b={"takes": "from:a"}, aside={})
    with cluster.closed():
        assert "no such key" in member.run(chain, "cluster=slurm", "pipeline.b.trainer.sed=1", status=2).stderr
        assert "Slurm refuses" in member.run(chain, "cluster=slurm", "pipeline.b.resources.nodes=99", status=2).stderr
        assert cluster.queue() == []
        member.run(chain, "cluster=slurm", "pipeline.b=null")
        rows = by_name(member.json(chain, "cluster=slurm"))
        assert dependency(cluster, rows["b"][0]) == f"afterok:{rows['a'][0]['job_id']}"
        assert [row["name"] for row in member.json("cancel", rows["a"][0]["id"])] == ["a", "b"]
        assert len(cluster.queue()) == 1
        member.run("cancel", "chain")
        assert cluster.queue() == []


REAL = """
trainer: {max_steps: 40, save_steps: 5}
resources: {ranks_per_node: 1, gpus_per_node: 1, time: 20m}
recovery: {warning: 5m}
pipeline:
  adapt: {experiment: wiki-pretrain, resources: {nodes: 2}}
  tune:  {experiment: mt-train, model: {name: "from:adapt"}, sweep: {grid: {trainer.learning_rate: [1e-4, 3e-3]}}}
  more:  {experiment: mt-train, peft: lora, model: {name: "best:tune"}, trainer: {max_steps: 4}}
  test:  {experiment: mt-eval, model: {name: "from:more"}, generation: {max_new_tokens: 8}, resources: {time: 10m}}
"""


@pytest.mark.slowest
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("requeue", ["true", "false"])
def test_a_pipeline_with_a_time_limit_and_a_preemption_equals_its_runs_typed_by_hand(
    member, cluster, tiny_model, requeue
):
    member.write("conf/experiment/real.yaml", REAL)
    site = ("cluster=slurm", f"cluster.requeue={requeue}")
    rows = by_name(member.json("experiment=real", f"model.name={tiny_model}", *site))
    adapt, slow, fast, more, test = (Path(row["dir"]) for own in rows.values() for row in own)

    def is_training(run):
        return lambda: read_json(run / "attempts/1/progress.json").get("step")

    wait_until(is_training(adapt), 400)
    cluster.call("scancel", "--batch", "--signal=USR2", rows["adapt"][0]["job_id"])
    wait_until(is_training(fast), 600)
    cluster.preempt()
    assert {row["state"] for row in member.wait_for_all(900)} == {"completed"}
    assert read_json(adapt / "attempts/1/outcome.json")["reason"] == "it reached the time limit"
    assert len(attempts(fast)) == 2 and len(attempts(more)) == 1
    for later, earlier in ((slow, adapt), (fast, adapt), (more, slow), (more, fast), (test, more)):
        ended = read_json(attempts(earlier)[-1] / "outcome.json")["time"]
        assert ended <= read_json(later / "attempts/1/started.json")["time"]

    def by_hand(*words):
        shared = ("resources.ranks_per_node=1", "resources.gpus_per_node=1", "root=by-hand", "wait=true")
        return member.submit(*words, *site, *shared)

    steps = ("trainer.max_steps=40", "trainer.save_steps=5")
    own_adapt = by_hand("experiment=wiki-pretrain", f"model.name={tiny_model}", "resources.nodes=2", *steps)
    own_fast = by_hand("experiment=mt-train", f"model.name={own_adapt.name}", "trainer.learning_rate=3e-3", *steps)
    own_more = by_hand("experiment=mt-train", "peft=lora", f"model.name={own_fast.name}", "trainer.max_steps=4")
    assert (own_adapt.name, own_fast.name) == (adapt.name, fast.name)
    assert result(fast)["eval_loss"] < result(slow)["eval_loss"]
    for own, piped in ((own_adapt, adapt), (own_fast, fast), (own_more, more)):
        assert losses(own) == losses(piped)
