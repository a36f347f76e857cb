"""The model, and how it is adapted, partitioned and sampled from."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from batchyard.spec.section import Count, Fraction, Positive, Section, Text, Whole


def split_step(name: str) -> tuple[str, int | None]:
    """Split `RUN@STEP` into its parts. Any other name comes back whole, with no step."""
    found = re.fullmatch(r"([^/]+)@([0-9]{1,18})", name)
    return (found[1], int(found[2])) if found else (name, None)


def with_step(run_id: str, step: int | None) -> str:
    return run_id if step is None else f"{run_id}@{step}"


class ModelSpec(Section):
    name: Text | None = None
    """A Hub id, a folder, a run's id, or `RUN@STEP` for one of its checkpoints."""
    revision: Text | None = None
    """A branch, tag or commit on the Hub."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a GPU that has it, fp16 on one that has not, and fp32 on the CPU."""
    attention: Text | None = None
    """Transformers' `attn_implementation`, where rows are not packed."""
    quantization: Literal["none", "4bit", "8bit"] | None = None
    """Unset, it is 4bit under QLoRA, and for an adapter what its run trained with."""
    tokenizer: Text | None = None
    """Another model's tokenizer."""
    random_weights: bool | None = None
    """Read only the config."""

    @property
    def run_name(self) -> str:
        """Give the name without its step, as a run is looked up by."""
        return split_step(self.name or "")[0]

    @property
    def step(self) -> int | None:
        return split_step(self.name or "")[1]


class PeftSpec(Section):
    """All keys but `method` are those of PEFT's `LoraConfig`."""

    method: Literal["none", "lora", "qlora"] = "none"
    """Chosen by the group."""
    r: Count = 16
    lora_alpha: Positive = 32
    lora_dropout: Fraction = 0.0
    target_modules: list[str] | Text = "all-linear"
    exclude_modules: list[str] | Text | None = None
    modules_to_save: list[str] | None = None
    layers_to_transform: list[int] | None = None
    bias: Literal["none", "all", "lora_only"] = "none"
    use_rslora: bool = False
    use_dora: bool = False


class DeepSpeedSpec(Section):
    file: Text | None = None
    """A JSON file of your own, which is read into `config` when the run is planned."""
    config: dict[str, Any] | None = None
    """DeepSpeed's own settings."""

    @property
    def zero(self) -> dict[str, Any]:
        return (self.config or {}).get("zero_optimization") or {}

    @property
    def stage(self) -> int:
        return int(self.zero.get("stage", 0))

    def offloads(self, part: Literal["optimizer", "param"]) -> bool:
        return (self.zero.get(f"offload_{part}") or {}).get("device", "none") != "none"


class GenerationSpec(Section):
    """All keys but `batch_size` and `seed` are those of Transformers' `GenerationConfig`."""

    batch_size: Count = 32
    """Sentences that are translated at once, on each rank."""
    seed: Whole = 42
    """For sampling."""
    max_new_tokens: Count | None = None
    """Unset, it follows each source's length."""
    min_new_tokens: Whole | None = None
    num_return_sequences: Count = 1
    """Outputs for each source, under `action=generation`."""
    num_beams: Count = 1
    do_sample: bool = False
    temperature: Positive | None = None
    top_k: Whole | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Fraction | None = None
    repetition_penalty: Positive | None = None
    length_penalty: float | None = None
    no_repeat_ngram_size: Whole | None = None
