"""Validation during a run, trackers, speed figures, quantized and random weights, and adapters as a start."""

import inspect
import json
import shutil
import typing

import pytest

from batchyard.hpc_tech.peaks import peak_tflops
from batchyard.spec.trainer import Scheduler
from batchyard.training.schedule_checks import OPTIONS

from support.tiny_model import tiny
from support.user import all_logs, losses, read_json, read_rows, result

slow = pytest.mark.slow


@pytest.fixture
def job(tiny_model):
    return ("experiment=mt-train", f"model.name={tiny_model}", "data.max_examples=24", "data.validation=0.2")


@pytest.mark.slowest
@slow
def test_the_best_model_is_kept_with_translation_scores_under_zero3(user, job):
    # At this rate the loss gets worse after a few steps. Five pairs on two ranks make unequal shares.
    steps = ("trainer.max_steps=12", "trainer.learning_rate=0.08", "trainer.lr_scheduler_type=constant")
    best = ("trainer.eval_steps=2", "trainer.eval_translations=5", "trainer.load_best_model_at_end=true")
    layout = ("deepspeed=zero3", "resources.ranks_per_node=2", "generation.max_new_tokens=8")
    run, scored = (user.root / "runs" / row["id"] for row in user.json(*job, *steps, *best, *layout, "then=mt-eval"))
    validated = [row for row in read_rows(run / "metrics.jsonl") if "eval_loss" in row]
    lowest = min(validated, key=lambda row: row["eval_loss"])
    assert len(validated) == 6 and result(run)["best_step"] == lowest["step"] < 12
    assert result(run)["eval_loss"] == lowest["eval_loss"]
    assert result(scored)["chrf"] == pytest.approx(lowest["eval_chrf"], abs=1e-6)
    assert len({row["eval_chrf"] for row in validated}) > 1
    assert len(list(run.glob("checkpoints/best-*"))) == 1


@slow
def test_a_validation_loss_of_nan_does_not_replace_the_best_model(run_here, job, monkeypatch):
    scores = iter([5.0, float("nan"), 3.0, float("nan"), 4.0])
    monkeypatch.setattr("batchyard.training.validation.Validator.losses", lambda *_: {"eval_loss": next(scores)})
    run = run_here(*job, "trainer.max_steps=4", "trainer.eval_steps=1", "trainer.load_best_model_at_end=true")
    assert (result(run)["best_step"], result(run)["eval_loss"]) == (2, 3.0)


@slow
def test_trackers_and_speed_figures(user, cli, job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trackers = ("trainer.report_to=[tensorboard,mlflow,wandb]", "trainer.logging_steps=2", "trainer.peak_tflops=2")
    run = user.submit(*job, *trackers)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses(run))
    (file,) = user.root.glob("mlflow/*/*/metrics/loss")
    assert [float(line.split()[1]) for line in file.read_text().splitlines()] == pytest.approx(losses(run))
    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    assert b"train/loss" in file.read_bytes()

    metrics, rows = result(run), read_rows(run / "metrics.jsonl")
    previewed = json.loads(cli("preview", *job, "--limit", "0", "--json").stdout)
    assert metrics["tokens"] == 2 * sum(len(row["input_ids"]) for row in previewed)
    seconds = sum(row["step_time_ms"] for row in rows[1:]) / 1000
    assert metrics["tokens_per_second"] == pytest.approx(sum(row["tokens"] for row in rows[1:]) / seconds)
    assert metrics["mfu"] == pytest.approx(sum(row["tflop"] for row in rows[1:]) / seconds / 2)
    assert metrics["time_to_first_step_s"] > 0 and metrics["peak_memory_gib"] > 0.1


@slow
def test_random_8_bit_weights_train_what_is_not_quantized_and_shrink_after_a_lack_of_memory(cli, run_here):
    random = ("model.name=sample:tiny", "model.random_weights=true", "data.random_examples=8", "data.max_length=32")
    words = ("model.quantization=8bit", "trainer.optim=adamw_bnb_8bit", "trainer.learning_rate=1e-2")
    run = run_here("action=training", *random, *words, "trainer.max_steps=4", "trainer.save_steps=2")
    metrics, whole = result(run), losses(run)
    assert whole[-1] < whole[0] - 0.5
    assert metrics["trainable_share"] == (2 * 2048 * 128 + 5 * 128) / metrics["parameters"]
    assert "mfu" not in metrics and not (run / "model").exists()

    (run / "result.json").unlink()
    shutil.rmtree(run / "checkpoints/checkpoint-4")
    outcome = run / "attempts/1/outcome.json"
    outcome.write_text(json.dumps(read_json(outcome) | {"kind": "error", "reason": "out of memory."}))
    before = read_json(run / "micro_batch.json")["choice"]["tokens"]
    assert f"up to {before // 2} tokens" in cli("resume", run.name).stdout
    assert losses(run) == pytest.approx(whole, abs=1e-3)
    (run / "result.json").unlink()
    assert "up to 100 tokens" in cli("resume", run.name, "trainer.micro_batch_tokens=100").stdout


