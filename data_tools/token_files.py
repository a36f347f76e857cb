"""Write a folder of tokens so that a stopped or killed job can resume, and read it through a memory map.

PART.tokens holds int32 ids, bit-inverted for tokens that are not in the loss. PART.ends holds each example's int64 end.
held-out.sources holds each held-out example's source as a uint16, where there are several.
"""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any, TypedDict

import numpy as np

from batchyard.data_tools.corpus import Corpus
from batchyard.data_tools.examples import Example
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.tokenizing import Encoder, Tokenized, TokenizedDataset, in_chunks
from batchyard.runs import files
from batchyard.spec.errors import Interrupted, RunError

# Part of the cache's key. Raise it when any file here changes its form, or the same inputs come to give other tokens.
VERSION = 3
HELD_OUT_TEXTS, BOOKMARK, _MANIFEST = "held-out.jsonl", "bookmark.json", "manifest.json"
PARTS = ("train", "held-out")
_ENDS_SAMPLED, _BOOKMARK_SECONDS = 2000, 10
_SOURCES = "held-out.sources"
_ARRAYS = [*(f"{part}.{kind}" for part in PARTS for kind in ("tokens", "ends")), _SOURCES]


class Manifest(TypedDict):
    examples: int
    held_out: int
    tokens: int
    longest: int
    dropped: dict[str, int]
    warnings: list[str]
    sizes: dict[str, int]


class _Bookmark(TypedDict):
    """The state to resume writing from, after `done` of the corpus's examples."""

    done: int
    sizes: dict[str, int]
    encoder: Any


