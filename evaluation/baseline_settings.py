"""The `baseline` section of a spec: the model that an evaluation's translations are compared with."""

from batchyard.spec.model import ModelSpec
from batchyard.spec.section import Text
from batchyard.spec.settings import Settings

PARENT, ORIGIN = "parent", "origin"


class BaselineSpec(Settings):
    """A second model that translates the same test set, for a paired significance test."""

    FILES = ("name",)
    FINGERPRINTED = {"name": "baseline_model"}

    name: Text | None = None
    """A model, as in `model.name`; `parent`, which the run was trained from; or `origin`, where its chain began."""
    revision: Text | None = None
    """A branch, tag or commit on the Hub."""

    @property
    def is_ancestor(self) -> bool:
        return self.name in (PARENT, ORIGIN)

    def second_model(self) -> ModelSpec | None:
        return ModelSpec(name=self.name, revision=self.revision) if self.name and not self.is_ancestor else None
