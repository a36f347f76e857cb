"""Check by their names that saved weights fill a model, since Transformers initializes missing ones at random."""

from collections.abc import Sequence
from pathlib import Path

from batchyard.models.shape import read_tensors, shape_from_config
from batchyard.runs import files

MEND_WEIGHTS = "Save the whole, unwrapped model with save_pretrained, or mend its config.json."
# What torch.compile, DDP and PEFT put before the names of a model that they wrap.
_WRAPPERS = ("_orig_mod.", "module.", "base_model.")


def lacking(missing: Sequence[str], unused: Sequence[str]) -> str:
    more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
    return f"its weights lack {missing[0]}{more}" + (f", and have {unused[0]} instead" if unused else "")


def find_misfit(folder: Path) -> str | None:
    """Describe the weights that are clearly missing, without torch. Loading the model checks every tensor."""
    names, shape = read_tensors(folder), shape_from_config(files.read_json(folder / "config.json") or {})
    if not (names and shape and shape.family and shape.family.llama_names):
        wrapped = sorted(name for name in names if name.startswith(_WRAPPERS))
        return lacking([wrapped[0].partition(".")[2]], wrapped) if wrapped else None
    # By module, since quantized tensors have endings of their own. A model saved without its head has no prefix.
    saved = {name.rpartition(".")[0].removeprefix("model.") for name in names}
    if "lm_head.weight" not in shape.tensors and "lm_head" in saved:
        saved.add("embed_tokens")
    missing = [name for name in shape.tensors if name.rpartition(".")[0].removeprefix("model.") not in saved]
    return lacking(missing, [name for name in names if name.endswith(missing[0])]) if missing else None
