"""Record in an adapter which base model it was trained on.

The record is PEFT's `revision` in `adapter_config.json`, so it travels with the adapter. PEFT passes it on with the
base's name, and Transformers ignores it for a folder.
"""

from dataclasses import dataclass
from pathlib import Path

from batchyard.models import format_1
from batchyard.runs import files

_FINGERPRINT, _RANDOM = "fingerprint-", "random-weights"


@dataclass(frozen=True)
class Base:
    """What an adapter has recorded of its base model. The fields are unset if it has recorded nothing."""

    # For a base on the Hub. batchyard records a commit, and others may give a branch or a tag.
    revision: str | None = None
    # For a base in a folder.
    fingerprint: str | None = None
    is_random: bool = False

    def as_revision(self) -> str | None:
        if self.is_random:
            return _RANDOM
        return _FINGERPRINT + self.fingerprint if self.fingerprint else self.revision


def trained_on(adapter: Path) -> Base:
    config = files.read_json(adapter / "adapter_config.json") or {}
    revision = str(config.get("revision") or "")
    if revision == _RANDOM:
        return Base(is_random=True)
    if revision.startswith(_FINGERPRINT):
        return Base(fingerprint=revision.removeprefix(_FINGERPRINT))
    if Path(config.get("base_model_name_or_path") or "").is_absolute():
        return Base(fingerprint=format_1.base_fingerprint(adapter))
    return Base(revision=revision or None)
