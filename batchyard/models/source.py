"""Find and verify the files of a spec's model and tokenizer. It imports no torch."""

import functools
import warnings
from pathlib import Path
from typing import Any

from batchyard.data_tools.inputs import SAMPLE_PREFIX
from batchyard.models import adapters, fingerprints, locate, steps
from batchyard.runs import files
from batchyard.runs.folder import Root, Run
from batchyard.spec.errors import Problem, RunError
from batchyard.spec.memo import forget, remembered
from batchyard.spec.spec import PlannedSpec

SAMPLES = {SAMPLE_PREFIX + path.name: path for path in (Path(__file__).parent / "samples").iterdir()}
SUBMIT_AGAIN = "Restore it, or submit again to use it as it is now."
# The points of a sweep ask about the same folders.
_is_model = remembered(fingerprints.is_model)


@remembered
def folder_of(name: str, root: str, revision: str | None = None) -> Path | None:
    """Return a model's or a sample's folder, or None for a Hub model that has not been downloaded."""
    return SAMPLES.get(name) or locate.local_folder(name, Root(Path(root)), revision)


@functools.cache
def sample_like(name: str) -> Path | None:
    """Find the shipped config that has the shape of this Hub model."""
    configs = {folder: files.read_json(folder / "config.json") for folder in SAMPLES.values()}
    return next((folder for folder, config in configs.items() if config.get("_name_or_path") == name), None)


@remembered
def _config_in(folder: Path) -> dict[str, Any]:
    return config if isinstance(config := files.read_json(folder / "config.json"), dict) else {}


@remembered
def _run_of(name: str, root: str) -> Run | None:
    return locate.source_run(name, Root(Path(root)))


@remembered
def _base_of(folder: Path | None) -> tuple[str | None, adapters.Base]:
    """Return an adapter's base, and what the adapter has recorded of it."""
    base = locate.base_here(folder)
    return base, adapters.trained_on(folder) if folder and base else adapters.Base()


