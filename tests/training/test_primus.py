"""Primus itself needs AMD GPUs, so runs here start a stand-in. test_primus_source.py holds the rest to Primus's code."""

import signal

import pytest
import yaml

from support.fake_primus import write_checkout
from support.user import all_logs, attempts, losses, processes_of, read_rows, result, wait_until

pytestmark = pytest.mark.slow

TOKEN = "a-token-for-tests"
MODELS = ("llama3.1-8b", "qwen3-8b", "llama3.1-70b", "qwen3-30b-a3b", "qwen3-235b-a22b")


def words_for(user, backend="megatron", options=""):
    if not (checkout := user.cwd / "Primus").exists():
        write_checkout(checkout)
    given = [
        word if word.startswith(("env.", "primus.", "res")) else f"primus.options.{word}" for word in options.split()
    ]
    return "action=primus", "primus.path=Primus", f"primus.config=examples/{backend}/configs/MI355X/tiny.yaml", *given


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_thirty_rows_plan(dry_run, planned):
    words = ("experiment=" + ",".join(f"primus-{model}" for model in MODELS), "cluster=slurm")
    assert len({row["id"] for row in dry_run(*words)}) == 30
    rows = [
        "{nodes}/{micro_batch_size}/{global_batch_size}".format(**spec["placement"], **spec["primus"]["options"])
        for spec in planned(*words)
    ]
    assert " ".join(rows) == (
        2 * "1/2/16 1/8/256 1/8/1024 2/1/16 2/8/256 2/8/1024 "
        + "4/2/256 4/2/1024 8/4/256 8/4/1024 4/1/16 8/1/16 "
        + "4/1/16 4/8/256 4/8/1024 8/1/16 8/4/256 8/8/1024 "
        + "4/1/16 4/1/256 4/1/1024 8/1/16 8/1/256 8/1/1024"
    )


PIPELINE = "pipeline_model_parallel_size=2 pipeline_model_parallel_layout="


@pytest.mark.parametrize(
    ("backend", "options", "said"),
    [
        ("megatron", "tensor_model_parallel_size=3", "8 GPUs do not divide into tensor 3 × pipeline 1"),
        ("megatron", "env.PRIMUS_TP=8", "does not divide the model's 4 attention heads"),
        ("megatron", "tensor_model_parallel_size=0", "above 0"),
        ("megatron", "micro_batch_size=3", "no multiple of 24, which is the micro-batch 3 × 8 data-parallel ranks"),
        ("megatron", "expert_model_parallel_size=2", "has no experts"),
        ("megatron", "context_parallel_size=2 seq_length=130", "twice the context degree"),
        ("megatron", "pipeline_model_parallel_size=8", "12 layers do not divide into 8"),
        ("megatron", "pipeline_model_parallel_size=2 use_torch_fsdp2=true", "FSDP2 has no pipeline"),
        ("megatron", "num_virtual_stages_per_pipeline_rank=2", "must be above 1"),
        ("megatron", f"{PIPELINE}'Et*4|t*4|t*4,L'", "3 stages do not divide among 2"),
        ("megatron", f"{PIPELINE}'Et*2|(t*3|)*2,t*3,L'", "holds 11 layers, and the model has 12"),
        ("megatron", f"{PIPELINE}Et*6|t*6,L", "its commas make a sweep"),
        ("megatron", f"{PIPELINE}'E(ttt|)*3,tttL' global_batch_size=12", "2 interleaved pipeline ranks"),
        ("megatron", f"{PIPELINE}'Et*6|t*6L' num_virtual_stages_per_pipeline_rank=2", "cannot be given beside"),
        ("megatron", f"{PIPELINE}'Et*6|t*6L' patch_primus_pipeline=true pp_algorithm=v-half", "needs 2 stages"),
        ("megatron", "train_iter=9", "Did you mean train_iters?"),
        ("megatron", "train_iters=2", "none is timed"),
        ("megatron", "lr=fast", "must be a number"),
        ("megatron", "env.HF_TOKEN=abc", "Export it"),
        ("megatron", "primus.backend=torchtitan", "the config is for megatron"),
        ("megatron", "primus.path=null", "primus.path: is required"),
        ("megatron", "primus.path=.", "has no runner/primus-cli"),
        ("megatron", "primus.config=examples/megatron/configs/MI355X/tyny.yaml", "Did you mean tiny.yaml?"),
        ("megatron", "primus.config=runner/.primus.yaml", "no pretraining config"),
        ("megatron", "primus.config=runner/primus-cli", "not valid YAML"),
        ("megatron", "resources.ranks_per_node=8", "starts a process for each GPU itself"),
        ("torchtitan", "steps=9", "Did you mean training.steps?"),
        ("torchtitan", "parallelism.data_parallel_shard_degree=4", "8 GPUs do not divide into"),
        ("torchtitan", "parallelism.expert_parallel_degree=3", "expert 3"),
        ("torchtitan", "training.global_batch_size=24", "the local batch 2 × 8 data-parallel ranks"),
    ],
)
def test_mistakes(cli, user, backend, options, said):
    assert said in cli(*words_for(user, backend, options), status=2).stderr
    assert not user.root.exists()


