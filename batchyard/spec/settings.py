"""An action's own section of the spec, and what it can tell the planner."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from batchyard.spec.model import ModelSpec
from batchyard.spec.section import Section


class Settings(Section):
    """The base of an action's typed section. Its fields are keys; override the rest where it applies."""

    # Keys that name a file or a folder, which `stage` carries to the site.
    FILES: ClassVar[tuple[str, ...]] = ()
    # Keys that name a small file which `action.locate` reads into another key, with that key.
    READ_INTO: ClassVar[Mapping[str, str]] = {}
    # Keys that name a file whose fingerprint `action.locate` gives, with its name. The id has that in their place.
    FINGERPRINTED: ClassVar[Mapping[str, str]] = {}
    # Keys that change no result.
    OUTSIDE_ID: ClassVar[tuple[str, ...]] = ()
    # Keys whose text may hold a pipeline's `from:NAME`. There, and in `env`, that becomes `run:RUN`.
    NAMES_RUNS: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def of(cls, spec: BaseModel) -> Self:
        """Give a spec's section of this class, for a type checker to follow."""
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
        """Give the figure that `best:` chooses by, as `max:NAME` or `min:NAME`, where `trainer` does not."""
        return None

    def needed_environments(self) -> set[str]:
        """Name the side environments that `stage` builds for it. On this machine, its check calls `make_ready`."""
        return set()

    def hub_datasets(self) -> list[tuple[str, str | None, str | None]]:
        """Give the id, subset and revision of each data set that the action reads from the Hub, besides `data`."""
        return []

    def leaves_output(self) -> bool:
        """Say whether the action leaves what `action.leaves` lists, with these values."""
        return True

    def loads_model(self) -> bool:
        """Say whether `model.name` is a model to load. It may only be what a server calls one."""
        return True

    def second_model(self) -> ModelSpec | None:
        """Give a model that the section's `name` and `revision` stand for. It is located, pinned and staged."""
        return None

    def shell_line(self) -> str | None:
        """Give the line that the action hands to bash, whose scripts are then part of the run."""
        return None

    def source_tree(self) -> tuple[str, Mapping[str, tuple[str, ...]]] | None:
        """Give a checkout whose code is part of the run, and the endings of the files that count in each folder."""
        return None

    def scored_on(self) -> Any:
        """Give what decides the examples that the run is scored on, where `data` does not."""
        return None

    def run_ahead(self, spec: Any) -> dict[str, Any] | None:
        """Give the config of a run that must complete before this planned spec's, with `action` as a name."""
        return None


class StoredSettings(Settings):
    """The section of a user's action, where a run is only looked at and that action's code is not imported."""

    model_config = ConfigDict(extra="allow")
