"""Compose a config once for each combination of Hydra groups, and apply each point's values to it."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.override_parser.types import Override, OverrideType, ValueType
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf

from batchyard.launch.compose import sources
from batchyard.launch.compose.interpolation import interpolates, resolve
from batchyard.launch.compose.overrides import DELETE, Typed
from batchyard.spec import keys
from batchyard.spec.data import INPUT_KEYS
from batchyard.spec.errors import Problem, Refused, nearest

Point = Mapping[str, Any]
Choices = tuple[tuple[str, str | None], ...]
_ALWAYS_CHOSEN = ("model", "data", "prompt", "peft", "deepspeed", "cluster", "action", "experiment")
_INSTEAD_OF_GROUP = {"model": "model.name", "data": "data.path", "prompt": "prompt.name"}


class Composer:
    def __init__(self) -> None:
        self._repository = CachingConfigRepository(ConfigRepository(sources.search_path()))
        self.groups = sources.groups()
        self._base, self._changed = functools.cache(self._compose_groups), functools.cache(self._find_changed)

    def base(self, point: Point) -> keys.Tree:
        """Return the config that the point's groups compose to, before its values are applied."""
        return self._base(self._choices(point))[0]

    def compose(self, point: Point) -> keys.Tree:
        """Return the point's resolved config.

        Sections that it does not override are shared between points, not copied.
        """
        tree, base_interpolates = self._base(self._choices(point))
        tree = apply_values(tree, values := self._values(point))
        return resolve(tree) if base_interpolates or interpolates(values) else tree

    def unresolved(self, point: Point) -> keys.Tree:
        """Return the point's config with its interpolations unresolved."""
        return apply_values(self.base(point), self._values(point))

    def place_of(self, name: str) -> str:
        """Return the path of a file that a config names. On a site, a subclass maps it to the staged copy."""
        return name

    def groups_chosen_by(self, point: Point) -> dict[str, str | None]:
        """Return the group options that the point's experiment chooses in place of the defaults."""
        own, usual = (
            self._defaults(choices).overrides.known_choices
            for choices in ((("experiment", str(point["experiment"])),), ())
        )
        return {group: own[group] for group in self.groups if own.get(group) != usual.get(group)}

    def _values(self, point: Point) -> Point:
        values = {key: value for key, value in point.items() if key not in self.groups or isinstance(value, dict)}
        return {"deepspeed.file": point["deepspeed"]} | values if _is_json_file(point.get("deepspeed")) else values

    def _choices(self, point: Point) -> Choices:
        chosen: dict[str, str | None] = {}
        problems = []
        for group, name in point.items():
            if group not in self.groups or isinstance(name, dict):
                continue
            if group == "deepspeed" and _is_json_file(name):
                name = "none"
            chosen[group] = None if name is None or name is DELETE else str(name)
            if chosen[group] is not None and name not in self.groups[group]:
                problems += self._check_option(group, str(name))
        if problems:
            raise Refused(*problems)
        return tuple(sorted(chosen.items()))

    def _check_option(self, group: str, name: str) -> list[Problem]:
        """Check a group option that `groups` does not list. It may still exist, in a subfolder."""
        if name and ".." not in name and self._repository.config_exists(f"{group}/{name}"):
            return []
        fix = nearest(name, self.groups[group])
        if group in _INSTEAD_OF_GROUP and re.search(r"[/.]", name):
            fix = f"Did you mean {_INSTEAD_OF_GROUP[group]}={name}?"
        elif any((folder / group / f"{name}.yml").exists() for folder in sources.user_folders()):
            fix = f"Rename {name}.yml to {name}.yaml."
        return [Problem(group, name, f"no such {group}", fix)]

    def changed_groups(self, point: Point) -> list[str]:
        """Return the groups in which the point overrides its experiment's choice.

        The experiment's own keys in those groups are then ignored.
        """
        return self._changed(self._choices(point))

    def _find_changed(self, choices: Choices) -> list[str]:
        if not (experiment := dict(choices).get("experiment")) or len(choices) == 1:
            return []
        own = self._defaults((("experiment", experiment),)).overrides.known_choices
        return [group for group, name in choices if own.get(group) != name]

    def _defaults(self, choices: Choices) -> Any:
        overrides = []
        for group, name in choices:
            kind = OverrideType.CHANGE if group in _ALWAYS_CHOSEN else OverrideType.ADD
            kind = OverrideType.DEL if name is None else kind
            overrides.append(Override(kind, group, ValueType.ELEMENT, name, input_line=f"{group}={name}"))
        try:
            return create_defaults_list(self._repository, "config", overrides, prepend_hydra=False, skip_missing=False)
        except MissingConfigException as error:
            fix = nearest((error.missing_cfg_file or "").rpartition("/")[2], error.options or [])
            raise Refused(Problem("", None, str(error).splitlines()[0], fix)) from None
        except RecursionError:
            raise Refused(Problem("", None, "The defaults lists of these configs include each other")) from None
        except (HydraException, ValueError) as error:
            raise Refused(Problem("", None, " ".join(str(error).split()))) from None

    def _compose_groups(self, choices: Choices) -> tuple[keys.Tree, bool]:
        defaults, experiment = self._defaults(choices), dict(choices).get("experiment")
        changed = self._changed(choices)
        tree: keys.Tree = {}
        for entry in defaults.defaults:
            loaded = self._repository.load_config(entry.config_path)
            assert loaded is not None
            content: Any = OmegaConf.to_container(loaded.config)
            if entry.package in ("action", "cluster"):
                content = {"name": entry.config_path.rpartition("/")[2]} | content
            content = keys.with_value({}, entry.package, content) if entry.package else content
            if entry.config_path.startswith("experiment/"):
                content = {name: value for name, value in content.items() if name not in changed}
                tree = _clear_other_inputs(tree, content.get("data"))
            tree = keys.merged(tree, content)
        if keys.get(tree, "cluster.scheduler") != "local":
            tree = _with_slurms_variables(tree)
        # A grid under Hydra's own key works too.
        if (grid := keys.get(tree, "hydra.sweeper.params")) is not None:
            tree = keys.with_value(keys.without(tree, "hydra.sweeper.params"), "sweep.grid", grid)
        tree = tree if any(keys.leaves(tree.get("hydra", {}))) else keys.without(tree, "hydra")
        return tree | {"experiment": experiment}, interpolates(tree)


