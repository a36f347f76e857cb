"""Choose which of a folder's or an archive's files to read: those of one split and kind, without READMEs."""

import re
from pathlib import Path

from batchyard.data_tools import inputs
from batchyard.data_tools.languages import labels_for
from batchyard.data_tools.readers import shards
from batchyard.data_tools.readers.reading import SPLITS, Reading
from batchyard.spec.errors import RunError

_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|validation|valid|val|devtest|dev|test)(?![a-z])")


def split_of(file: Path, path: Path) -> str:
    """Return the split in a file's name, or else in its folder's. It is "" under a glob, which takes all matches."""
    found = [] if shards.is_glob(path) else _SPLIT.findall(str(file.relative_to(path)).lower())
    return found[-1] if found else ""


def files_to_read(name: str, reading: Reading) -> list[Path]:
    path = inputs.file_of(name, reading.root)
    if (files := shards.files_of(path)) == [path]:
        return files
    _warn_unread([file for file in files if shards.is_note(file)], path, "describe the data", reading)
    if not (files := [file for file in files if not shards.is_note(file)]):
        raise RunError(f"{path} holds no data files.")
    return _of_split(files, path, reading)


def _of_split(files: list[Path], path: Path, reading: Reading) -> list[Path]:
    splits, given = {file: split_of(file, path) for file in files}, reading.source.split
    present = set(splits.values())
    if len(present) == 1 and not given:
        return files
    wanted = given or reading.purpose
    if not (split := next((name for name in (wanted, *SPLITS.get(wanted, ())) if name in present), None)):
        has = f"Set data.split to {' or '.join(named)}" if (named := sorted(present - {""})) else "Leave data.split out"
        raise RunError(f"{path} has no files named for the split {wanted}. {has}, or name the files with a glob.")
    _warn_unread([file for file in files if splits[file] != split], path, f"are not of the split {split}", reading)
    return [file for file in files if splits[file] == split]


def sides(files: list[Path], path: Path, reading: Reading) -> tuple[list[Path], list[Path]] | None:
    """Return the source files and the target files, if their suffixes are the two languages as in OPUS's archives."""
    languages = (reading.data.source_lang, reading.data.target_lang)
    sources, targets = ([file for file in files if _is_in(language, file)] for language in languages)
    if not sources or not targets or sources == targets or reading.data.task in ("text", "chat"):
        return None
    _warn_unread(sorted({*files} - {*sources, *targets}), path, "are in neither language", reading)
    return sources, targets


def _is_in(language: str, file: Path) -> bool:
    return bool(labels_for(language, [shards.kind_of(file).removeprefix(".")]))


def refuse_mixed(files: list[Path], path: Path) -> None:
    """Refuse files of several kinds, unless a glob chose them. They may be one corpus twice, or no data at all."""
    by_kind = {shards.kind_of(file): file for file in reversed(files)}
    if len(by_kind) > 1 and not shards.is_glob(path):
        first = by_kind[shards.kind_of(files[0])]
        like = first.with_name(f"*{shards.kind_of(first)}*")
        fix = f"Name those to read, as in '{like}', or two line-aligned ones as data.source and data.target."
        raise RunError(f"{path} holds files of several kinds: {_listed(sorted(by_kind.values()), path)}. {fix}")


def _warn_unread(files: list[Path], path: Path, reason: str, reading: Reading) -> None:
    if files:
        reading.warn(f"Of {path}, the files that {reason} are not read: {_listed(files, path)}.")


def _listed(files: list[Path], path: Path) -> str:
    names = ", ".join(str(file.relative_to(shards.anchor_of(path))) for file in files[:4])
    return names if len(files) <= 4 else f"{names} and {len(files) - 4:,} more"
