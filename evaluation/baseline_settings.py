"""The model that an evaluation's translations are compared with."""

from batchyard.spec.model import ModelSpec
from batchyard.spec.section import Text
from batchyard.spec.settings import Settings

PARENT, ORIGIN = "parent", "origin"


class BaselineSpec(Settings):
    """A second model that translates the test set, for the paired test."""

    FILES = ("name",)
    FINGERPRINTED = {"name": "baseline_model"}

    name: Text | None = None
    """As `model.name`; or `parent` for what the run was trained from, or `origin` for what its chain began from."""
    revision: Text | None = None
    """A branch, tag or commit on the Hub."""

    @property
    def is_ancestor(self) -> bool:
        return self.name in (PARENT, ORIGIN)

    def second_model(self) -> ModelSpec | None:
        return ModelSpec(name=self.name, revision=self.revision) if self.name and not self.is_ancestor else None
