"""One pass over one source, and the limits that hold for every format."""

import bz2
import contextlib
import gzip
import lzma
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from batchyard.spec.data import DataSpec, SourceSpec
from batchyard.spec.errors import RunError
from batchyard.spec.spec import FORMAT_VERSION

MAX_CHARACTERS = 20_000_000
MAX_DEPTH = 100
# A record's number in its file, and its cells by column.
Records = Iterator[tuple[int, dict[str, Any]]]
_COMPRESSED: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open}
_COMPRESSED |= {b"BZh%d" % level: bz2.open for level in range(1, 10)}


@dataclass
class Reading:
    source: SourceSpec
    data: DataSpec
    root: str
    # What to take from a dataset that has several splits.
    purpose: str = "train"
    dropped: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    # How far it has come, from 0 to 1.
    fraction: Callable[[], float] = lambda: 0.0
    # That of the run, which goes on with the examples that it began with.
    format_version: int = FORMAT_VERSION

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[IO[bytes]]:
        """Decompressed, whatever the file is called."""
        if path.is_fifo():
            raise RunError(f"{path} is a pipe, and the data is read more than once. Save it to a file.")
        try:
            with path.open("rb") as raw:
                size, head = path.stat().st_size, raw.peek(8)
                self.fraction = lambda: 1.0 if raw.closed or not size else raw.tell() / size
                if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                    raise RunError(f"{path} is a zip archive or a workbook. Unpack it, or save the sheet as CSV.")
                unpack = next((unpack for magic, unpack in _COMPRESSED.items() if head.startswith(magic)), None)
                yield unpack(raw) if unpack else raw
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise RunError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from None
        except OSError as error:
            raise RunError(f"{path} cannot be read: {error.strerror or error}.") from None


def too_long(path: Path, line: int) -> RunError:
    limit = f"the limit of {MAX_CHARACTERS:,} characters for a line or a record"
    return RunError(f"{path}, line {line}, is longer than {limit}. Write one example a line.")


def too_deep(path: Path, line: int) -> RunError:
    return RunError(f"{path}, line {line}, is nested deeper than the limit of {MAX_DEPTH} levels. Flatten its records.")
