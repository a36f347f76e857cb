"""Read a eurohpc-llm-bench experiment, and keep track of which of its keys have been converted."""

from typing import Any

from batchyard.cli.eurohpc.project import Project
from batchyard.spec import keys
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.yaml_files import read_yaml

# Values by batchyard's dotted keys. None leaves a key at its default.
Settings = dict[str, Any]
# An override of any of these replaces the experiment's data.
DATA_KEYS = {"data", "data.path", "data.source", "data.sources"}
_SUFFIXES = (".yml", ".yaml")
_NOT_NEEDED = {
    "model_label output_dir_tag logging_dir_tag MODEL_TRAINING_OUTPUT": "a run's folder is named by its id, under root",
    "label_names remove_unused_columns": "batches hold only tokens and labels",
    "add_special_tokens": "each example gets exactly one BOS, whether its text has one or not",
    "device device_map max_memory": "each rank has the whole model on its own GPU, or on the CPU if there is none",
}
# The original reads YAML 1.1, and a command line has only text.
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": False}


class Experiment:
    """An experiment's values. The `take` methods mark a key as converted, and `unmatched` reports the others."""

    def __init__(self, values: dict[str, Any], typed: set[str]) -> None:
        self._values, self._typed, self._taken = values, typed, set[str]()
        self._notes: list[Problem] = []

    @classmethod
    def read(cls, given: dict[str, Any], project: Project) -> "Experiment":
        """Read the experiment file, and apply the command line's values over it.

        As in the original, the action's default experiment is read too only if `--action` is on the command line.
        """
        paths = [project.require("--experiment", given.pop("experiment"), "EXPERIMENTS_DIR", *_SUFFIXES)]
        if name := project.settings.get(f"DEFAULT_{str(given.get('action')).upper()}_EXPERIMENT"):
            paths[:0] = filter(None, [project.find(name, "EXPERIMENTS_DIR", *_SUFFIXES)])
        tree: keys.Tree = {}
        for path in paths:
            if not isinstance(content := read_yaml(path), dict):
                raise Refused(Problem(str(path), None, "is no experiment", "Write one KEY: VALUE a line."))
            tree |= content
        whole = {name: tree.pop(name) for name in ("deepspeed", "max_memory") if name in tree}
        typed = {name: _as_number(value) for name, value in given.items()}
        return cls(dict(keys.leaves(tree)) | whole | typed, set(typed))

    def take(self, key: str, default: Any = None) -> Any:
        self._taken.add(key)
        return default if (value := self._values.get(key)) is None else value

    def take_list(self, key: str) -> list[str]:
        value = self.take(key, [])
        return [str(item) for item in (value if isinstance(value, list) else [value])]

    def take_count(self, key: str, default: int) -> int:
        if type(value := self.take(key, default)) is not int or value < 1:
            raise Refused(Problem(key, value, "must be a whole number from 1"))
        return value

    def require(self, key: str) -> Any:
        if not (value := self.take(key)):
            raise Refused(Problem(key, None, "is required", f"Add it to the experiment, or give --{key}."))
        return value

    def is_on(self, key: str) -> bool:
        if (text := str(value := self.take(key)).lower()) not in _BOOLEANS:
            raise Refused(Problem(key, value, "must be true or false"))
        return _BOOLEANS[text]

    def note(self, key: str, reason: str) -> None:
        """Add a warning that batchyard follows this key only in part."""
        self._notes.append(Problem(key, None, reason, level="warning"))

    def unmatched(self) -> list[Problem]:
        """Return the warnings, with one for each key that was never taken. Raises `Refused` if such a key was typed."""
        left = [key for key in self._values if key not in self._taken]
        for names, reason in _NOT_NEEDED.items():
            if found := [key for key in left if key in names.split()]:
                self._notes.append(Problem(", ".join(found), None, f"no equivalent: {reason}", level="warning"))
                left = [key for key in left if key not in found]
        reason = "has no equivalent in batchyard"
        unknown = {key: nearest(key, self._taken) for key in left}
        if mistyped := [Problem(f"--{key}", None, reason, fix) for key, fix in unknown.items() if key in self._typed]:
            raise Refused(*mistyped)
        reason += ", and is not used"
        return self._notes + [Problem(key, None, reason, fix, level="warning") for key, fix in unknown.items()]


def _as_number(value: Any) -> Any:
    for kind in (int, float) if isinstance(value, str) else ():
        try:
            return kind(value)
        except ValueError:
            continue
    return value