def test_config_counts_by_its_content_and_its_bases(cli, dry_run, user):
    words = (*words_for(user), "primus.config=mine.yaml")
    user.write("mine.yaml", "extends: [Primus/examples/megatron/configs/MI355X/tiny.yaml, name.yaml]")
    ids = set()
    for name in ("one", "two"):
        user.write("name.yaml", f"exp_name: {name}")
        ids.add(dry_run(*words)[0]["id"])
    assert len(ids) == 2
    for text, said in (
        ("exp_name: ${NOT_SET}", "needs the variable NOT_SET"),
        ("extends: mine.yaml", "extends itself"),
    ):
        user.write("name.yaml", text)
        assert said in cli(*words, status=2).stderr


def test_megatron_on_two_nodes(member, cluster):
    words = (*words_for(member, options="lr=1e-5"), "resources.nodes=2", "resources.gpus_per_node=4")
    member.env |= {"HF_TOKEN": TOKEN}
    config = member.cwd / "Primus/examples/megatron/configs/MI355X/tiny.yaml"
    with cluster.closed():
        run = member.submit(*words, "cluster=slurm", "cluster.node.gpu=MI355X", "primus.numa_binding=true")
        config.write_text("edited while the job waits")
        before = contents(member.cwd / "Primus")
    assert member.wait(run)["state"] == "completed", all_logs(run)
    assert contents(member.cwd / "Primus") == before
    assert not any(TOKEN.encode() in content for content in contents(member.root).values())

    first, second = sorted(attempts(run)[0].glob("primus-*"))
    copy = yaml.safe_load((first / "config.yaml").read_text())
    assert copy["modules"]["pre_trainer"]["overrides"] == {"tensor_model_parallel_size": "${PRIMUS_TP:1}", "lr": 1e-5}
    assert copy["workspace"] == str(run / "primus")
    arguments = f"direct --numa --log_file /dev/null -- train pretrain --config {first}/config.yaml"
    assert (first / "arguments").read_text().split() == arguments.split()
    address = (first / "variables").read_text().split()[3]
    for rank, folder in enumerate((first, second)):
        assert (folder / "variables").read_text() == f"2 {rank} 4 {address} {len(TOKEN)}\n"

    assert losses(run) == [9.1, 9.2, 9.3, 9.4]
    expected = {"step_time_ms": 350, "tflops_per_gpu": 350, "mfu": 350 / 2500}
    expected["tokens_per_second_per_gpu"] = (256 / 0.3 + 256 / 0.4) / 2
    assert {name: member.json("report")[0][name] for name in expected} == pytest.approx(expected)


def test_torchtitan(user):
    metrics = result(user.submit(*words_for(user, "torchtitan", "primus.skip_steps=3")))
    assert (metrics["tokens_per_step"], metrics["tokens_per_second"]) == (2 * 8 * 128, 8 * 1400)
    assert metrics.items() <= user.json("report", "--skip", "3")[0].items()
    expected = {"tokens_per_second_per_gpu": 1400, "step_time_ms": 256 / 1.4, "mfu": 0.04, "memory_share": 0.1}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_failures_say_why(user):
    user.write("rows.csv", "env.FAULT,env.LOSS\nmemory,\nquiet,\n,NAN\n")
    reasons = sorted(row["reason"] for row in user.json(*words_for(user), "sweep.rows=rows.csv", status=1))
    for reason, said in zip(reasons, ("without printing a step", "out of memory", "the loss is nan"), strict=True):
        assert said in reason


def test_container_gets_the_token_by_name_and_is_removed_on_a_stop(user):
    user.write("bin/docker", f'#!/bin/sh\necho "$@" > {user.cwd}/docker-was-told').chmod(0o755)
    user.env |= {"HF_TOKEN": TOKEN, "HOME": str(user.cwd), "PATH": f"{user.cwd}/bin:{user.env['PATH']}"}
    process = user.start(*words_for(user, options="env.FAULT=hang primus.image=primus:1 primus.volumes=[data]"))
    (metrics,) = wait_until(
        lambda: [path for path in user.root.glob("runs/*/metrics.jsonl") if len(read_rows(path)) == 4]
    )
    run = metrics.parent
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert user.status(run)["state"] == "interrupted" and not processes_of(run)
    assert (user.cwd / "docker-was-told").read_text() == "rm --force 4f2a\n"

    folder = attempts(run)[0] / "primus-0"
    options = yaml.safe_load((folder / "launcher.yaml").read_text())["container"]["options"]
    assert (options["ipc"], options["env"]) == ("host", ["NNODES"])
    assert options["volume"] == [f"{path}:{path}" for path in (run, user.cwd / "data")]
    assert {"HF_TOKEN", "FAULT"} <= set((folder / "variables.txt").read_text().split())
