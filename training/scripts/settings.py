"""Refuse a trainer's settings with which a resumed run would differ from an uninterrupted one."""

from collections.abc import Iterator
from typing import Any

_DEFEATING = {
    "save_only_model": "leaves the optimizer out of checkpoints, so the run could not go on from them. Leave it out",
    "ignore_data_skip": "has a run that goes on see its first examples again. Leave it out",
    "enable_jit_checkpoint": "saves on a signal without the ranks agreeing on a step. Leave it out: the run saves then",
    "save_on_each_node": "has all nodes write the same files in the run's folder. Leave it out",
    "push_to_hub": "would upload unfinished checkpoints. Leave it out, and call trainer.push_to_hub() afterwards",
}


def objections(trainer: Any) -> Iterator[str]:
    """Yield a sentence with its fix for each setting that would defeat recovery."""
    yield from (f"{name}=True {why}." for name, why in _DEFEATING.items() if getattr(trainer.args, name, False))
    plugin = trainer.accelerator.state.deepspeed_plugin if trainer.is_deepspeed_enabled else None
    if plugin and plugin.zero_stage == 3 and not hasattr(trainer.model, "peft_config"):
        name = "stage3_gather_16bit_weights_on_model_save"
        if not plugin.hf_ds_config.is_true(f"zero_optimization.{name}"):
            yield f"Without {name}, ZeRO-3 saves a model with no weights. Set it to true in the DeepSpeed config."
