"""Find the user's modules that a Python program imports or names, recursively."""

# Paths are strings here, since pathlib would take most of a large project's time.
# ruff: noqa: PTH117, PTH118, PTH120, PTH207

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from batchyard.launch.own_code.code import (
    SHELL_SUFFIXES,
    Code,
    Project,
    is_installed,
    may_be_own_code,
    read_once,
    real_path,
)
from batchyard.launch.own_code.python_text import Mentions, mentions_in
from batchyard.spec.functions import code_folder
from batchyard.spec.memo import remembered

_DOTTED = re.compile(r"[A-Za-z_]\w*(\.\w+)*(\.|:\w+)?")
_COMMAND = re.compile(r"\s*\S+\s*$|\s*\S+\.(py|sh) |.*\b(python[\d.]*|(ba)?sh|\w+run|deepspeed|accelerate) | *-", re.S)

# Each folder to import from, and whether it is read in place: by a path that cannot be redirected to a copy.
SearchPath = tuple[tuple[str, bool], ...]


@dataclass(frozen=True)
class Start:
    """The entry point of a process: a file, or else a module."""

    file: str | None
    module: str | None
    cwd: str
    search_path: SearchPath
    in_place: bool


@remembered
def search_python(start: Start, arguments: frozenset[str], project: Project) -> tuple[Code, set[Start]]:
    """Return a Python program's code, and the processes that it starts.

    Any of its `arguments` may name a module that it imports.
    """
    search = _Search(start, project)
    search.run(arguments)
    return search.code, search.children


def module_like(arguments: Iterable[str]) -> frozenset[str]:
    return frozenset(filter(_DOTTED.fullmatch, arguments))


