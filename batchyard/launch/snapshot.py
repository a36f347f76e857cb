"""A copy of the code as submitted, named by its content, which jobs run in place of the live files."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import batchyard
from batchyard.runs import files
from batchyard.runs.folder import Root
from batchyard.spec.errors import Problem, Refused

_USER_SUFFIXES = (".py", ".yaml", ".yml")
_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "outputs", "multirun", "wandb", "site-packages"}
_MOST_USER_ENTRIES = 50_000
# Python runs a folder through this file, with the folder first on its path and the working directory not on it.
_MAIN = b"""\
import importlib
import os
import sys

sys.path.insert(1, os.path.join(os.path.dirname(__file__), "user"))
sys.exit(importlib.import_module("batchyard.launch.job." + sys.argv[1]).main(sys.argv[2:]))
"""


@dataclass(frozen=True)
class Snapshot:
    dir: Path
    contents: dict[str, bytes]

    def write(self) -> None:
        with contextlib.suppress(FileExistsError):
            if not self.dir.exists():
                with files.new_folder(self.dir) as folder:
                    for parent in sorted({name.rpartition("/")[0] for name in self.contents}):
                        (folder / parent).mkdir(parents=True, exist_ok=True)
                    for name, content in self.contents.items():
                        (folder / name).write_bytes(content)
        # Cleaning spares a snapshot that was used lately. Only its owner can mark it.
        with contextlib.suppress(PermissionError):
            os.utime(self.dir)


def entry_command(python: str, snapshot_dir: Path, module: str) -> list[str]:
    return [python, "-u", str(snapshot_dir), module]


@functools.cache
def snapshot_of(user_folders: frozenset[str | None], root: Path) -> Snapshot:
    package = Path(batchyard.__file__).parent
    contents = {"__main__.py": _MAIN} | {f"batchyard/{name}": content for name, content in _read_tree(package, root)}
    for folder in sorted(filter(None, user_folders)):
        contents |= {f"user/{name}": content for name, content in _read_tree(Path(folder), root, _USER_SUFFIXES)}
    digest = hashlib.sha256()
    for name, content in sorted(contents.items()):
        digest.update(f"{name}\0{len(content)}\0".encode(errors="surrogateescape") + content)
    return Snapshot(Root(root).code_dir / digest.hexdigest()[:12], contents)


def _read_tree(top: Path, root: Path, suffixes: tuple[str, ...] = ("",)) -> Iterator[tuple[str, bytes]]:
    entries = 0
    # A checkout's package is made of links.
    for folder, folders, names in os.walk(top, followlinks=suffixes == ("",)):
        here = Path(folder)
        if here != top and (here == root or {"pyvenv.cfg", "conda-meta"} & {*names, *folders}):
            folders.clear()
            continue
        if (entries := entries + len(folders) + len(names)) > _MOST_USER_ENTRIES:
            reason = f"holds over {_MOST_USER_ENTRIES:,} files, too many to search for code to snapshot"
            raise Refused(Problem("action.code", top, reason, "Keep the code in a folder of its own."))
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _SKIPPED_FOLDERS]
        for name in names:
            if not name.startswith(".") and name.endswith(suffixes) and (here / name).is_file():
                yield os.path.relpath(here / name, top), (here / name).read_bytes()
