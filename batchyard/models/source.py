"""Where a spec's model and tokenizer come from. It imports no torch."""

import functools
from pathlib import Path
from typing import Any

from batchyard.data_tools.inputs import SAMPLE_PREFIX
from batchyard.models import locate
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec.errors import RunError
from batchyard.spec.spec import PlannedSpec
from batchyard.spec.storage import load_spec

SAMPLES = {SAMPLE_PREFIX + path.name: path for path in (Path(__file__).parent / "samples").iterdir()}


@functools.cache
def folder_of(name: str, root: str, revision: str | None = None) -> Path | None:
    """None for a Hub model that has not been downloaded."""
    return SAMPLES.get(name) or locate.local_folder(name, Root(Path(root)), revision)


@functools.cache
def sample_like(name: str) -> Path | None:
    """Find the shipped config that has the shape of this Hub model."""
    configs = {folder: files.read_json(folder / "config.json") for folder in SAMPLES.values()}
    return next((folder for folder, config in configs.items() if config.get("_name_or_path") == name), None)


@functools.cache
def _saved_quantization(folder: Path) -> str | None:
    settings = (files.read_json(folder / "config.json") or {}).get("quantization_config") or {}
    return next((bits for bits in ("4bit", "8bit") if settings.get(f"load_in_{bits}")), None)


class ModelSource:
    """One place for full weights, and two for an adapter."""

    def __init__(self, spec: PlannedSpec) -> None:
        assert spec.model.name is not None
        self.spec, self._run = spec, locate.source_run(spec.model.name, Root(Path(spec.root)))
        self.folder = folder_of(spec.model.name, spec.root, spec.model.revision)
        # What `from_pretrained` is given. A Hub id stays one, so that an adapter names its base in a way that travels.
        self.name = str(self.folder) if self._run or spec.model.name in SAMPLES else spec.model.name
        self.base = locate.base_here(self.folder)

    @property
    def weights_folder(self) -> Path | None:
        return folder_of(self.base, self.spec.root) if self.base else self.folder

    @property
    def saved_quantization(self) -> str | None:
        """Of weights that bitsandbytes has quantized already."""
        return _saved_quantization(folder) if (folder := self.weights_folder) else None

    @property
    def quantization(self) -> str | None:
        """Unless the spec says otherwise, an adapter gets its base as it was in training."""
        if self.saved_quantization:
            return self.saved_quantization
        if self._run and self.base and not self.spec.model.quantization and self.spec.peft.method != "qlora":
            return ModelSource(load_spec(self._run.spec_file)).quantization
        chosen = self.spec.model.quantization or ("4bit" if self.spec.peft.method == "qlora" else None)
        return None if chosen == "none" else chosen

    @property
    def is_here(self) -> bool:
        """Whether it loads with no download."""
        model = self.spec.model
        has_weights = locate.is_whole(self.weights_folder) or model.name in SAMPLES
        return has_weights and (not model.tokenizer or tokenizer_folder(self.spec) is not None)

    def open(self, *, needs_hub: bool = False) -> "ModelSource":
        """Call this in a worker before loading. `needs_hub` is for a process that will download another model."""
        import huggingface_hub
        import transformers

        submitted = self.spec.fingerprints.get("model")
        if self.folder and submitted and locate.fingerprint(self.folder) != submitted:
            raise RunError(f"the model in {self.folder} changed after submission. Submit again to use it as it is now.")
        if self.is_here and not needs_hub:
            # Otherwise every load first asks the Hub, and on a node without internet waits for its timeouts.
            huggingface_hub.constants.HF_HUB_OFFLINE = True
        transformers.logging.disable_progress_bar()
        return self

    def load_tokenizer(self) -> Any:
        import transformers

        name, revision = self.name, self.spec.model.revision
        if self.spec.model.tokenizer:
            name, revision = str(tokenizer_folder(self.spec) or self.spec.model.tokenizer), None
        elif self.base and not (self.folder and locate.has_tokenizer(self.folder)):
            name, revision = self.base, None
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        if tokenizer.eos_token_id is None:
            raise RunError(f"the tokenizer of {name} has no end token, so the model could not learn where to stop.")
        return tokenizer


def tokenizer_folder(spec: PlannedSpec) -> Path | None:
    """Of `model.tokenizer`, if its files are on this machine."""
    name = spec.model.tokenizer or ""
    folder = Path(name).expanduser() if Path(name).expanduser().is_dir() else folder_of(name, spec.root)
    return folder if folder and locate.has_tokenizer(folder) else None
