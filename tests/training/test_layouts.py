"""A step is the same examples on any layout."""

import json
import shutil

import pytest

from batchyard.hpc_tech.ranks import free_port

from support.tiny_model import write_tiny_model
from support.user import losses, read_json, read_rows, result

pytestmark = pytest.mark.slow
TWO = "resources.ranks_per_node=2"
MICRO = "trainer.per_device_train_batch_size"
RECOMPUTE = "trainer.activation_checkpointing=true"


def reloaded_loss(run):
    """The saved model's loss on the pairs that its run held out, by plain Transformers."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(run / "model", output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"], info
    total = tokens = 0
    for pair in read_rows(run / "validation.jsonl"):
        prompt = tokenizer(f"Translate English into Croatian.\nEnglish: {pair['en']}\nCroatian:").input_ids
        target = [*tokenizer(" " + pair["hr"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + target])
        total += model(torch.tensor([prompt + target]), labels=labels).loss.item() * len(target)
        tokens += len(target)
    return total / tokens


@pytest.fixture(scope="module")
def job(tiny_model):
    """22 examples in steps of 7: ranks get unequal shares, and an epoch's last step has 1 example for 2 ranks."""
    settings = "trainer.global_batch_size=7 trainer.learning_rate=3e-3 trainer.weight_decay=0.1 model.precision=fp32"
    return [
        "experiment=mt-train",
        f"model.name={tiny_model}",
        "data.max_examples=27",
        "data.validation=0.2",
        *settings.split(),
    ]


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    return tmp_path_factory.mktemp("plain"), {}


@pytest.fixture
def plain(job, references, run_here):
    """One rank without DeepSpeed, run once for each set of words."""
    root, runs = references
    return lambda *words: runs.get(words) or runs.setdefault(words, run_here(*job, *words, f"root={root}"))


def assert_same_training(run, reference):
    assert len(losses(reference)) == 8
    assert losses(run) == pytest.approx(losses(reference), abs=1e-4)
    for name in ("eval_loss_before", "eval_loss"):
        assert result(run)[name] == pytest.approx(result(reference)[name], abs=1e-4)
    assert reloaded_loss(run) == pytest.approx(result(reference)["eval_loss"], abs=1e-4)
    norms = [[row.get("grad_norm") for row in read_rows(folder / "metrics.jsonl")] for folder in (run, reference)]
    # DeepSpeed reports no norm without ZeRO.
    assert norms[0] == pytest.approx(norms[1], rel=1e-3) or "stage: 0" in (run / "spec.yaml").read_text()


def test_one_rank_learns_at_any_micro_batch(plain):
    metrics = result(plain())
    assert metrics["eval_loss"] < metrics["eval_loss_before"] - 0.1
    assert len({path.stat().st_mode for path in (plain() / "model").iterdir()}) == 1
    assert read_json(plain() / "model/config.json")["use_cache"] is True
    assert_same_training(plain(f"{MICRO}=1", RECOMPUTE, "trainer.logging_steps=3"), plain())


@pytest.mark.parametrize("layout", ["deepspeed=zero0", pytest.param("deepspeed=zero1", marks=pytest.mark.slowest)])
def test_one_rank_under_deepspeed(user, job, plain, layout):
    assert_same_training(user.submit(*job, f"{MICRO}=2", layout), plain())


@pytest.mark.slowest
def test_deepspeed_without_zero_takes_no_extra_step_in_bf16(user, job, plain):
    words = ("trainer.max_steps=2", "trainer.weight_decay=30", "model.precision=bf16")
    assert losses(user.submit(*job, *words, "deepspeed=zero0")) == pytest.approx(losses(plain(*words)), abs=0.005)


@pytest.mark.slowest
def test_own_deepspeed_json(user, job, plain):
    zero = {"stage": 1, "offload_optimizer": {"device": "cpu"}}
    user.write("mine.json", json.dumps({"zero_optimization": zero, "train_batch_size": "auto"}))
    run = user.submit(*job, TWO, f"{MICRO}=2", "deepspeed=mine.json")
    assert_same_training(run, plain())
    assert "offload_optimizer" in (run / "spec.yaml").read_text()


def test_deepspeeds_own_optimizer_follows_the_trainers_keys(user, job, plain):
    optimizer = {"type": "AdamW", "params": {"torch_adam": True}}
    user.write("mine.json", json.dumps({"zero_optimization": {"stage": 1}, "optimizer": optimizer}))
    same = "trainer.weight_decay=0"
    assert_same_training(user.submit(*job, same, "deepspeed=mine.json"), plain(same))


@pytest.mark.slowest
def test_zero3_draws_the_same_random_weights_and_trains_them_alike(user, job, plain):
    random = "model.random_weights=true"
    assert_same_training(user.submit(*job, random, TWO, f"{MICRO}=3", "deepspeed=zero3"), plain(random))


@pytest.mark.slowest
@pytest.mark.parametrize("layout", ["deepspeed=zero2", f"deepspeed=zero3 {RECOMPUTE}"])
def test_lora_is_the_same_under_zero_also_when_resumed_on_one_rank(user, job, plain, layout):
    run = user.submit(*job, "action=finetuning", TWO, f"{MICRO}=2", *layout.split(), "trainer.save_steps=4")
    assert_same_training(run, plain("action=finetuning"))
    (run / "result.json").unlink()
    shutil.rmtree(run / "checkpoints/checkpoint-8")
    assert "Converting checkpoint-4" in user.run("resume", run.name, "resources.ranks_per_node=1").stdout
    assert_same_training(run, plain("action=finetuning"))
    assert not (run / "model/model.safetensors").exists()
    assert result(run)["eval_loss"] < result(run)["eval_loss_before"] - 0.01


