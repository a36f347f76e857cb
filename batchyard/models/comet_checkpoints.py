"""Find a COMET checkpoint and its encoder's tokenizer, in a folder or on the Hub. It imports no torch."""

import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from batchyard.models import fingerprints, locate
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.memo import remembered
from batchyard.spec.paths import absolute, found_within

SETTINGS, WEIGHTS = "hparams.yaml", "checkpoints/model.ckpt"
_ENCODER_CONFIG = "config.json"
_ENCODER_FILES = (_ENCODER_CONFIG, "*token*.json", "vocab.txt", "*.model")
_NAME_ONE = f"Name a Hub id, a folder with {SETTINGS} and {WEIGHTS}, or a .ckpt file in such a folder."


@dataclass(frozen=True)
class Checkpoint:
    metric: str
    # A Hub id or an absolute path.
    name: str
    weights: Path
    settings: dict[str, Any] = field(compare=False)

    @property
    def folder(self) -> Path:
        return self.weights.parents[1]

    @property
    def is_on_hub(self) -> bool:
        return not Path(self.name).is_absolute()

    @property
    def label(self) -> str:
        """Its name in a metric's signature, which shows no private path."""
        return self.name if self.is_on_hub else self.folder.name

    @property
    def inputs(self) -> Sequence[str]:
        """Which of `src`, `mt` and `ref` the model reads."""
        kind = self.settings["class_identifier"]
        usual = ("src", "mt") if kind == "referenceless_regression_metric" else ("src", "mt", "ref")
        return self.settings.get("input_segments") or usual

    @property
    def needs_references(self) -> bool:
        """Whether the model cannot score without references. Most unified models, such as XCOMET, can."""
        is_unified = self.settings["class_identifier"] in ("unified_metric", "xcomet_metric")
        return "ref" in self.inputs and not (is_unified and "src" in self.inputs)

    @property
    def encoder(self) -> str:
        """The folder or the Hub id of its encoder's config and tokenizer."""
        name = str(self.settings["pretrained_model"])
        return str(found_within(self.folder, name) or name)

    def version(self, root: str, *, remember: bool) -> str:
        """Return its commit, or a fingerprint of its files."""
        if self.is_on_hub:
            return self.folder.name
        return fingerprints.of_files([self.weights, self.folder / SETTINGS], root, remember=remember)

    def problem(self, reason: str, fix: str = "") -> Problem:
        return Problem(f"metric_models.{self.metric}", self.name, reason, fix, "metrics")


@remembered
def find(metric: str, name: str, commit: str | None = None, *, online: bool) -> Checkpoint:
    """Read a checkpoint's settings, which is all that is downloaded of it. Raises `Refused`."""

    def refusal(reason: str) -> Refused:
        return Refused(Problem(f"metric_models.{metric}", name, reason, _NAME_ONE))

    if os.path.isdir(path := absolute(name)):  # noqa: PTH112
        name, weights = str(path), path / WEIGHTS
    elif os.path.isfile(path) and len(path.parents) > 1:  # noqa: PTH113
        name, weights = str(path), path
    elif locate.is_hub_id(name) and not name.endswith(".ckpt"):
        weights = _from_hub(metric, name, SETTINGS, commit, online).parent / WEIGHTS
    else:
        raise refusal("no such file or folder")
    file = weights.parents[1] / SETTINGS
    try:
        # Lightning may have written Python's tags, which this loader reads as plain values.
        settings = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError):
        raise refusal(f"{file.parent} has no readable {SETTINGS}") from None
    if not (isinstance(settings, dict) and {"class_identifier", "pretrained_model"} <= settings.keys()):
        raise refusal(f"{file} is not that of a COMET model")
    return Checkpoint(metric, name, weights, settings)


@remembered
def require_files(checkpoint: Checkpoint, *, online: bool) -> None:
    """Refuse a checkpoint whose weights or encoder are not here and cannot be downloaded."""
    metric, weights, encoder = checkpoint.metric, checkpoint.weights, checkpoint.encoder
    if checkpoint.is_on_hub and not online:
        _from_hub(metric, checkpoint.name, WEIGHTS, checkpoint.folder.name, online)
    elif not checkpoint.is_on_hub and not zipfile.is_zipfile(weights):
        reason = f"{weights} is damaged, or no checkpoint" if weights.exists() else f"has no {WEIGHTS}"
        raise Refused(checkpoint.problem(reason, _NAME_ONE))
    if locate.is_hub_id(encoder):
        folder = _from_hub(metric, encoder, _ENCODER_CONFIG, None, online).parent
        if not (online or _has_vocabulary(folder)):
            raise Refused(_not_cached(metric, encoder))
    elif not (Path(encoder, _ENCODER_CONFIG).is_file() and _has_vocabulary(Path(encoder))):
        fix = f"Put a copy, with {_ENCODER_CONFIG} and the tokenizer, inside the checkpoint's folder."
        raise Refused(checkpoint.problem(f"its encoder {encoder} is not there", fix))


@remembered
def download(checkpoint: Checkpoint) -> Path:
    """Download whatever is not in the Hub's cache, and return the encoder's folder."""
    if checkpoint.is_on_hub:
        _from_hub(checkpoint.metric, checkpoint.name, WEIGHTS, checkpoint.folder.name, online=True)
    if not locate.is_hub_id(encoder := checkpoint.encoder):
        return Path(encoder)
    folder = _from_hub(checkpoint.metric, encoder, _ENCODER_CONFIG, None, online=True).parent
    if not _has_vocabulary(folder):
        from huggingface_hub import snapshot_download

        snapshot_download(encoder, revision=folder.name, allow_patterns=list(_ENCODER_FILES), ignore_patterns="*/*")
    return folder


def _has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.txt", "*.model"))


def _not_cached(metric: str, repository: str) -> Problem:
    reason = f"{repository} is not in the Hugging Face cache, and the compute nodes are offline"
    return Problem(f"metric_models.{metric}", None, reason, check="offline")


def _from_hub(metric: str, repository: str, file: str, commit: str | None, online: bool) -> Path:
    """Return the path of a Hub file. The cache comes first, so that a run's commit does not change with the Hub."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    key = f"metric_models.{metric}"
    try:
        if isinstance(cached := hub.try_to_load_from_cache(repository, file, revision=commit), str):
            return Path(cached)
        if not online:
            raise Refused(_not_cached(metric, repository))
        return Path(hub.hf_hub_download(repository, file, revision=commit))
    except errors.GatedRepoError:
        fix = f"Ask for access at https://huggingface.co/{repository}, then run `hf auth login` or export HF_TOKEN."
        raise Refused(Problem(key, None, f"{repository} is gated", fix)) from None
    except errors.RemoteEntryNotFoundError:
        raise Refused(Problem(key, None, f"{repository} has no {file}", _NAME_ONE)) from None
    except (OSError, ValueError, errors.HTTPError, errors.EntryNotFoundError):
        reason = f"{repository} is not a folder, or a model that the Hub gives this machine"
        raise Refused(Problem(key, None, reason, "Check the spelling, the network and HF_TOKEN.")) from None
