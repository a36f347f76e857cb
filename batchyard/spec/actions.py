"""What an action is. Each has a file in `conf/action/`, and those files are the only list of them."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import StringConstraints, model_validator

import batchyard
from batchyard.spec.errors import Problem, Refused
from batchyard.spec.functions import import_function
from batchyard.spec.paths import SITE_VARIABLE
from batchyard.spec.section import Section, Text
from batchyard.spec.settings import Settings
from batchyard.spec.yaml_files import read_yaml

SHIPPED_DIR = Path(batchyard.__file__).parent / "conf"
FunctionName = Annotated[str, StringConstraints(pattern=r"^[\w.]+:\w+$")]
# The sections that any action may use.
SHARED_SECTIONS = ("model", "data", "prompt", "peft", "deepspeed", "trainer", "generation", "metrics", "metric_models")
_NOT_IN_FORMAT_1 = ("settings", "leaves", "extras", "table")


class PlotSpec(Section):
    """One plot of an action's runs."""

    y: Text
    """The metric to plot. Its heading in `columns` is the axis's title."""
    x: Text | None = None
    """What each run's curve runs along: `step`, or a figure that it logs or has in its `sets`. Unset: a bar plot."""
    title: Text | None = None
    """The plot's title. Unset: the metric's heading."""
    log_x: bool = False
    """Make the x axis logarithmic."""


class TableSpec(Section):
    """How `report` shows the action's runs."""

    name: Text | None = None
    """The table's name. Actions with the same name share a table. Unset: the action's name."""
    title: Text | None = None
    """The table's title on the HTML page. Unset: its name."""
    columns: dict[str, Text] = {}
    """The action's own metrics that the table shows first, with their headings."""
    set_up: list[Text] = []
    """The keys that the page lists under Set-up, where all runs agree in them."""
    plots: list[PlotSpec] = []
    """Plots of the action's own metrics. Scores, losses and speeds in tokens are plotted anyway."""


class TimingSpec(Section):
    """How a run's time is estimated from a completed run of the same model and layout."""

    keys: list[Text] = []
    """The keys and sections that must also be the same in the earlier run."""
    scale: FunctionName | None = None
    """A function of the spec, the earlier run and its seconds that returns seconds or None. Unset: the same time."""


class ActionSpec(Section):
    name: Text
    """The action's name. A run's id starts with it, unless there is an experiment."""
    run: FunctionName
    """The function that does the work, as `module:function`. It takes the spec and a context."""
    settings: dict[Annotated[str, StringConstraints(pattern=r"^[a-z]\w*$")], FunctionName] = {}
    """The action's own sections, each with its class, which derives from `batchyard.Settings` and imports no torch."""
    checks: list[FunctionName] = []
    """Functions of the spec that yield problems before the queue. They must not import torch."""
    disk: FunctionName | None = None
    """A function that returns the bytes that a run will write, so that a whole sweep's disk space can be checked."""
    code: Text | None = None
    """The folder with the action's own code, which joins the snapshot. Unset: found from `run`."""
    reads: list[Literal["model", "data", "prompt", "deepspeed"]] = []
    """The sections whose files are located, read and fingerprinted when the run is planned."""
    locate: FunctionName | None = None
    """A function that locates the files of the action's own section. It returns what changes, and `fingerprints`."""
    uses: list[str] | None = None
    """The sections and keys besides `reads`, `params` and `env` that change its result, and so its id. Unset: all."""
    leaves: list[Literal["model", "copy", "data", "scores"]] | None = None
    """What later runs can take: in `model/` a model that it trained or a copy of the one that it read, its
    `data_file`, or scores on its data. Unset: a model, if it reads one and uses `trainer`."""
    data_file: Text | None = None
    """The file in the run's folder that `data.path=run:RUN` reads. Unset: the examples that it held out."""
    extras: list[Text] = []
    """batchyard's extras that `stage` installs for it, besides those that follow from `reads`."""
    timing: TimingSpec | None = None
    """How a run's time is estimated before the queue. Unset: it is not."""
    table: TableSpec | None = None
    """How `report` shows the action's runs. Unset: it shows all that the action returns."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, given: Any) -> Any:
        """Complete an action as format 1 stored it, from today's file of the same function or name."""
        if not isinstance(given, dict) or "settings" in given or "leaves" in given:
            return given
        given = {key: _moved(value) for key, value in given.items()}
        module, listed = str(given.get("run")).partition(":")[0], _shipped()
        like = next((one for one in listed.values() if one["run"].partition(":")[0] == module), None)
        like = like or next((one for one in listed.values() if one["name"] == given.get("name")), {})
        return {key: like[key] for key in _NOT_IN_FORMAT_1 if key in like} | given

    @property
    def is_shipped(self) -> bool:
        return self.run.startswith("batchyard.")

    @property
    def trains(self) -> bool:
        return not self.ignores("trainer") if self.leaves is None else "model" in self.leaves

    @property
    def scores(self) -> bool:
        return "scores" in (self.leaves or ())

    @property
    def copies(self) -> bool:
        return "copy" in (self.leaves or ())

    def used_keys(self, *, translates: bool) -> tuple[str, ...]:
        """Return the sections and keys that change its result. `translates` is `trainer.eval_translations`."""
        if self.uses is None:
            return (*SHARED_SECTIONS, *self.settings)
        scoring = ("generation", "metrics") if translates and "trainer" in self.uses else ()
        used = (*self.reads, *self.uses, *self.settings, *scoring)
        return (*used, "metric_models") if "metrics" in used else used

    def ignores(self, section: str) -> bool:
        return self.uses is not None and not any(key.partition(".")[0] == section for key in (*self.reads, *self.uses))


