"""Read tar and zip archives without unpacking them. A file inside has a path such as `corpus.zip/train.en`."""

import contextlib
import functools
import os
import tarfile
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchyard.data_tools.readers import compression
from batchyard.spec.errors import RunError

Member = tarfile.TarInfo | zipfile.ZipInfo
_ZIP_MAGIC = b"PK\x03\x04"
# Microsoft's and OpenDocument's files are zip archives that hold one of these.
_OF_DOCUMENTS = {"[Content_Types].xml", "META-INF/manifest.xml"}
_MOST_IDLE = 8


def begins_archive(head: bytes) -> bool:
    return head.startswith(_ZIP_MAGIC) or head[257:265].startswith((b"ustar\0", b"ustar  \0"))


def is_tar(members: dict[Path, Member]) -> bool:
    return any(isinstance(member, tarfile.TarInfo) for member in members.values())


def size_of(member: Member) -> int:
    return member.size if isinstance(member, tarfile.TarInfo) else member.file_size


def members(path: Path) -> dict[Path, Member] | None:
    """Return an archive's files by their paths, in stored order, or None if the file is not an archive."""
    with compression.explained(path):
        status = path.stat()
        return _members(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns)) if path.is_file() else None


@functools.lru_cache(maxsize=16)
def _members(path: Path, stamp: tuple[int, ...]) -> dict[Path, Member] | None:
    with path.open("rb") as raw:
        if raw.peek(4).startswith(_ZIP_MAGIC):
            return _zip_members(path)
        with compression.decompressed(raw) as file:
            head = file.peek(tarfile.BLOCKSIZE)
            return _tar_members(path, file) if begins_archive(head) and not head.startswith(_ZIP_MAGIC) else None


def _inside(archive: Path, name: str) -> Path:
    return archive / os.path.normpath("/" + name).lstrip("/")


def _zip_members(path: Path) -> dict[Path, Member]:
    with zipfile.ZipFile(path) as archive:
        if _OF_DOCUMENTS & set(archive.namelist()):
            raise RunError(f"{path} is a workbook or a document. Save the sheet as CSV, or the text as plain text.")
        return {_inside(path, info.filename): info for info in archive.infolist() if not info.is_dir()}


def _tar_members(path: Path, file: Any) -> dict[Path, Member]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        found: dict[Path, Member] = {_inside(path, info.name): info for info in archive if not info.isdir()}
    # tarfile takes a cut or damaged header for the end, where a whole archive has a second block of zeros.
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("the archive's end is missing")
    # The compression's checksum is tested only at the end.
    while file.read(1 << 20):
        pass
    return found


class _Cursor:
    """An open archive, and the position up to which it has been read."""

    def __init__(self, path: Path, member: Member) -> None:
        self.path, self.position, self._stack = path, 0, contextlib.ExitStack()
        weakref.finalize(self, self._stack.close)
        if isinstance(member, zipfile.ZipInfo):
            self._archive: Any = self._stack.enter_context(zipfile.ZipFile(path))
        else:
            file = self._stack.enter_context(compression.decompressed(self._stack.enter_context(path.open("rb"))))
            self._archive = tarfile.TarFile(fileobj=file)

    def open(self, member: Member) -> Any:
        if isinstance(member, zipfile.ZipInfo):
            try:
                return self._archive.open(member)
            except RuntimeError:
                raise RunError(f"{self.path} is encrypted, or has an unsupported compression. Unpack it.") from None
        if not member.isfile():
            raise RunError(f"{self.path} has {member.name} only as a link. Pack it with tar -h, or unpack it.")
        self.position = member.offset_data + member.size
        return self._archive.extractfile(member)


class OpenArchives:
    """Keeps archives open between their files.

    A compressed tar can only be read forwards, and each file in it is opened a few times. With a cursor for each of
    those times, an archive of many shards is unpacked a few times in all, and not again for every shard.
    """

    def __init__(self) -> None:
        self._idle: list[_Cursor] = []

    @contextlib.contextmanager
    def open(self, archive: Path, member: Member) -> Iterator[Any]:
        start = member.offset_data if isinstance(member, tarfile.TarInfo) else 0
        behind = [cursor for cursor in self._idle if cursor.path == archive and cursor.position <= start]
        cursor = max(behind, key=lambda cursor: cursor.position) if behind else _Cursor(archive, member)
        self._idle = [other for other in self._idle[-_MOST_IDLE:] if other is not cursor]
        try:
            with cursor.open(member) as file:
                yield file
        finally:
            self._idle.append(cursor)
