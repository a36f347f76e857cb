"""An action's own section of the spec, and what it can tell the planner."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from batchyard.spec.model import ModelSpec
from batchyard.spec.section import Section


class Settings(Section):
    """The base class of an action's own section. Its fields are the keys, and its methods may be overridden."""

    # Keys that name a file or a folder, which `stage` carries to the site.
    FILES: ClassVar[tuple[str, ...]] = ()
    # Maps each key that names a small file to the key that `action.locate` reads the file into.
    READ_INTO: ClassVar[Mapping[str, str]] = {}
    # Maps each key that names a file to its fingerprint's name from `action.locate`, which replaces it in the id.
    FINGERPRINTED: ClassVar[Mapping[str, str]] = {}
    # Keys that change no result.
    OUTSIDE_ID: ClassVar[tuple[str, ...]] = ()
    # Keys whose text may hold a pipeline's `from:NAME`. There, and in `env`, that becomes `run:RUN`.
    NAMES_RUNS: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def of(cls, spec: BaseModel) -> Self:
        """Return a spec's section of this class, in a way that a type checker can follow."""
        return next((found for found in (spec.model_extra or {}).values() if isinstance(found, cls)), None) or cls()

    def needed_extras(self) -> set[str]:
        """Name the extras of batchyard that these values need, besides `action.extras`."""
        return set()

    def reads(self) -> list[str]:
        """Name the sections that the action reads with these values, besides `action.reads`."""
        return []

    def starts_ranks(self) -> bool:
        """Say whether the action starts a node's processes itself, and so runs once a node."""
        return False

    def ranked_by(self) -> str | None:
        """Return the figure that `best:` chooses by, as `max:NAME` or `min:NAME`, where `trainer` names none."""
        return None

    def loss_settings(self, spec: Any) -> dict[str, Any]:
        """Return the values that define this planned spec's loss, by key. Losses compare only where they agree."""
        return {}

    def needed_environments(self) -> set[str]:
        """Name the side environments that `stage` builds for it. On this machine, its check calls `make_ready`."""
        return set()

    def hub_datasets(self) -> list[tuple[str, str | None, str | None]]:
        """Return the id, subset and revision of each data set that the action reads from the Hub, besides `data`."""
        return []

    def leaves_output(self) -> bool:
        """Say whether the action leaves what `action.leaves` lists, with these values."""
        return True

    def loads_model(self) -> bool:
        """Say whether `model.name` is a model to load, and not only the name by which a server knows one."""
        return True

    def second_model(self) -> ModelSpec | None:
        """Return a model that the section's `name` and `revision` stand for. It is located, pinned and staged."""
        return None

    def shell_line(self) -> str | None:
        """Return the line that the action gives to bash, whose scripts are then part of the run."""
        return None

    def source_tree(self) -> tuple[str, Mapping[str, tuple[str, ...]]] | None:
        """Return a checkout whose code is part of the run, and the file endings that count in each of its folders."""
        return None

    def scored_on(self) -> Any:
        """Return the values that decide which examples the run is scored on, where `data` does not."""
        return None

    def run_ahead(self, spec: Any) -> dict[str, Any] | None:
        """Return the config of a run that must complete before this planned spec's, with `action` as a name."""
        return None


class StoredSettings(Settings):
    """The section of a user's action, where a run is only looked at and that action's code is not imported."""

    model_config = ConfigDict(extra="allow")