def user_folders() -> list[Path]:
    """List the user's folders of configs, which win over the shipped one."""
    named = [Path(folder) for folder in os.environ.get("BATCHYARD_CONF", "").split(os.pathsep) if folder]
    for folder in named:
        if not folder.is_dir():
            raise Refused(Problem("BATCHYARD_CONF", folder, "no such folder"))
    personal = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "batchyard"
    # On a site, a laptop's configs come in BATCHYARD_CONF. The copy in ./conf is for its scripts, and may be older.
    folders = (*[Path("conf")] * (SITE_VARIABLE not in os.environ), *named, personal)
    # In a checkout ./conf is the shipped folder, which must not win over the user's.
    return [folder.absolute() for folder in folders if folder.is_dir() and not folder.samefile(SHIPPED_DIR)]


def _actions_in(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and content of each action's file in a folder of configs."""
    for file in sorted((folder / "action").glob("*.yaml")):
        # A file that cannot be read is refused when it is chosen.
        with contextlib.suppress(Refused):
            if isinstance(content := read_yaml(file), dict):
                yield file.stem, content["action"] if isinstance(content.get("action"), dict) else content


@functools.cache
def _shipped() -> dict[str, dict[str, Any]]:
    return {name: action for name, action in _actions_in(SHIPPED_DIR) if "run" in action}


@functools.cache
def shipped_sections() -> dict[str, str]:
    """Return the class of each shipped action's section, by the section's name. Any spec may have these."""
    return {name: kind for action in _shipped().values() for name, kind in action.get("settings", {}).items()}


def listed_sections() -> dict[str, str]:
    """Return the class of each section that a user's action or a shipped one has, by the section's name."""
    listed = (action.get("settings") for folder in reversed(user_folders()) for _, action in _actions_in(folder))
    return {name: kind for one in listed if isinstance(one, dict) for name, kind in one.items()} | shipped_sections()


def import_settings(name: str, kind: str) -> type[Settings]:
    try:
        found = import_function(kind)
    except Exception as error:
        raise Refused(Problem(f"action.settings.{name}", kind, f"cannot be imported: {error}")) from None
    if not (isinstance(found, type) and issubclass(found, Settings)):
        raise Refused(Problem(f"action.settings.{name}", kind, "must be a class that derives from batchyard.Settings"))
    return found


def settings_class(name: str) -> type[Settings] | None:
    """Find the class of a section by its name alone, as for a key on the command line."""
    with contextlib.suppress(Refused):
        if kind := shipped_sections().get(name) or listed_sections().get(name):
            return import_settings(name, kind)
    return None


def _moved(value: Any) -> Any:
    """Name batchyard's own functions by the modules that they are in today."""
    if isinstance(value, list):
        return list(map(_moved, value))
    if not isinstance(value, str) or not value.startswith("batchyard."):
        return value
    module, colon, function = value.partition(":")
    return _moved_modules().get(module, module) + colon + function


@functools.cache
def _moved_modules() -> dict[str, str]:
    return read_yaml(SHIPPED_DIR / "format_1_modules.yaml")
