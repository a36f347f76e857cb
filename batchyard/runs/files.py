"""Plain files that appear whole or not at all. Only renames are relied on, never locks."""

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
    """None for a file that is absent, or that a crashed machine left empty."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return json.loads(file.read())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def as_record(kind: type[T], values: dict[str, Any]) -> T:
    """A dataclass from its stored fields, without any that a later version has added."""
    known = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values.items() if name in known})


def as_plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """What JSON can hold, of values that may be tensors or arrays."""
    text = json.dumps(dict(values), default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    return json.loads(text)


def without_nan(value: Any) -> Any:
    """Give NaN and the infinities as text, since JSON has none of them."""
    return json.loads(json.dumps(value), parse_constant=str)


def as_json_lines(rows: Iterable[Any]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def append_json_lines(path: Path, rows: Iterable[Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(as_json_lines(rows))


@dataclasses.dataclass(frozen=True)
class JsonLines:
    """A file's rows, read anew at each pass, up to the first one that a kill or a full disk cut short."""

    path: Path

    def __iter__(self) -> Iterator[Any]:
        with contextlib.suppress(FileNotFoundError, ValueError), self.path.open("rb") as file:
            yield from map(json.loads, file)


def read_json_lines(path: Path) -> list[Any]:
    return list(JsonLines(path))


def names_in(folder: Path) -> list[str]:
    """Entries that are in place: those still being written start with a dot."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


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
    """A hard link where the file system has them: sites ration inodes."""
    try:
        (folder / file.name).hardlink_to(file)
    except OSError:
        shutil.copyfile(file, folder / file.name)


def remove_folder(path: Path) -> None:
    """Remove a folder so that no reader ever sees half of it."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path.rename(_temporary_name(path)), ignore_errors=True)