class ModelSource:
    """Where a spec's model loads from: full weights, or an adapter and its base.

    A model that an earlier run has yet to save is described by the model which that run starts from.
    """

    def __init__(self, spec: PlannedSpec) -> None:
        assert spec.model.name is not None
        self._revision = spec.model.revision
        if earlier := spec.awaited.get(spec.model.run_name):
            self._stand_in(spec, earlier)
            return
        self.spec, self._run = spec, _run_of(spec.model.name, spec.root)
        self.folder = folder_of(spec.model.name, spec.root, spec.model.revision)
        # What `from_pretrained` is given. A Hub id stays one, so that an adapter names its base in a way that travels.
        self.name = str(self.folder) if self._run or spec.model.name in SAMPLES else spec.model.name
        self.base, self._trained_on = _base_of(self.folder)

    def _stand_in(self, spec: PlannedSpec, earlier: PlannedSpec) -> None:
        self.spec, self._run, self.base, self._trained_on = spec, None, None, adapters.Base()
        self.folder, self.name = None, str(spec.model.name)
        if "model" in earlier.action.reads and earlier.model.name:
            source = ModelSource(earlier)
            self.folder, (self.name, self._revision) = source.weights_folder, source.weights
            if earlier.action.trains and earlier.peft.method != "none":
                self.base = self.name
                self._trained_on = adapters.Base(revision=self._revision, is_random=bool(earlier.model.random_weights))

    @property
    def base_revision(self) -> str | None:
        """The revision of an adapter's base on the Hub."""
        pinned = self.spec.fingerprints.get("base")
        return pinned if locate.is_commit(pinned) else self._trained_on.revision

    @property
    def weights(self) -> tuple[str, str | None]:
        """The name and the revision that the full weights are loaded by."""
        return (self.base, self.base_revision) if self.base else (self.name, self._revision)

    @property
    def weights_folder(self) -> Path | None:
        return folder_of(self.base, self.spec.root, self.base_revision) if self.base else self.folder

    @property
    def config(self) -> dict[str, Any]:
        """The config of the full weights, which is empty if it has not been downloaded."""
        return _config_in(folder) if (folder := self.weights_folder) else {}

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.config.get("is_encoder_decoder"))

    @property
    def saved_quantization(self) -> str | None:
        """`4bit` or `8bit` if the weights were saved quantized by bitsandbytes."""
        settings = self.config.get("quantization_config") or {}
        return next((bits for bits in ("4bit", "8bit") if settings.get(f"load_in_{bits}")), None)

    @property
    def quantization(self) -> str | None:
        """The quantization to load with. Unless the spec says otherwise, an adapter's base is as it was in training."""
        if self.saved_quantization:
            return self.saved_quantization
        is_open = self.base and not self.spec.model.quantization and self.spec.peft.method != "qlora"
        if is_open and (maker := locate.model_maker(self.spec, Root(Path(self.spec.root)))):
            return ModelSource(maker).quantization
        chosen = self.spec.model.quantization or ("4bit" if self.spec.peft.method == "qlora" else None)
        return None if chosen == "none" else chosen

    @property
    def is_here(self) -> bool:
        """Whether the model and its tokenizer load with no download."""
        model = self.spec.model
        has_weights = locate.is_whole(self.weights_folder) or model.name in SAMPLES
        return has_weights and (not model.tokenizer or tokenizer_folder(self.spec) is not None)

    def as_base(self) -> adapters.Base:
        """Describe the full weights, for an adapter that is trained on them."""
        name, revision = self.weights
        if self.spec.model.random_weights:
            return adapters.Base(is_random=True)
        if Path(name).is_absolute():
            return adapters.Base(fingerprint=fingerprints.of_model(Path(name), self.spec.root, remember=True))
        return adapters.Base(revision=revision)

    def find_change(self) -> Problem | None:
        """Find a folder that does not hold what the run was submitted with, or what its adapter was trained on."""
        model, submitted = self.spec.model, self.spec.fingerprints

        def differs(folder: Path | None, fingerprint: str | None) -> bool:
            if folder is None or fingerprint is None or locate.is_commit(fingerprint):
                return False
            return not _is_model(folder, fingerprint, self.spec.root, remember=not self.spec.dry_run)

        reason, fix = "changed after submission", SUBMIT_AGAIN
        saved = fingerprints.recorded_model(self._run) if self._run and model.step is None else None
        if differs(self.folder, submitted.get("model", saved)):
            return Problem("model.name", model.name, f"the model in {self.folder} {reason}", fix, "model")
        if self.base and (self._trained_on.is_random or model.random_weights):
            reason = "is an adapter, and random weights cannot be the base that it was trained on"
            return Problem("model.name", model.name, reason, "Train and use it without model.random_weights.", "model")
        if self.base and differs(self.weights_folder, self._trained_on.fingerprint):
            reason = f"is an adapter, and {self.base} no longer holds the model that it was trained on"
            config = f"{self.folder}/adapter_config.json"
            fix = f"Put that model back, or name a copy as base_model_name_or_path in {config}."
            return Problem("model.name", model.name, reason, fix, "model")
        if self.base and differs(self.weights_folder, submitted.get("base")):
            return Problem("model.name", model.name, f"its base in {self.base} {reason}", fix, "model")
        if _has_other_tokenizer(self.spec):
            return Problem("model.tokenizer", model.tokenizer, reason, fix, "model")
        return None

    def verify(self) -> None:
        """Fail in a worker if the model's files have changed. Only files that were touched since are read again."""
        forget(_is_model)
        if change := self.find_change():
            raise RunError(str(change))

    def open(self, *, needs_hub: bool = False) -> "ModelSource":
        """Verify the files and go offline, before a worker loads. `needs_hub` stays online, to fetch another model."""
        import huggingface_hub
        import transformers

        self.verify()
        if self._run and (problem := steps.find_fault(self._run, self.spec.model, thorough=True)):
            raise RunError(str(problem))
        if self.is_here and not needs_hub:
            # Otherwise every load first asks the Hub, and on a node without internet waits for its timeouts.
            huggingface_hub.constants.HF_HUB_OFFLINE = True
        transformers.logging.disable_progress_bar()
        return self

    def load_tokenizer(self) -> Any:
        import transformers

        name, revision = self.name, self.spec.model.revision
        if self.spec.model.tokenizer:
            name, revision = str(tokenizer_folder(self.spec) or self.spec.model.tokenizer), tokenizer_commit(self.spec)
        elif self.base and not (self.folder and locate.has_tokenizer(self.folder)):
            name, revision = self.weights
        # OPUS-MT's tokenizer asks for this package, and never calls it.
        warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        if tokenizer.eos_token_id is None:
            raise RunError(f"the tokenizer of {name} has no end token, so the model could not learn where to stop.")
        return tokenizer


def model_path(spec: PlannedSpec) -> str:
    """Return what `from_pretrained` takes for `model.name`: its folder, or a Hub id that has not been downloaded."""
    source = ModelSource(spec)
    source.verify()
    return str(source.folder) if locate.is_downloaded(source.folder) else source.name


def tokenizer_files(spec: PlannedSpec) -> Path | None:
    """Return the folder that the run's tokenizer loads from, if it is on this machine."""
    if spec.model.tokenizer or not spec.model.name:
        return tokenizer_folder(spec) if spec.model.tokenizer else None
    if earlier := spec.awaited.get(spec.model.run_name):
        return tokenizer_files(earlier) if "model" in earlier.action.reads else None
    source = ModelSource(spec)
    return next((one for one in (source.folder, source.weights_folder) if one and locate.has_tokenizer(one)), None)


def tokenizer_commit(spec: PlannedSpec) -> str | None:
    """Return the pinned commit of `model.tokenizer`, if it is on the Hub."""
    return pinned if locate.is_commit(pinned := spec.fingerprints.get("tokenizer")) else None


def tokenizer_folder(spec: PlannedSpec) -> Path | None:
    """Return the folder of `model.tokenizer`, if its files are on this machine."""
    name = spec.model.tokenizer or ""
    path = Path(name).expanduser()
    folder = path if path.is_dir() else folder_of(name, spec.root, tokenizer_commit(spec))
    return folder if folder and locate.has_tokenizer(folder) else None


def _has_other_tokenizer(spec: PlannedSpec) -> bool:
    submitted = spec.fingerprints.get("tokenizer")
    if not (spec.model.tokenizer and submitted) or locate.is_commit(submitted):
        return False
    folder = tokenizer_folder(spec)
    return not folder or fingerprints.of_tokenizer(folder, spec.root, remember=not spec.dry_run) != submitted