def _with_slurms_variables(tree: keys.Tree) -> keys.Tree:
    """Take the default account and Slurm cluster from the shell's variables.

    They are only defaults here, although sbatch would let them win over the spec.
    """
    for key, name in (("cluster.account", "SBATCH_ACCOUNT"), ("cluster.slurm_cluster", "SLURM_CLUSTERS")):
        # Some users name several clusters there, for squeue's sake.
        if (value := os.environ.get(name)) and "," not in value and (name, value) != ("SLURM_CLUSTERS", "all"):
            tree = keys.with_value(tree, key, keys.get(tree, key) or Typed(value))
    return tree


def _is_json_file(name: Any) -> bool:
    return isinstance(name, str) and name.lower().endswith(".json")


def apply_values(tree: keys.Tree, values: Point) -> keys.Tree:
    """Return the config with a point's values set, and without the keys that those make stale."""
    tree = _clear_other_inputs(tree, {key.removeprefix("data."): None for key in values if key.startswith("data.")})
    if "prompt.name" in values or "prompt.language" in values:
        tree = keys.without(keys.without(tree, "prompt.templates"), "prompt.backward_templates")
    if "prompt.examples" in values or "prompt.shots" in values:
        tree = keys.without(tree, "prompt.shot_pairs") if keys.get(tree, "prompt.examples") else tree
    for key, value in values.items():
        tree = keys.without(tree, key) if value is DELETE else keys.with_value(tree, key, value)
    return tree


def _clear_other_inputs(tree: keys.Tree, given: Any) -> keys.Tree:
    """Remove the data keys that `given` replaces, so that new data is not mixed with files of the old."""
    if not isinstance(given, dict) or not given.keys() & {*INPUT_KEYS, "sources"}:
        return tree
    kept = ["sources"] if "sources" in given else ["path"] if "path" in given else ["source", "target"]
    stale = [name for name in (*INPUT_KEYS, "sources") if name not in kept]
    if isinstance(keys.get(tree, "data.validation"), str | list):
        stale.append("validation")
    return functools.reduce(keys.without, (f"data.{name}" for name in stale), tree)