@pytest.mark.parametrize(
    "words",
    [
        "action=training",
        "action=finetuning",
        pytest.param("action=finetuning deepspeed=zero3_offload", marks=pytest.mark.slowest),
    ],
)
def test_bf16_with_recomputation_stays_close(user, run_here, job, plain, words):
    submit = user.submit if "deepspeed" in words else run_here
    run = submit(*job, *words.split(), "model.precision=bf16", f"{MICRO}=2", RECOMPUTE)
    assert losses(run) == pytest.approx(losses(plain(words.split()[0])), abs=0.03)
    assert result(run)["eval_loss"] < result(run)["eval_loss_before"] - 0.01


@pytest.mark.slowest
def test_zero2_in_bf16_stays_close_when_its_ranks_sum_their_own_passes(user, job, plain):
    run = user.submit(*job, TWO, f"{MICRO}=1", "model.precision=bf16", "deepspeed=zero2")
    assert read_json(run / "micro_batch.json")["choice"]["sums_locally"]
    assert losses(run) == pytest.approx(losses(plain()), abs=0.03)
    norms = [read_rows(folder / "metrics.jsonl")[0]["grad_norm"] for folder in (run, plain())]
    assert norms[0] == pytest.approx(norms[1], rel=0.01)


RUNS_OUT_OF_MEMORY = """
import torch
from batchyard.training.action import train

def run(spec, context):
    to_float = torch.Tensor.float

    def allocate(tensor):
        # The gradient of a layer's gate, as its sum is first made.
        if context.rank == 1 and tensor.shape == (64, 32) and context.can_stop_cleanly:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return to_float(tensor)

    torch.Tensor.float = allocate
    train(spec, context)
"""


@pytest.mark.slowest
def test_a_rank_that_runs_out_of_memory_while_summing_says_so(user, job):
    action = user.own_action(RUNS_OUT_OF_MEMORY, "runs_out", "reads: [model, data, prompt, deepspeed]")
    user.run(*job, action, TWO, f"{MICRO}=1", "deepspeed=zero2", status=1)
    (run,) = (user.root / "runs").iterdir()
    assert "rank 1" in user.status(run)["reason"]
    assert "memory" in user.status(run)["reason"]
    assert len(list(run.glob("attempts/*"))) == 1


def test_validating_first_does_not_change_what_qlora_learns(run_here, job, tiny_model, tmp_path):
    # bitsandbytes repacks only bf16 layers of this width for inference.
    wide = write_tiny_model(tmp_path / "wide", hidden=128)
    words = [
        *job,
        f"model.name={wide}",
        "action=finetuning",
        "peft=qlora",
        "model.precision=bf16",
        "trainer.max_steps=3",
    ]
    validated = run_here(*words, "data.validation=sample:en-hr-test")
    assert losses(validated) == losses(run_here(*words, "data.validation=0"))
    assert result(validated)["eval_loss"] < result(validated)["eval_loss_before"]
    assert reloaded_loss(validated) == pytest.approx(result(validated)["eval_loss"], rel=0.05)


@pytest.mark.parametrize(
    ("launcher", "layout"),
    [
        (
            "torchrun --nproc-per-node=2 --rdzv-backend=static --master-addr=127.0.0.1 --master-port={port}",
            f"{MICRO}=3",
        ),
        pytest.param(
            "deepspeed --num_gpus 2 --master_addr 127.0.0.1 --master_port {port}",
            "deepspeed=zero2_offload trainer.micro_batch_tokens=150",
            marks=pytest.mark.slowest,
        ),
        ("mpiexec -n 2 python", f"deepspeed=zero3_offload {MICRO}=2"),
    ],
    ids=["torchrun-ddp", "deepspeed-zero2_offload", "mpiexec-zero3_offload"],
)
def test_main_joins_another_launcher_as_one_rank(user, job, plain, launcher, layout):
    done = user.run(*job, *layout.split(), launcher=launcher.format(port=free_port()).split())
    (run,) = (user.root / "runs").iterdir()
    assert_same_training(run, plain())
    assert done.stdout.count("Validation loss") == 1
    assert [entry["rank"] for entry in read_json(run / "attempts/1/devices.json")] == [0, 1]
    assert user.status(run)["state"] == "completed"


def test_two_nodes_of_two_ranks_under_zero2(member, job, plain, cluster):
    member.write("bin/ssh", '#!/bin/sh\ntouch "$0.called"; exit 1\n').chmod(0o755)
    member.env["PATH"] = f"{member.cwd}/bin:{member.env['PATH']}"
    run = member.submit(
        *job,
        "cluster=slurm",
        "resources.nodes=2",
        "resources.gpus_per_node=2",
        "deepspeed=zero2",
        f"{MICRO}=1",
        "wait=true",
    )
    assert_same_training(run, plain())
    assert len(list(run.glob("attempts/1/rank-*.log"))) == 4
    assert cluster.final_state(member.status(run)["job_id"]) == "COMPLETED"
    assert not (member.cwd / "bin/ssh.called").exists()
