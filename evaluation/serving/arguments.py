"""The files that `serving.arguments` gives an engine to read."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchyard.evaluation.serving.settings import ServingSpec
from batchyard.models import fingerprints
from batchyard.spec.errors import RunError
from batchyard.spec.paths import absolute
from batchyard.spec.spec import PlannedSpec

# Not every option with a path: a file that the server writes would give each submission a new id.
_READ = (
    "--chat-template", "--config", "--generation-config", "--hf-config-path", "--tokenizer", "--tokenizer-config-path",
)  # fmt: skip


def _named(words: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """Find each file or folder: the index of its word, its option, and its path as typed."""
    for index, (before, word) in enumerate(itertools.pairwise(["", *words])):
        option, _, value = word.partition("=") if word.startswith("--") else (before, "", word)
        if option in _READ and value and os.path.exists(absolute(value)):  # noqa: PTH110
            yield index, option, value


def with_full_paths(words: Sequence[str]) -> list[str]:
    full = {index: words[index].removesuffix(path) + str(absolute(path)) for index, _, path in _named(words)}
    return [full.get(index, word) for index, word in enumerate(words)]


def fingerprint_files(words: Sequence[str], root: str, *, remember: bool) -> dict[str, str]:
    """By option."""

    def of(path: Path) -> str:
        if path.is_dir():
            return fingerprints.of_model(path, root, remember=remember)
        return fingerprints.of_files([path], root, remember=remember)

    return {option: of(Path(path)) for _, option, path in _named(words)}


def verify(spec: PlannedSpec) -> None:
    found = fingerprint_files(ServingSpec.of(spec).arguments, spec.root, remember=True)
    for option in _READ:
        if option in spec.fingerprints and found.get(option) != spec.fingerprints[option]:
            raise RunError(f"what {option} names has changed since this run was submitted. Restore it, or submit anew.")