class _Search:
    def __init__(self, start: Start, project: Project) -> None:
        self.start, self.project, self.code = start, project, Code(project.folder)
        self.search_path = list(start.search_path)
        self.children: set[Start] = set()
        self.seen: set[tuple[str, bool]] = set()
        self.unread: list[tuple[str, bool]] = []
        self.names: set[str] = set()
        self.imports_by_name = False

    def run(self, arguments: frozenset[str]) -> None:
        if self.start.file:
            self._add([self.start.file], self.start.in_place)
        else:
            self._import(f"{self.start.module}.__main__")
        self.names |= arguments
        tried: set[str] = set()
        while self.unread:
            while self.unread:
                self._read(*self.unread.pop())
            # A plain word such as "train" is taken for train.py only where something imports by name.
            names = {name for name in self.names - tried if self.imports_by_name or re.search(r"[.:]\w", name)}
            for name in sorted(names):
                self._import_named(name)
            tried |= names

    def _add(self, paths: Iterable[str], in_place: bool) -> None:
        for path in paths:
            if (path, in_place) not in self.seen:
                self.seen.add((path, in_place))
                self.unread.append((path, in_place))

    def _read(self, path: str, in_place: bool) -> None:
        self.code.add_file(path, self.project, in_place=in_place)
        found = mentions_in(read_once(path) or b"") or Mentions()
        # The program may mean any of these parents of `__file__`, so all are tried.
        around = [str(folder) for folder in Path(path).parents][:4]
        for name, is_beside in found.search_path:
            folders = [os.path.join(folder, name) for folder in (around if is_beside else [self.start.cwd])]
            is_fixed = in_place or not is_beside or os.path.isabs(name)
            self.search_path += [(os.path.normpath(folder), is_fixed) for folder in folders]
        for level, name in found.imports:
            if level:
                self._add(_files_of(name, os.path.normpath(path + "/.." * level)), in_place)
            else:
                self._import(name)
        self.imports_by_name |= found.imports_by_name
        self.names |= module_like(found.strings)
        if found.imports_by_name and path.endswith("/__init__.py"):
            # A registry, which loads its package's modules.
            self._add(_files_of("*", around[0]), in_place)
        self.children |= {
            Start(None, name, self.start.cwd, self._in_place(self.start.cwd), True) for name in found.runs
        }
        for name in found.beside:
            self._start_scripts(name, path, around, in_place)
            self._start_scripts(name, path, [] if self.start.cwd in around else [self.start.cwd], True)
        for text in filter(_COMMAND.match, found.strings):
            self._start_scripts(text, path, [self.start.cwd, around[0]], True)

    def _in_place(self, first: str) -> SearchPath:
        return tuple((folder, True) for folder in (first, *(folder for folder, _ in self.start.search_path[1:])))

    def _start_scripts(self, text: str, named_by: str, folders: Sequence[str], in_place: bool) -> None:
        """Follow the scripts that a string names, as a path or inside a shell command."""
        if not folders or "\0" in text:
            return
        names = (word.strip("'\";") for word in text.split())
        for name in (name for name in names if name.endswith((".py", *SHELL_SUFFIXES))):
            # The slash may be that of f"{folder}/run.sh".
            paths = [real_path(os.path.join(folder, part)) for part in (name, name.lstrip("/")) for folder in folders]
            path = next(filter(os.path.isfile, paths), paths[0])
            if path in (named_by, self.start.file) or not may_be_own_code(path):
                continue
            if not self.code.is_input_file(path, read_once(named_by) or b"", self.project):
                continue
            if in_place or os.path.isabs(name) or not path.endswith(".py"):
                self.children.add(Start(path, None, self.start.cwd, self._in_place(os.path.dirname(path)), True))
            else:
                self.search_path.append((os.path.dirname(path), False))
                self.code.late.add(path)
                self._add([path], False)

    def _import_named(self, name: str) -> None:
        """Follow a dotted string if it names a module or something defined in one.

        Without that test, "eval.log" would add eval.py.
        """
        if name.endswith("."):
            # The program completes it, so it may be any module of the package.
            self._import(f"{name}*")
            return
        paths, _ = self._find(dotted := name.replace(":", "."))
        module, _, last = dotted.replace(".", "/").rpartition("/")
        whole = f"/{module}/{last}" if module else f"/{last}"
        defines = rf"^\s*((def|class) +{last}\b|{last} *[:=,]|from .* import .*\b{last}\b)".encode()
        is_module = paths and paths[-1].endswith((f"{whole}.py", f"{whole}/__init__.py"))
        if is_module or (paths and re.search(defines, read_once(paths[-1]) or b"", re.M)):
            self._import(f"{dotted}.__main__")

    def _import(self, name: str) -> None:
        self._add(*self._find(name))

    def _find(self, name: str) -> tuple[list[str], bool]:
        """Return the files that importing a dotted name runs, and whether they are read in place."""
        top = name.partition(".")[0]
        if top == "batchyard":
            return [], False
        for folder, in_place in self.search_path:
            if paths := _files_of(name, folder):
                return paths, in_place
        if top not in sys.stdlib_module_names and (installed := _editable_folder(name)):
            self.code.installs.add(installed)
            return _files_of(name, installed), self.start.in_place
        return [], False


@remembered
def _files_of(name: str, folder: str) -> list[str]:
    return [path for path in _candidates(name, folder) if not is_installed(os.path.dirname(path))]


def _candidates(name: str, folder: str) -> Iterator[str]:
    for part in name.split("."):
        if part == "*":
            names = (*glob.glob("*.py", root_dir=folder), *glob.glob("*/__init__.py", root_dir=folder))
            yield from (f"{folder}/{name}" for name in sorted(names))
            return
        folder = f"{folder}/{part}"
        yield from list(filter(os.path.isfile, (f"{folder}/__init__.py", f"{folder}.py")))[:1]


@remembered
def _editable_folder(name: str) -> str | None:
    """Return the folder of a module that is neither beside the script nor in site-packages, or None."""
    modules = (".".join(name.split(".")[:length]) for length in range(1, name.count(".") + 2))
    folder = next(filter(None, (code_folder(module) for module in modules if _DOTTED.fullmatch(module))), None)
    return real_path(folder) if folder and os.path.isabs(folder) and not _holds_installs(folder) else None


@remembered
def _holds_installs(folder: str) -> bool:
    """Tell whether a folder holds installed packages. It may have any name, as after `pip install --target`."""
    return bool(glob.glob("*.dist-info", root_dir=folder))
