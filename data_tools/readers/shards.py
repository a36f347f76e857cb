"""List the files that a path stands for: a folder's, an archive's, or those that a glob matches."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from batchyard.data_tools.inputs import WILDCARD
from batchyard.data_tools.readers import archives, compression
from batchyard.spec.errors import RunError

# Files that describe the data beside them, such as READMEs and checksums.
_NOTE = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|(md5|sha\d+|check)sums?)(\.(md|txt|rst|cff|bib))?"
    r"|(dataset_infos?|manifest|metadata)\.json|.*\.(md5|sha\d+|crc|lock)|_success|_(common_)?metadata|thumbs\.db",
    re.I,
)
# A folder with more kinds of file is a project or a home folder, and is not worth walking to its end.
_MOST_KINDS = 12


def anchor_of(path: Path) -> Path:
    """Return the path if it exists, or else the archive that it leads into, or the folder that its glob starts in."""
    return next(place for place in (path, *path.parents) if os.path.lexists(place) or place == place.parent)


def is_glob(path: Path) -> bool:
    return bool(WILDCARD.search(str(path.relative_to(anchor_of(path)))))


def kind_of(file: Path) -> str:
    """Return the suffix that says what a file holds, ignoring a compression suffix and a shard number."""
    name = compression.SUFFIX.sub("", re.sub(r"\.\d+$", "", file.name.lower()))
    return Path(re.sub(r"\.[\d_-]+$", "", name)).suffix


def is_note(file: Path) -> bool:
    return bool(_NOTE.fullmatch(file.name))


def in_order(files: Iterable[Path]) -> list[Path]:
    """Sort files by name, with `part-2` before `part-10`."""

    def key(file: Path) -> tuple[list[str | int], Path]:
        pieces = re.split("([0-9]+)", str(file))
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], file

    return sorted(files, key=key)


def on_disk(path: Path) -> list[Path]:
    """Return the files on disk that the path names, without hidden ones and without looking into archives."""
    anchor = anchor_of(path)
    if not os.path.isdir(anchor):  # noqa: PTH112
        return [anchor]
    # Unlike pathlib's, this glob passes over hidden files, as a shell's does.
    names = glob.glob(str(path.relative_to(anchor)), root_dir=anchor, recursive=True)  # noqa: PTH207
    matches = map(anchor.joinpath, names)
    return in_order({file for match in matches for file in (_walk(match) if match.is_dir() else [match])})


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise RunError(f"{error.filename} cannot be read: {error.strerror}.")

    visited, kinds = set[Path](), set[str]()
    for place, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        # A link may lead to a folder that is read already, or in a circle.
        if (real := Path(place).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        files = [Path(place, name) for name in names if not _is_hidden(name)]
        kinds |= set(map(kind_of, files))
        if len(kinds) > _MOST_KINDS:
            raise RunError(f"{folder} holds many kinds of file. Name those to read, as in '{folder}/*.jsonl'.")
        yield from files


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def files_of(path: Path) -> list[Path]:
    """Return all files that the path names, with each archive replaced by the files in it."""
    anchor, found = anchor_of(path), list[Path]()
    for file in on_disk(path):
        if (members := archives.members(file)) is None:
            found.append(file)
        else:
            shown = [member for member in members if not any(map(_is_hidden, member.relative_to(file).parts))]
            # A tar is quick to read only in the order in which it was packed.
            found += shown if archives.is_tar(members) else in_order(shown)
    if path == anchor or os.path.isdir(anchor):  # noqa: PTH112
        return found
    pattern = path.relative_to(anchor)
    named = [file for file in found if file.is_relative_to(path)]
    return named or [file for file in found if fnmatch.fnmatchcase(str(file.relative_to(anchor)), str(pattern))]
