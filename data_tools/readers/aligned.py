"""Read sentence pairs from line-aligned files. Each side may be split into shards."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchyard.data_tools.examples import Example
from batchyard.data_tools.readers import content, sgm, shards, text
from batchyard.data_tools.readers.reading import Reading
from batchyard.spec.errors import RunError


def examples(sources: list[Path], targets: list[Path], reading: Reading) -> Iterator[Example]:
    for paths in reading.each(_paired(shards.in_order(sources), shards.in_order(targets))):
        yield from reading.taken(itertools.starmap(Example, rows(paths, reading)))


def rows(paths: Sequence[Path], reading: Reading) -> Iterator[list[str]]:
    """Yield each sentence with its translations, from files of plain lines or in SGM."""
    starts = {path: content.start_of(path, reading) for path in paths}
    in_sgm = {path for path, start in starts.items() if content.is_in(content.SGM, start)}
    if len(in_sgm) == len(starts):
        return sgm.aligned(paths, reading)
    for path in paths:
        if any(content.is_in(form, starts[path]) for form in (content.XLIFF, content.TMX, content.WMT_XML, content.PO)):
            raise RunError(f"{path} is not plain lines, and has both languages. Give it as data.path.")
        if path not in in_sgm:
            content.refuse_markup(path, starts[path])
    return text.aligned(paths, reading, dict.fromkeys(in_sgm, sgm.sentences))


def _paired(sources: list[Path], targets: list[Path]) -> list[tuple[Path, Path]]:
    fix = "Each source file needs its target file."
    if len(sources) != len(targets):
        counts = f"{len(sources):,} source files from {sources[0]} on, and {len(targets):,} target files"
        raise RunError(f"there are {counts} from {targets[0]} on. {fix}")
    pairs = list(zip(sources, targets, strict=True))
    # Shards often have equal line counts, so only the numbers in their names reveal a missing one.
    for source, target in pairs if len(pairs) > 1 else ():
        if _numbers(source) != _numbers(target):
            raise RunError(f"{source} would be paired with {target}, which has another number. {fix}")
    return pairs


def _numbers(file: Path) -> list[int]:
    return [int(number) for number in re.findall("(?<!bz)[0-9]+", file.name)]
