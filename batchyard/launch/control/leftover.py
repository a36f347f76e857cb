"""Measure and remove the files that batchyard made in a folder, and nothing beside them."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Leftover:
    """The files in one folder that can be removed, and why."""

    path: Path
    why: str
    # A manifest that lists the others comes last, so that a removal that is cut short can be finished.
    files: tuple[Path, ...]

    @classmethod
    def of(cls, folder: Path, why: str, made: Iterable[Path]) -> "Leftover":
        """Make a leftover of those files in `made` that really lie in the folder, with their `.pyc` files."""
        present = set(files_in(folder))
        own = dict.fromkeys(path for path in made if path in present)
        compiled = [path for path in present - own.keys() if source_of(path) in own]
        return cls(folder, why, (*compiled, *own))

    def remove(self) -> tuple[int, list[OSError]]:
        """Remove the files and the folders that they leave empty. Return the bytes freed, and any errors."""
        freed, errors = 0, []
        for path in self.files:
            try:
                status = path.lstat()
                path.unlink()
                freed += status.st_size * (status.st_nlink == 1)
            except FileNotFoundError:
                continue
            except OSError as error:
                errors.append(error)
        emptied = {folder for path in self.files for folder in path.parents if folder.is_relative_to(self.path)}
        for folder in sorted(emptied, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()
        return freed, errors


def files_in(folder: Path) -> Iterator[Path]:
    """Yield every file below a folder. A link counts as a file, and is not followed."""
    for parent, folders, names in () if folder.is_symlink() else os.walk(folder):
        yield from (Path(parent, name) for name in names)
        yield from (path for name in folders if (path := Path(parent, name)).is_symlink())


def source_of(path: Path) -> Path | None:
    """Return the source file of a `.pyc` in `__pycache__`, and None for any other path."""
    is_compiled = path.suffix == ".pyc" and path.parent.name == "__pycache__"
    return path.parent.with_name(f"{path.name.partition('.')[0]}.py") if is_compiled else None


def sizes(leftovers: Iterable[Leftover]) -> Iterator[int]:
    """Yield the bytes that removing each in turn would free. A hard-linked file counts with its last name."""
    names = Counter[tuple[int, int]]()
    for leftover in leftovers:
        size = 0
        for path in leftover.files:
            with contextlib.suppress(FileNotFoundError):
                status = path.lstat()
                names[status.st_dev, status.st_ino] += 1
                size += status.st_size * (names[status.st_dev, status.st_ino] == status.st_nlink)
        yield size