@slow
@pytest.mark.parametrize(
    ("before", "share", "after"),
    [(4096, 9000, (2048, False)), (16384, 1000, (500, False)), (16384, 300, (200, True)), (None, 1000, (None, True))],
)
def test_a_lack_of_memory_halves_what_a_pass_really_held(before, share, after):
    from batchyard.training.micro_batch import Choice, _smaller

    assert _smaller(Choice(before, recompute=False), share, longest=200, may_recompute=True) == Choice(*after)


@slow
def test_an_adapter_is_resumed_trained_on_merged_quantized_and_evaluated(cli, run_here, job):
    steps = ("trainer.learning_rate=1e-2", "trainer.max_steps=4", "trainer.save_steps=2")
    first = run_here(*job, "action=finetuning", *steps)
    whole = losses(first)
    (first / "result.json").unlink()
    shutil.rmtree(first / "checkpoints/checkpoint-4")
    assert "Resuming from checkpoint-2" in cli("resume", first.name).stdout
    assert losses(first) == whole

    second = run_here(*job, "action=finetuning", f"model.name={first.name}")
    assert result(second)["eval_loss_before"] == pytest.approx(result(first)["eval_loss"], abs=1e-5)
    assert "Using the tokens in" in all_logs(second)

    merging = ("action=prepare", f"model.name={second.name}", "prepare.merge=true")
    merged, quantized = run_here(*merging), run_here(*merging, "prepare.quantize=8bit")
    assert not (merged / "model/adapter_config.json").exists()
    assert read_json(quantized / "model/config.json")["quantization_config"]["load_in_8bit"]
    scored = [run_here("experiment=text-eval", f"model.name={run.name}") for run in (second, merged, quantized)]
    adapter, whole, small = (result(run)["perplexity"] for run in scored)
    assert whole == pytest.approx(adapter, rel=1e-5)
    assert small == pytest.approx(adapter, rel=0.02) and small != adapter


@slow
def test_a_merged_qlora_adapter_is_the_model_that_was_trained(run_here, job):
    tuned = run_here(*job, "action=finetuning", "peft=qlora", "trainer.max_steps=1")
    merged = run_here("action=prepare", f"model.name={tuned.name}", "prepare.merge=true")
    adapter, whole = (result(run_here("experiment=text-eval", f"model.name={run.name}")) for run in (tuned, merged))
    assert whole["perplexity"] == pytest.approx(adapter["perplexity"], rel=1e-5)


@slow
def test_validation_waits_for_its_delay_and_a_checkpoints_weights_are_not_thrown_away(run_here, cli, job):
    epochs = ("trainer.max_steps=-1", "trainer.num_train_epochs=3", "trainer.eval_strategy=epoch")
    run = run_here(*job, *epochs, "trainer.eval_delay=2")
    rows = read_rows(run / "metrics.jsonl")
    assert [row["epoch"] for row in rows if "eval_loss" in row and row["step"]] == [2, 3]
    anew = (f"model.name={run.name}@{rows[-1]['step']}", "model.random_weights=true")
    assert "would throw away the weights" in cli(*job, *anew, status=2).stderr


@slow
def test_settings_without_effect_get_a_warning(cli, job):
    words = (
        "trainer.lr_scheduler_type=constant",
        "trainer.warmup_steps=2",
        "peft=lora",
        "peft.exclude_modules=up_proj",
    )
    said = cli(*job, *words, "dry_run=true").stderr
    assert "ignored by the constant schedule" in said and "Write it as a list: [up_proj" in said


@slow
def test_a_rehearsal_and_a_cooldowns_parent_may_describe_a_decay(dry_run, job):
    kind, option = "trainer.lr_scheduler_type", "trainer.lr_scheduler_kwargs"
    assert dry_run(
        *job, f"{kind}=warmup_stable_decay", f"{option}.num_decay_steps=200", "trainer.max_steps=1000", "rehearse=true"
    )
    assert dry_run(*job, f"{kind}=constant_with_warmup", f"{option}.decay_type=1-sqrt")


@slow
def test_the_schedules_options_are_those_of_transformers():
    from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION

    given = {"optimizer", "num_warmup_steps", "num_training_steps", "last_epoch"}
    for kind in typing.get_args(Scheduler):
        taken = inspect.signature(TYPE_TO_SCHEDULER_FUNCTION[kind]).parameters.keys() - given
        assert set(OPTIONS.get(kind, ())) == taken, kind


