"""Find and fingerprint the files that `serving.arguments` tells the engine to read."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchyard.evaluation.serving.settings import ServingSpec
from batchyard.models import fingerprints
from batchyard.spec.errors import RunError
from batchyard.spec.paths import absolute
from batchyard.spec.spec import PlannedSpec

# Only options whose files the server reads. A file that it writes would give each submission a new run id.
_FILE_OPTIONS = (
    "--chat-template", "--config", "--generation-config", "--hf-config-path", "--tokenizer", "--tokenizer-config-path",
)  # fmt: skip


def _named_files(arguments: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """Yield the argument's index, the option and the path as typed, for each existing file or folder that is named."""
    for index, (before, argument) in enumerate(itertools.pairwise(["", *arguments])):
        option, _, value = argument.partition("=") if argument.startswith("--") else (before, "", argument)
        if option in _FILE_OPTIONS and value and os.path.exists(absolute(value)):  # noqa: PTH110
            yield index, option, value


def with_full_paths(arguments: Sequence[str]) -> list[str]:
    full = {
        index: arguments[index].removesuffix(path) + str(absolute(path)) for index, _, path in _named_files(arguments)
    }
    return [full.get(index, argument) for index, argument in enumerate(arguments)]


def fingerprint_files(arguments: Sequence[str], root: str, *, remember: bool) -> dict[str, str]:
    """Return the fingerprint of each file or folder that the arguments name, by its option."""

    def of(path: Path) -> str:
        if path.is_dir():
            return fingerprints.of_model(path, root, remember=remember)
        return fingerprints.of_files([path], root, remember=remember)

    return {option: of(Path(path)) for _, option, path in _named_files(arguments)}


def verify(spec: PlannedSpec) -> None:
    """Raise `RunError` if one of those files has changed since the run was submitted."""
    found = fingerprint_files(ServingSpec.of(spec).arguments, spec.root, remember=True)
    for option in _FILE_OPTIONS:
        if option in spec.fingerprints and found.get(option) != spec.fingerprints[option]:
            raise RunError(f"what {option} names has changed since this run was submitted. Restore it, or submit anew.")
