"""`action=preference` gives plain TRL's losses on any layout, and survives a time limit."""

import csv
import json
import shutil

import pytest

from batchyard.data_tools.batching import steps_of_epoch
from batchyard.data_tools.inputs import SAMPLES_DIR

from support.user import all_logs, attempts, losses, read_json, read_rows, result, wait_until

pytestmark = pytest.mark.slow
slowest = pytest.mark.slowest
TRAINED, BATCH, RATE = 22, 7, 1e-3
MICRO = "trainer.per_device_train_batch_size"
SMALL = "trainer.micro_batch_tokens=300"
SETTINGS = {
    "dpo": {},
    "cpo": {"method": "cpo"},
    "mixed": {"loss_type": ["ipo", "sft", "apo_zero"], "loss_weights": [0.1, 0.5, 1], "ld_alpha": 0.5, "beta": 0.5},
    "simpo": {"method": "cpo", "loss_type": "simpo", "cpo_alpha": 0.3, "simpo_gamma": 1, "label_smoothing": 0.1},
}


def words_for(name):
    return [f"preference.{key}={json.dumps(value)}" for key, value in SETTINGS[name].items()]


@pytest.fixture(scope="module")
def pairs():
    with (SAMPLES_DIR / "en-hr-preferences.tsv").open() as file:
        rows = list(csv.reader(file, delimiter="\t"))[1:]
    return [{"prompt": f"English: {en}\nCroatian:", "chosen": f" {a}", "rejected": f" {b}"} for en, a, b in rows]


@pytest.fixture(scope="module")
def job(tiny_model, pairs, tmp_path_factory):
    """Steps of 7 pairs: ranks get unequal shares, and an epoch's last step has 1 pair for all ranks."""
    folder = tmp_path_factory.mktemp("pairs")
    for name, part in (("train", pairs[:TRAINED]), ("dev", pairs[TRAINED:])):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
    return [
        "action=preference",
        f"model.name={tiny_model}",
        f"data.path={folder}/train.jsonl",
        f"data.validation={folder}/dev.jsonl",
        *f"trainer.global_batch_size={BATCH} trainer.learning_rate={RATE} trainer.num_train_epochs=2".split(),
        "model.precision=fp32",
    ]


@pytest.fixture(scope="module")
def plain_trl(tiny_model, pairs, tmp_path_factory):
    """What TRL logs when it tokenizes, holds the reference model and trains by itself, with a step in one batch."""
    import datasets
    import peft
    import torch
    import transformers
    import trl
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    from batchyard.spec.model import PeftSpec

    steps = [step.tolist() for epoch in range(2) for step in steps_of_epoch(TRAINED, BATCH, 42, epoch)]
    known = {}

    def train(name, lora=False, adapter=None):
        own = dict(SETTINGS[name])
        kind, config = (CPOTrainer, CPOConfig) if own.pop("method", "") else (trl.DPOTrainer, trl.DPOConfig)
        own |= {"pad_to_multiple_of": None} if kind is trl.DPOTrainer else {}
        own |= {"bf16": False, "activation_checkpointing": False, "logging_steps": 1, "save_strategy": "no"}
        own |= {"use_cpu": True, "learning_rate": RATE, "per_device_eval_batch_size": 99, "report_to": "none"}
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
        lora_keys = PeftSpec().model_dump(exclude={"method"}, exclude_none=True)
        trainer = kind(
            peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model,
            args=config(str(tmp_path_factory.mktemp("trl")), num_train_epochs=1, disable_tqdm=True, **own),
            train_dataset=datasets.Dataset.from_list(pairs[:TRAINED]),
            eval_dataset=datasets.Dataset.from_list(pairs[TRAINED:]),
            processing_class=transformers.AutoTokenizer.from_pretrained(tiny_model),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **lora_keys) if lora else None,
        )
        trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(
            trainer.train_dataset, batch_sampler=steps, collate_fn=trainer.data_collator
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return [row for row in trainer.state.log_history if "loss" in row], trainer.evaluate()

    return lambda *key: known.get(key) or known.setdefault(key, train(*key))


def assert_as_trl(run, expected):
    rows, (logged, closing) = read_rows(run / "metrics.jsonl"), expected
    assert len(logged) == 8 and abs(logged[-2]["loss"] - logged[0]["loss"]) > 0.01
    assert losses(run) == pytest.approx([row["loss"] for row in logged], abs=1e-4)
    assert result(run)["eval_loss"] == pytest.approx(closing["eval_loss"], abs=1e-4)
    assert [row["grad_norm"] for row in rows] == pytest.approx([row["grad_norm"] for row in logged], rel=1e-3)
    for ours, theirs in (("reward_margin", "rewards/margins"), ("logp_rejected", "logps/rejected")):
        assert [row[ours] for row in rows] == pytest.approx([row[theirs] for row in logged], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "lora", "layout"),
    [
        ("dpo", False, SMALL),
        ("cpo", True, f"{MICRO}=2"),
        pytest.param("dpo", True, "trainer.activation_checkpointing=true", marks=slowest),
        pytest.param("cpo", False, SMALL, marks=slowest),
        pytest.param("mixed", False, f"{MICRO}=3", marks=slowest),
        pytest.param("simpo", False, f"{MICRO}=3", marks=slowest),
    ],
)
def test_one_rank_gives_trls_losses(run_here, job, plain_trl, name, lora, layout):
    assert_as_trl(run_here(*job, *words_for(name), layout, *["peft=lora"] * lora), plain_trl(name, lora))


