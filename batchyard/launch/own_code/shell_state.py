"""Track a shell's variables and working folder without running it. Each has a list of its possible values."""

import contextlib
import glob
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from batchyard.launch.own_code.code import real_path
from batchyard.launch.own_code.shell_text import UNKNOWN, values_of

_MOST_FOLDERS = 64


@dataclass
class Shell:
    variables: dict[str, list[str]]
    # The working folders that `)` and `popd` return to.
    folder_stack: list[list[str]] = field(default_factory=list)

    @classmethod
    def starting_in(cls, folder: str, variables: Mapping[str, str]) -> "Shell":
        # Nothing in the run's own folder is an input.
        fixed = {"PWD": folder, "BATCHYARD_RUN_DIR": os.devnull}
        return cls({name: [value] for name, value in (dict(variables) | fixed).items()})

    @property
    def folders(self) -> list[str]:
        return self.variables["PWD"]

    def child(self, **variables: list[str]) -> "Shell":
        return Shell(self.variables | variables)

    @contextlib.contextmanager
    def running(self, script: str, arguments: list[list[str]], *, is_sourced: bool) -> Iterator["Shell"]:
        own = {str(number): values for number, values in enumerate([[script], *arguments])}
        inner = self if is_sourced else self.child(**own)
        outer, inner.variables["BASH_SOURCE"] = inner.variables.get("BASH_SOURCE", []), [script]
        yield inner
        inner.variables["BASH_SOURCE"] = outer

    def values_of(self, word: str) -> list[str]:
        return values_of(word, self.variables)

    def paths_of(self, name: str) -> list[str]:
        return [] if "\0" in name else [real_path(os.path.join(folder, name)) for folder in self.folders]  # noqa: PTH118

    def matches(self, name: str) -> list[str]:
        """Expand a glob in the working folders. A part that only the running shell knows matches anything."""
        if UNKNOWN not in name and not glob.has_magic(name):
            return [name]
        pattern = name.removeprefix(f"{UNKNOWN}/").replace(UNKNOWN, "*")
        return sorted(found for folder in self.folders for found in glob.glob(pattern, root_dir=folder))  # noqa: PTH207

    def assign(self, name: str, values: list[str]) -> None:
        self.variables[name] = list(dict.fromkeys([*values, *self.variables.get(name, ())]))

    def apply_operator(self, operator: str) -> None:
        if operator == "(":
            self.folder_stack.append(self.folders)
        elif operator == ")" and self.folder_stack:
            self.variables["PWD"] = self.folder_stack.pop()

    def apply_builtin(self, program: str, arguments: list[list[str]]) -> bool:
        """Apply `for`, `cd`, `pushd` or `popd` to the state, and return whether the command was one of them."""
        if program == "for" and arguments:
            items = (item for values in arguments[2:] for value in values for item in value.split())
            listed = [found for item in items for found in ([item] if UNKNOWN in item else self.matches(item))]
            self.assign(arguments[0][0], listed)
        elif program in ("cd", "pushd", "popd"):
            self._change_folder(program, arguments[-1] if arguments else [])
        else:
            return False
        return True

    def _change_folder(self, program: str, targets: list[str]) -> None:
        here = self.folders
        if program == "pushd":
            self.folder_stack.append(here)
        if program == "popd":
            there = self.folder_stack.pop() if self.folder_stack else here
        elif targets == ["-"]:
            there = self.variables.get("OLDPWD", here)
        else:
            there = [path for name in targets if UNKNOWN not in name for path in self.paths_of(name)]
        self.variables |= {"PWD": list(dict.fromkeys(there))[:_MOST_FOLDERS] or here, "OLDPWD": here}
