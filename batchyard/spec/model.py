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
    """The model: a Hub id, a folder, a run's id, or `RUN@STEP` for one of its checkpoints."""
    revision: Text | None = None
    """The model's branch, tag or commit on the Hub."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision to compute in. `auto` is bf16 on a GPU that has it, fp16 on any other, and fp32 on the CPU."""
    attention: Text | None = None
    """Transformers' `attn_implementation`, where rows are not packed."""
    quantization: Literal["none", "4bit", "8bit"] | None = None
    """How the weights are quantized. Unset: 4bit under QLoRA, and for an adapter what its run trained with."""
    tokenizer: Text | None = None
    """Another model, whose tokenizer is used in place of this one's."""
    random_weights: bool | None = None
    """Start from random weights, and read only the model's config."""

    @property
    def run_name(self) -> str:
        """The name without its `@STEP`, by which a run is looked up."""
        return split_step(self.name or "")[0]

    @property
    def step(self) -> int | None:
        return split_step(self.name or "")[1]


class PeftSpec(Section):
    """All keys but `method` are those of PEFT's `LoraConfig`."""

    method: Literal["none", "lora", "qlora"] = "none"
    """The kind of adapter, which `peft=lora` or `peft=qlora` sets."""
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
    """How many sentences each rank translates at once."""
    seed: Whole = 42
    """The seed for sampling."""
    max_new_tokens: Count | None = None
    """The most tokens in an output. Unset: it follows each source's length."""
    min_new_tokens: Whole | None = None
    num_return_sequences: Count = 1
    """How many outputs each source gets under `action=generation`."""
    num_beams: Count = 1
    do_sample: bool = False
    temperature: Positive | None = None
    top_k: Whole | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Fraction | None = None
    repetition_penalty: Positive | None = None
    length_penalty: float | None = None
    no_repeat_ngram_size: Whole | None = None
