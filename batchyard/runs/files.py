"""Read and write files so that they appear whole or not at all. This relies on renames, never on locks."""

import contextlib
import dataclasses
import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def _temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    temporary = _temporary_name(path)
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value) + "\n")


def read_json(path: Path | str) -> Any:
    """Return a JSON file's value, or None if it is absent or invalid, as when a crashed machine left it empty."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return json.loads(file.read())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def as_record(kind: type[T], values: dict[str, Any]) -> T:
    """Build a dataclass from its stored fields, ignoring any that a later version has added."""
    known = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values.items() if name in known})


def as_plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert values that may be tensors or arrays to what JSON can hold."""
    text = json.dumps(dict(values), default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    return json.loads(text)


def without_nan(value: Any) -> Any:
    """Replace NaN and the infinities by strings, since JSON has none of them."""
    return json.loads(json.dumps(value), parse_constant=str)


def as_json_lines(rows: Iterable[Any]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def append_json_lines(path: Path, rows: Iterable[Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(as_json_lines(rows))


@dataclasses.dataclass(frozen=True)
class JsonLines:
    """Iterates over a JSON Lines file, anew each time, up to the first row that a kill or a full disk cut short."""

    path: Path

    def __iter__(self) -> Iterator[Any]:
        with contextlib.suppress(FileNotFoundError, ValueError), self.path.open("rb") as file:
            yield from map(json.loads, file)


def read_json_lines(path: Path) -> list[Any]:
    return list(JsonLines(path))


def names_in(folder: Path) -> list[str]:
    """List a folder without the entries that start with a dot, which are still being written. It need not exist."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def under(folder: Path) -> Iterator[Path]:
    """Yield every file under a folder, following links, and skipping hidden files and `__pycache__`."""
    visited = set[str]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A link may lead in a circle.
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        yield from (Path(parent, name) for name in names if not name.startswith("."))


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Fill a folder, then put it in place. Of several processes one wins; the others get `FileExistsError`."""
    temporary = _temporary_name(path)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        temporary.rename(path)
    except BaseException as error:
        shutil.rmtree(temporary, ignore_errors=True)
        if isinstance(error, OSError) and error.errno == errno.ENOTEMPTY:
            raise FileExistsError(path) from None
        raise


def follow_umask(folder: Path) -> None:
    """Let whoever may read a model's folder read its weights, which safetensors writes for their owner alone."""
    for path in folder.glob("*.safetensors"):
        # Some file systems have no modes to change.
        with contextlib.suppress(OSError):
            path.chmod(folder.stat().st_mode & 0o666)


def link_into(folder: Path, file: Path) -> None:
    """Hard-link a file into a folder, since sites ration inodes, or copy it where that is not possible."""
    try:
        (folder / file.name).hardlink_to(file)
    except OSError:
        shutil.copyfile(file, folder / file.name)


def remove_folder(path: Path) -> None:
    """Remove a folder so that no reader ever sees half of it."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path.rename(_temporary_name(path)), ignore_errors=True)
