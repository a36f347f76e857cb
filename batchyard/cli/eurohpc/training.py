"""Convert a eurohpc-llm-bench training experiment into batchyard's settings."""

import json
from pathlib import Path

from batchyard.cli.eurohpc.experiment import DATA_KEYS, Experiment, Settings
from batchyard.cli.eurohpc.project import Project
from batchyard.runs import files
from batchyard.spec.errors import Problem, Refused

# A temporary key, which becomes trainer.global_batch_size once the number of ranks is known.
BATCH_PER_RANK = "batch per rank"
_SAME_NAME = (
    "num_train_epochs", "per_device_eval_batch_size", "logging_steps", "save_steps", "save_total_limit",
    "learning_rate", "weight_decay", "max_grad_norm",
)  # fmt: skip
_LORA = ("r", "lora_alpha", "target_modules", "lora_dropout", "bias")
_QLORA = {
    "load_in_4bit": "true",
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": "true",
    "bnb_4bit_compute_dtype": "torch.bfloat16",
}
_MACOCU_PAIRS = 100_000


def settings(experiment: Experiment, project: Project, overridden: set[str]) -> Settings:
    """Return the experiment's values under batchyard's keys. `overridden` has the keys that the user has typed."""
    # Tokens are always cached.
    experiment.take("cached_tokenization")
    model = project.model(experiment.take("model_id") if "model.name" in overridden else experiment.require("model_id"))
    trainer = _trainer(experiment)
    validates = trainer["trainer.eval_strategy"] is not None
    inputs = {"model.name": model, **_data(experiment, project, overridden, validates=validates)}
    rest = {**_precision(experiment), **_adapter(experiment), **_deepspeed(experiment, project), **trainer}
    if experiment.is_on("tokenize_only"):
        return {"action": "prepare", **inputs}
    return {"action": "training", **inputs, **rest}


def _data(experiment: Experiment, project: Project, overridden: set[str], *, validates: bool) -> Settings:
    found: Settings = {"data.max_length": experiment.take("max_seq_length", 512)}
    found["data.validation"] = None if validates else 0
    if overridden & DATA_KEYS:
        experiment.take("dataset_label")
        return found
    label = str(experiment.require("dataset_label"))
    folder = Path(path := project.dataset(label))
    if label == "test_cro":
        experiment.note("dataset_label", "the first 5,000 texts are used, not a sample")
        hub = {"data.path": "saillab/alpaca-croatian-cleaned", "data.columns": ["output"], "data.max_examples": 5000}
        return hub | found
    if label == "macocu_v1" and not folder.is_dir() and (corpus := project.settings["MACOCU_SENTENCES_FILE"]):
        experiment.note("dataset_label", f"{folder} is absent, so the pairs are chosen and split anew from {corpus}")
        pairs = {"data.path": corpus, "data.top": _MACOCU_PAIRS, "data.both_directions": True}
        return pairs | found | {"data.validation": 0.3}
    if _has_text_column(folder):
        experiment.note("dataset_label", "its texts are joined into full blocks, not cut and padded one by one")
        found["data.task"] = "text"
    if validates and (folder / "validation").is_dir():
        found["data.validation"] = path
    return {"data.path": path} | found


def _has_text_column(folder: Path) -> bool:
    info = files.read_json(folder / "train/dataset_info.json") or files.read_json(folder / "dataset_info.json")
    return isinstance(info, dict) and "text" in info.get("features", ())


def _trainer(experiment: Experiment) -> Settings:
    micro = experiment.take_count("per_device_train_batch_size", 8)
    strategy, interval = experiment.take("eval_strategy") or "no", experiment.take("eval_steps", -1)
    values = {
        "per_device_train_batch_size": micro,
        **{name: experiment.take(name) for name in _SAME_NAME},
        "max_steps": None if (steps := experiment.take("max_steps")) == -1 else steps,
        "lr_scheduler_type": experiment.take("lr_scheduler_type", "cosine"),
        "warmup_steps": experiment.take("warmup_ratio"),
        "eval_strategy": None if strategy == "no" else strategy,
        "eval_steps": interval if strategy == "steps" and interval != -1 else None,
        "activation_checkpointing": experiment.is_on("gradient_checkpointing") or None,
    }
    per_rank = micro * experiment.take_count("gradient_accumulation_steps", 1)
    return {f"trainer.{name}": value for name, value in values.items()} | {BATCH_PER_RANK: per_rank}


def _precision(experiment: Experiment) -> Settings:
    chosen = [name for name in ("bf16", "fp16") if experiment.is_on(name)]
    if len(chosen) > 1:
        raise Refused(Problem("fp16", "true", "is given beside bf16", "Turn one off."))
    return {"model.precision": chosen[0] if chosen else "fp32"}


def _adapter(experiment: Experiment) -> Settings:
    quantized, adapted = experiment.is_on("quantize.enabled"), experiment.is_on("peft.enabled")
    for name, ours in _QLORA.items():
        if str(experiment.take(f"quantize.{name}", ours)).lower() != ours and quantized:
            experiment.note(f"quantize.{name}", "no equivalent: weights are 4-bit NF4, with double quantization")
    lora = {f"peft.{name}": experiment.take(f"peft.{name}") for name in _LORA}
    if experiment.take("peft.task_type", "CAUSAL_LM") != "CAUSAL_LM" and adapted:
        experiment.note("peft.task_type", "no equivalent: models are causal language models")
    if adapted:
        return {"peft": "qlora" if quantized else "lora", **lora}
    return {"model.quantization": "4bit" if quantized else None}


def _deepspeed(experiment: Experiment, project: Project) -> Settings:
    """Convert the `deepspeed` key, whose value is a file's name or the JSON config itself."""
    given = experiment.take("deepspeed")
    if isinstance(given, str) and given.lstrip().startswith("{"):
        try:
            given = json.loads(given)
        except ValueError as error:
            raise Refused(Problem("deepspeed", None, f"is not valid JSON: {error}")) from None
    if given is None or isinstance(given, dict):
        return {"deepspeed.config": given}
    return {"deepspeed": str(project.require("deepspeed", str(given), "EXPERIMENTS_DIR", ".json"))}
