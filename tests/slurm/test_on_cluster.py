"""What is assumed of Slurm, held against a real one."""

import json
import sys

import pytest

from batchyard.runs.processes import user_name
from batchyard.slurm import commands, states

from support.cluster import Cluster
from support.user import all_logs, wait_until

COMMAND = ("action=command", "cluster=slurm")


def said_by_ranks(member, run):
    assert member.wait(run)["state"] == "completed", all_logs(run)
    return [path.read_text().strip() for path in sorted(run.glob("attempts/1/rank-*.log"))]


def test_which_gpus_a_rank_sees(member):
    words = ("resources.gpus_per_node=2", "resources.cpus_per_rank=2", "command.line=echo $CUDA_VISIBLE_DEVICES")
    runs = {
        option: member.submit(*COMMAND, *words, f"cluster.gpu_option={option}", f"env.OPTION={option}")
        for option in ("gres", "gpus-per-node", "gpus-per-task")
    }
    for option, run in runs.items():
        first, second = (set(said.split(",")) for said in said_by_ranks(member, run))
        assert len(first | second) == 2
        assert (first == second) == (option != "gpus-per-task")


def test_ranks_start_where_only_some_variables_are_exported(member):
    run = member.submit(*COMMAND, "cluster.sbatch.export=PATH", "cluster.env.SITES=kept", "command.line=echo $SITES")
    assert said_by_ranks(member, run) == ["kept"]


# Slurm writes the first as 0-20:2, and the second in over 64 characters.
@pytest.mark.parametrize("indices", [list(range(0, 21, 2)), [number * number for number in range(2, 26)]])
def test_an_array_with_gaps_is_read_whole_whatever_the_user_has_set(cluster, monkeypatch, indices):
    for name, value in (cluster.env | {"SCANCEL_NAME": "other", "SQUEUE_STATES": "RUNNING"}).items():
        monkeypatch.setenv(name, value)
    with cluster.closed():
        job_id = cluster.call("sbatch", "--parsable", f"--array={','.join(map(str, indices))}", "--wrap=true")
        assert [task for _, task in states.queued_jobs([user_name()])] == indices
        commands.cancel([job_id])
        assert not cluster.queue()
    wait_until(lambda: [task for _, task in states.ended_jobs([job_id])] == indices, 60, "accounting to show them")


def test_limits_are_those_of_the_association_and_qos_that_a_job_would_get(slurm_installed):
    conf = "PartitionName=capped QOS=cap\nPartitionName=whole OverSubscribe=EXCLUSIVE"
    with Cluster(partitions="main dev", qos="cap", conf=conf) as cluster:
        for change in (
            "modify qos cap set MaxSubmitJobsPerUser=70",
            "modify user where account=test_project set MaxSubmitJobs=50",
            f"add user {user_name()} Account=test_project Partition=dev MaxSubmitJobs=1",
            "add account another",
            f"add user {user_name()} Account=another MaxSubmitJobs=3",
        ):
            cluster.call("sacctmgr", "-i", *change.split())
        code = "import json; from batchyard.slurm.profile import draft_profile; print(json.dumps(draft_profile(None)))"
        profile = json.loads(cluster.call(sys.executable, "-c", code))
    queues = {(queue["partition"], queue["qos"]): queue for queue in profile["queues"]}
    limits = {name: queues[name, "normal"]["max_submitted"] for name in ("main", "dev", "capped")}
    assert (profile["account"], limits) == ("test_project", {"main": 50, "dev": 1, "capped": 70})
    assert queues["dev", "boost_qos_dbg"]["max_submitted"] == 2
    assert {partition for (partition, _), queue in queues.items() if queue.get("whole_nodes")} == {"whole"}


def test_ranks_meet_at_the_first_one_wherever_slurm_puts_it(member):
    backwards = "cluster.srun=['--distribution=arbitrary','--nodelist=127.0.1.4,127.0.1.3,127.0.1.2,127.0.1.1']"
    run = member.submit(*COMMAND, "resources.nodes=4", backwards, "command.line=echo $MASTER_ADDR")
    assert said_by_ranks(member, run) == ["127.0.1.4"] * 4
