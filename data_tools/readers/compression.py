"""Decompress a file by its first bytes, whatever its name, and explain a failure to read it."""

import bz2
import contextlib
import gzip
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from batchyard.spec.errors import RunError


@contextlib.contextmanager
def _open_zstd(raw: Any) -> Iterator[Any]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    # Large corpora are packed with `zstd --long=31`, whose window is refused by default.
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
    try:
        with zstd.open(raw, options=options) as file:
            yield file
    except zstd.ZstdError as error:
        raise EOFError(error) from None


# By the pattern of a file's first bytes. pzstd begins with a frame that is to be skipped.
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}
SUFFIX = re.compile(r"\.(gz|bz2|xz|zstd?)$")


def decompressed(raw: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager for an open file's decompressed content. Both `raw` and the result have `peek`."""
    head = raw.peek(8)
    return next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), contextlib.nullcontext)(raw)


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn a failure to read or unpack the file into a refusal that names it."""
    try:
        yield
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile) as error:
        raise RunError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from None
    except OSError as error:
        raise RunError(f"{path} cannot be read: {error.strerror or error}.") from None