@slow
@pytest.mark.parametrize(
    ("name", "model_type"),
    {
        "gemma2-2b": "gemma2",
        "llama3-3b": "llama",
        "mistral-7b": "mistral",
        "aya-8b": "cohere",
        "qwen3-8b": "qwen3",
    }.items(),
)
def test_model_configs_fine_tune_and_translate_on_their_architecture(
    cli, user, job, tiny_model, tmp_path, name, model_type
):
    from safetensors import safe_open

    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tiny(model_type).save_pretrained(folder)
    words = (f"model={name}", f"model.name={folder}", "action=finetuning", "trainer.learning_rate=1e-2")
    cli(*job, *words, "trainer.eval_translations=2", "generation.max_new_tokens=3", "generation.num_beams=2")
    (run,) = (user.root / "runs").iterdir()
    assert result(run)["eval_loss"] < result(run)["eval_loss_before"] and "eval_chrf" in result(run)
    adapted = {key.split(".")[-3] for key in safe_open(run / "model/adapter_model.safetensors", "np").keys()}  # noqa: SIM118
    assert adapted == {f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")}


@slow
@pytest.mark.parametrize("words", ["action=training", "action=finetuning peft.exclude_modules=[up_proj]"])
def test_only_the_text_of_a_multimodal_model_is_trained(run_here, job, tiny_model, tmp_path, words):
    import transformers
    from safetensors.torch import load_file

    folder = shutil.copytree(tiny_model, tmp_path / "model")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny("gemma3_text")
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision | {"image_size": 256})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    run = run_here(*job, f"model.name={folder}", *words.split(), "trainer.learning_rate=1e-2")
    metrics, trained = result(run), text.num_parameters()
    assert metrics["eval_loss"] < metrics["eval_loss_before"]
    if "finetuning" in words:
        adapter = load_file(run / "model/adapter_model.safetensors")
        assert not [name for name in adapter if "vision" in name or "up_proj" in name]
        trained = sum(weight.numel() for weight in adapter.values())
    assert metrics["trainable_share"] == trained / metrics["parameters"] < 1


@slow
def test_whole_modules_beside_an_adapter_get_fp32_masters(run_here, job):
    from safetensors.numpy import load_file

    translating = ("trainer.eval_translations=2", "generation.max_new_tokens=3", "generation.num_beams=2")
    run = run_here(*job, "action=finetuning", "model.precision=bf16", "peft.modules_to_save=[lm_head]", *translating)
    saved = {name: str(weight.dtype) for name, weight in load_file(run / "model/adapter_model.safetensors").items()}
    assert saved["base_model.model.lm_head.weight"] == "float32" and "eval_chrf" in result(run)


@slow
def test_an_unsuited_architecture_is_padded_and_says_so(cli, user, job, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tiny("mamba").save_pretrained(folder)
    words = ("trainer.learning_rate=1e-2", "trainer.eval_translations=2", "generation.max_new_tokens=3")
    assert "padded, not padding-free: the mamba" in cli(*job, f"model.name={folder}", *words).stdout
    (run,) = (user.root / "runs").iterdir()
    assert result(run)["eval_loss"] < result(run)["eval_loss_before"]


@pytest.mark.parametrize(
    ("words", "said"),
    {
        "trainer.load_best_model_at_end=true": "needs validation during the run",
        "trainer.metric_for_best_model=chrf": "Add trainer.eval_translations",
        "trainer.metric_for_best_model=blue": "Did you mean bleu?",
        "trainer.eval_translations=9 data.validation=0": "nothing to validate on",
        "trainer.report_to=tensorbord": "Did you mean tensorboard?",
        "model.name=sample:tiny": "Add model.random_weights=true",
        "model.name=sample:tiny model.random_weights=true": "has no tokenizer",
        "model.quantization=8bit deepspeed=zero3": "cannot partition 8-bit",
        "action=prepare prepare.merge=true": "is not an adapter",
        "prompt.system=Hi": "Add prompt.chat_template=true",
        "prompt.shots=2 prompt.examples=nowhere.tsv": "prompt.examples=nowhere.tsv",
    }.items(),
)
def test_mistakes(cli, job, words, said):
    given = [word for word in job if word.partition("=")[0] + "=" not in words]
    assert said in cli(*given, *words.split(), status=2).stderr


def test_a_gated_model_says_how_to_get_access(cli, monkeypatch):
    import httpx
    import huggingface_hub

    def refuse(name, *args, **kwargs):
        response = httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1/"))
        raise huggingface_hub.errors.GatedRepoError("gated", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    said = cli("experiment=mt-train", "model=gemma2-9b", "model.revision=uncached", status=2).stderr
    assert "Ask for access at https://huggingface.co/google/gemma-2-9b" in said


@pytest.mark.parametrize(
    ("name", "peak"),
    {
        "NVIDIA A100-SXM4-80GB": 312,
        "NVIDIA H100 80GB HBM3": 989,
        "AMD Instinct MI250X": 191.5,
        "AMD Instinct MI300X VF": 1307,
        "NVIDIA A100-SXM-64GB": None,
        "NVIDIA H100 PCIe": None,
        "NVIDIA H200 NVL": None,
        "AMD Instinct MI250X/MI250": None,
    }.items(),
)
def test_only_a_known_device_has_a_peak(name, peak):
    assert peak_tflops(name) == peak