@slowest
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("name", ["dpo", "cpo"])
@pytest.mark.parametrize(("ranks", "zero"), [(2, "none"), (4, "none"), (2, "zero2"), (2, "zero3")])
def test_any_layout_gives_trls_losses(user, job, plain_trl, name, lora, ranks, zero):
    layout = (f"resources.ranks_per_node={ranks}", f"deepspeed={zero}", f"{MICRO}=2")
    assert_as_trl(user.submit(*job, *words_for(name), *layout, *["peft=lora"] * lora), plain_trl(name, lora))


@slowest
def test_an_adapter_that_is_trained_on_is_its_own_reference(run_here, job, plain_trl, tiny_model):
    tuned = run_here("action=finetuning", f"model.name={tiny_model}", "trainer.learning_rate=1e-2")
    run = run_here(*job, f"model.name={tuned.name}", "peft=lora")
    assert_as_trl(run, plain_trl("dpo", False, tuned / "model"))


@slowest
def test_a_model_that_needs_padded_batches_gives_trls_losses(run_here, job, plain_trl, monkeypatch):
    monkeypatch.setattr("batchyard.training.action.why_unsuited", lambda model: "it is asked for")
    assert_as_trl(run_here(*job, f"{MICRO}=3"), plain_trl("dpo", False))


@slowest
def test_qlora_learns_to_prefer(run_here, job):
    run = run_here(*job, "peft=qlora", "model.precision=bf16", "trainer.learning_rate=1e-2")
    assert losses(run)[0] == pytest.approx(0.693, abs=0.02)
    assert read_rows(run / "metrics.jsonl")[-2]["reward_margin"] > 0.05


@slowest
def test_a_run_crosses_the_time_limit_with_the_unbroken_runs_weights(member, cluster, job):
    words = (*job, "trainer.num_train_epochs=40", "cluster=slurm", "resources.gpus_per_node=2", "deepspeed=zero2")
    run = member.submit(*words)
    wait_until(lambda: read_json(run / "attempts/1/progress.json").get("step"), 400)
    reference = (run / "reference.jsonl").read_text()
    cluster.call("scancel", "--batch", "--signal=USR2", *cluster.queue())
    assert member.wait(run, 500)["state"] == "completed", all_logs(run)
    first, _ = attempts(run)
    assert read_json(first / "outcome.json")["reason"] == "it reached the time limit"
    assert 0 < read_json(first / "progress.json")["saved_step"] < 160
    assert (run / "reference.jsonl").read_text() == reference
    whole = member.submit(*words, "fresh=true", "wait=true")
    assert losses(run) == losses(whole)
    assert (run / "model/model.safetensors").read_bytes() == (whole / "model/model.safetensors").read_bytes()


