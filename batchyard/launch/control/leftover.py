"""Files that batchyard made in one folder: their size, and their removal without anything beside them."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Leftover:
    path: Path
    why: str
    # Any record that vouches for the others comes last, so that a removal that is cut short can be finished.
    files: tuple[Path, ...]

    @classmethod
    def of(cls, folder: Path, why: str, made: Iterable[Path]) -> "Leftover":
        """Of the files that a record names, those that really lie in the folder, with what Python compiled of them."""
        present = set(files_in(folder))
        own = dict.fromkeys(path for path in made if path in present)
        compiled = [path for path in present - own.keys() if source_of(path) in own]
        return cls(folder, why, (*compiled, *own))

    def remove(self) -> tuple[int, list[OSError]]:
        """Returns the bytes that came free, and why any file stayed."""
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
    """All but the folders. A link is a file, and nothing is looked for behind one."""
    for parent, folders, names in () if folder.is_symlink() else os.walk(folder):
        yield from (Path(parent, name) for name in names)
        yield from (path for name in folders if (path := Path(parent, name)).is_symlink())


def source_of(path: Path) -> Path | None:
    """The module that this is the compiled form of."""
    is_compiled = path.suffix == ".pyc" and path.parent.name == "__pycache__"
    return path.parent.with_name(f"{path.name.partition('.')[0]}.py") if is_compiled else None


def sizes(leftovers: Iterable[Leftover]) -> Iterator[int]:
    """What removing each in turn would free. A file with several names frees nothing until its last one goes."""
    names = Counter[tuple[int, int]]()
    for leftover in leftovers:
        size = 0
        for path in leftover.files:
            with contextlib.suppress(FileNotFoundError):
                status = path.lstat()
                names[status.st_dev, status.st_ino] += 1
                size += status.st_size * (names[status.st_dev, status.st_ino] == status.st_nlink)
        yield size
