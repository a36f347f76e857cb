"""Load a model and its tokenizer in a worker."""

from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from batchyard.hpc_tech.devices import DTYPES
from batchyard.models import locate
from batchyard.runs.folder import Root
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec


class ModelSource:
    """Where a spec's model comes from: one place for full weights, two for an adapter."""

    def __init__(self, spec: PlannedSpec) -> None:
        assert spec.model.name is not None
        self._spec, root = spec, Root(Path(spec.root))
        run = locate.source_run(spec.model.name, root)
        self._name = str(run.model_dir) if run else spec.model.name
        folder = locate.local_folder(self._name, root, spec.model.revision)
        self._base = locate.adapter_base(folder)
        self._has_tokenizer = not self._base or bool(folder and locate.has_tokenizer(folder))
        if folder and "model" in spec.fingerprints and locate.fingerprint(folder) != spec.fingerprints["model"]:
            raise RunError(f"the model in {folder} changed after submission. Submit again to use it as it is now.")
        if locate.is_whole(locate.local_folder(self._base, root) if self._base else folder):
            # Otherwise every load first asks the Hub, and on a node without internet waits for its timeouts.
            huggingface_hub.constants.HF_HUB_OFFLINE = True
        transformers.logging.disable_progress_bar()

    def load_tokenizer(self) -> Any:
        name, revision = (self._name, self._spec.model.revision) if self._has_tokenizer else (self._base, None)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        if tokenizer.eos_token_id is None:
            raise RunError(f"the tokenizer of {name} has no end token, so the model could not learn where to stop.")
        return tokenizer

    def load_model(self, device: torch.device, precision: str, *, master_weights: bool = False) -> Any:
        """With `master_weights` they stay in fp32 under mixed precision, which keeps small updates from vanishing."""
        options: dict[str, Any] = {
            "dtype": torch.float32 if master_weights else DTYPES[precision],
            "attn_implementation": self._spec.model.attention,
            "revision": None if self._base else self._spec.model.revision,
        }
        if self._spec.peft.method == "qlora":
            options["device_map"] = {"": device}
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=DTYPES[precision],
            )
        model = transformers.AutoModelForCausalLM.from_pretrained(self._base or self._name, **options)
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                # On its first validation pass bitsandbytes would repack the weights, which corrupts later gradients.
                module.support_avx512bf16_for_cpu = False
        if self._base:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, self._name, revision=self._spec.model.revision)
        return model