@slowest
def test_the_reference_is_scored_once_and_never_by_a_trained_model(user, run_here, job):
    words = (*job, "trainer.max_steps=2")
    run = run_here(*words)
    expected, file = losses(run), run / "reference.jsonl"
    trained, held_out = read_rows(file)
    assert (len(trained["pairs"]), len(held_out["pairs"])) == (2 * BATCH, 10)

    (run / "result.json").unlink()
    file.write_text(file.read_text()[:-20])
    assert "the model is no longer the reference" in user.run("resume", run.name, status=1).stdout
    # As after a kill while it was being written.
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "attempts")
    assert run_here(*words) == run
    assert read_rows(file) == [trained, held_out] and losses(run) == expected


PIPELINE = """
pipeline:
  tune: {experiment: mt-train, trainer: {max_steps: 2}, data: {max_examples: 40}, prompt: {language: hr}}
  generate:
    action: generation
    model: {name: "from:tune"}
    data: {path: "sample:en-hr-test"}
    metrics: [chrf]
    generation: {num_return_sequences: 2, do_sample: true, max_new_tokens: 6}
  prefer:
    action: preference
    model: {name: "from:tune"}
    peft: lora
    data: {path: "from:generate", validation: 0.25, preferences: {with_reference: true}}
    trainer: {global_batch_size: 4, eval_translations: 2}
    generation: {max_new_tokens: 4}
  test: {experiment: mt-eval, model: {name: "from:prefer"}, generation: {max_new_tokens: 4}}
"""


@slowest
def test_a_pipeline_learns_from_a_generation_run_and_its_model_is_used(user, cli, run_here, tiny_model):
    user.write("conf/experiment/stages.yaml", PIPELINE)
    rows = user.json("experiment=stages", f"model.name={tiny_model}")
    _, generate, prefer, test = (user.root / "runs" / row["id"] for row in rows)
    assert result(prefer)["examples"] == 12 and "eval_chrf" in result(prefer)
    written = {row["source"]: row for row in read_rows(generate / "generations.jsonl")}
    for pair in read_rows(prefer / "validation.jsonl"):
        assert pair["hr"] == pair["chosen"] == written[pair["en"]]["reference"]
        assert pair["rejected"] in written[pair["en"]]["outputs"]
    assert (result(test)["examples"], result(test)["seen_in_training"]) == (4, 0)
    assert "language: hr" in (test / "spec.yaml").read_text()

    again = ("experiment=mt-eval", f"model.name={prefer.name}", "data.path=sample:en-hr-test")
    assert "12 of the 16 test examples were trained on" in cli(*again, status=2).stderr
    assert result(run_here(*again, "skip_checks=[overlap]", "generation.max_new_tokens=2"))["seen_in_training"] == 12
    cli("export", prefer.name, "exported")
    assert (user.cwd / "exported/model.safetensors").exists()
    cli("report", prefer.name, "--html", "page.html")
    assert "Reward margin" in (user.cwd / "page.html").read_text()


@slowest
@pytest.mark.parametrize("method", ["dpo", "cpo"])
def test_the_checks_know_which_losses_trl_has_and_which_are_smoothed(method):
    import torch

    from batchyard.training.preference.checks import LOSS_TYPES, SMOOTHED, WITH_ANY_DIVERGENCE
    from batchyard.training.preference.losses import Replies, loss_of
    from batchyard.training.preference.settings import PreferenceSpec

    replies = Replies(-torch.arange(1.0, 13).reshape(4, 3), torch.ones(4, 3, dtype=torch.bool))

    def loss(name, **more):
        made = loss_of(PreferenceSpec(method=method, loss_type=name, **more), torch.device("cpu"))
        return made(replies, torch.full((2, 2), -20.0), 1)[0].item()

    for name in LOSS_TYPES[method]:
        assert (loss(name, label_smoothing=0.1) != loss(name, label_smoothing=0.2)) == (name in SMOOTHED[method])
        if name in WITH_ANY_DIVERGENCE:
            assert loss(name, label_smoothing=0.1, f_divergence_type="js_divergence") > 0
        elif method == "dpo":
            with pytest.raises(ValueError, match="only supported"):
                loss(name, f_divergence_type="js_divergence")