class StoredExamples(TokenizedDataset):
    def __init__(self, folder: Path, part: str) -> None:
        self._ends = np.fromfile(folder / f"{part}.ends", np.int64)
        self._tokens = np.memmap(folder / f"{part}.tokens", np.int32, "r") if len(self._ends) else np.empty(0, np.int32)

    def __len__(self) -> int:
        return len(self._ends)

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return self._ends[indices] - np.where(indices > 0, self._ends[indices - 1], 0)

    def last_tokens(self) -> set[int]:
        """Return the tokens that examples end with, from a sample that is spread over them."""
        return set(self._tokens[self._ends[:: len(self) // _ENDS_SAMPLED + 1] - 1].tolist())

    def __getitem__(self, index: Any) -> Any:
        stored = np.asarray(self._tokens[self._ends[index - 1] if index else 0 : self._ends[index]])
        return Tokenized(np.where(stored < 0, ~stored, stored), stored >= 0)


def read_manifest(folder: Path) -> Manifest | None:
    """Return a folder's manifest, or None unless every file is complete: sites purge old files one by one."""
    manifest = files.read_json(folder / _MANIFEST)
    return manifest if manifest and manifest["sizes"] == _sizes(folder) else None


def held_out_by_source(folder: Path, origins: list[str]) -> dict[str, np.ndarray]:
    # Tokens of format 1 have no such file.
    sources = np.fromfile(path, np.uint16) if (path := folder / _SOURCES).exists() else np.empty(0)
    if len(sources) != len(StoredExamples(folder, "held-out")):
        return {}
    return {origins[number]: np.flatnonzero(sources == number) for number in np.unique(sources)}


def write(folder: Path, corpus: Corpus, encoder: Encoder, on_progress: Callable[[int], None]) -> Manifest:
    """Write the corpus's tokens, from the folder's bookmark if it has one. `on_progress` gets the examples done.

    The bookmark moves on every few seconds, and at an interruption.
    """
    mark, read = _read_bookmark(folder) or _Bookmark(done=0, sizes=dict.fromkeys(_ARRAYS, 0), encoder=encoder.state), 0
    encoder.state, origins = mark["encoder"], list(corpus.mixture.parts)
    marked_at = time.monotonic()
    if mark["done"]:
        print(f"Going on after {mark['done']:,} examples.", flush=True)
    try:
        with contextlib.ExitStack() as stack:
            texts = stack.enter_context((folder / HELD_OUT_TEXTS).open("w", encoding="utf-8"))
            arrays = {name: stack.enter_context((folder / name).open("ab")) for name in _ARRAYS}
            for name, array in arrays.items():
                array.truncate(mark["sizes"].get(name, 0))
                array.seek(0, os.SEEK_END)
            # What is done is read again, since it decides what is held out and what is a duplicate.
            for chunk in in_chunks(corpus):
                held_out = (example for example in chunk if example.held_out and not example.backward)
                texts.write(files.as_json_lines(_as_record(example, corpus.mixture) for example in held_out))
                fresh, read = chunk[mark["done"] - read :], read + len(chunk)
                if fresh:
                    _append(arrays, encoder.encode_chunk(fresh), origins)
                    sizes = {name: array.tell() for name, array in arrays.items()}
                    mark = _Bookmark(done=read, sizes=sizes, encoder=encoder.state)
                    if time.monotonic() - marked_at >= _BOOKMARK_SECONDS:
                        _leave_bookmark(folder, mark, arrays.values())
                        marked_at = time.monotonic()
                on_progress(mark["done"])
            _append(arrays, encoder.last_blocks(), origins)
    except (Interrupted, KeyboardInterrupt):
        files.write_json(folder / BOOKMARK, mark)
        raise
    except RunError:
        # The same data would fail again, so these tokens are of no use.
        (folder / BOOKMARK).unlink(missing_ok=True)
        raise
    (folder / BOOKMARK).unlink(missing_ok=True)
    return _write_manifest(folder, dict(corpus.dropped + encoder.dropped), corpus.warnings)


def examples_done(folder: Path) -> int:
    """Return how many examples an unfinished folder holds up to its bookmark."""
    # Its writer may be renaming files.
    with contextlib.suppress(OSError):
        return mark["done"] if (mark := _read_bookmark(folder)) else 0
    return 0


def copy_done(source: Path, folder: Path) -> None:
    """Copy an unfinished folder with its bookmark. Data up to the bookmark is final, even if writing goes on."""
    if mark := _read_bookmark(source):
        for name in mark["sizes"]:
            shutil.copyfile(source / name, folder / name)
        with contextlib.ExitStack() as stack:
            _leave_bookmark(folder, mark, [stack.enter_context((folder / name).open("ab")) for name in mark["sizes"]])


def _leave_bookmark(folder: Path, mark: _Bookmark, arrays: Iterable[IO[bytes]]) -> None:
    # Sync the tokens first, or after a node's failure the bookmark could count bytes that never reached the disk.
    for array in arrays:
        array.flush()
        os.fsync(array.fileno())
    files.write_json(folder / BOOKMARK, mark)


def _read_bookmark(folder: Path) -> _Bookmark | None:
    mark, sizes = files.read_json(folder / BOOKMARK), _sizes(folder)
    return mark if mark and all(sizes.get(name, 0) >= size for name, size in mark["sizes"].items()) else None


def _append(arrays: Mapping[str, IO[bytes]], encoded: Iterable[tuple[Example, Tokenized]], origins: list[str]) -> None:
    totals = [arrays[f"{part}.tokens"].tell() // np.int32().itemsize for part in PARTS]
    for example, (ids, learned) in encoded:
        part = PARTS[example.held_out]
        totals[example.held_out] += len(ids)
        arrays[f"{part}.tokens"].write(np.where(learned, ids, ~ids).tobytes())
        arrays[f"{part}.ends"].write(totals[example.held_out].to_bytes(8, sys.byteorder))
        if example.held_out and example.origin:
            arrays[_SOURCES].write(origins.index(example.origin).to_bytes(2, sys.byteorder))


def _write_manifest(folder: Path, dropped: dict[str, int], warnings: list[str]) -> Manifest:
    trained, held_out = (np.diff(np.fromfile(folder / f"{part}.ends", np.int64), prepend=0) for part in PARTS)
    if not len(trained):
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in dropped.items())
        raise RunError(f"no example is left to train on ({reasons}). Raise data.max_length, or add data.")
    manifest = Manifest(
        examples=len(trained),
        held_out=len(held_out),
        tokens=int(trained.sum()),
        longest=int(max(trained.max(), held_out.max(initial=0))),
        dropped=dropped,
        warnings=warnings,
        sizes=_sizes(folder),
    )
    files.write_json(folder / _MANIFEST, manifest)
    return manifest


def _sizes(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in files.names_in(folder) if name != _MANIFEST}


def _as_record(example: Example, mixture: Mixture) -> dict[str, Any]:
    """Return an example as a JSON record that the readers can read back."""
    data = mixture.data_of(example.origin)
    record: dict[str, Any] = {"set": example.origin} if example.origin else {}
    if data.task == "chat":
        given = zip(("tools", "chat_template_kwargs"), example.template_inputs(), strict=True)
        turns = example.conversation()[0]
        if example.rejected:
            record |= {"chosen": turns, "rejected": example.rejected.conversation()[0]}
        else:
            record["messages"] = turns
        return record | {name: value for name, value in given if value}
    if data.task == "text":
        return record | {"text": example.target}
    names = (data.source_lang, data.target_lang) if data.task == "translation" else ("prompt", "completion")
    if example.rejected:
        record |= {names[0]: example.source} | ({names[1]: example.reference} if example.reference else {})
        return record | {"chosen": example.target, "rejected": example.rejected.target}
    return record | {names[0]: example.source, names[1]: example.target}
