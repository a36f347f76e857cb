"""Read several tab-separated reference translations from one file, as sacreBLEU's `--num-refs` does."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from batchyard.data_tools.readers import Reading, text
from batchyard.spec.errors import RunError


def split_at_tabs(sentences: Sequence[str], path: Path, count: int | None, reading: Reading) -> list[Sequence[str]]:
    """Split a reference file's sentences at tabs, and return one list of sentences for each reference translation.

    `count` is `--num-refs`. Without it, the file is split only if more than half of its lines have a tab.
    """
    if count == 1 or not (count is not None or any("\t" in sentence for sentence in sentences)):
        return [sentences]
    # Count in the raw lines: `sentences` are stripped, and so have lost the tab of an empty first or last field.
    widths = [line.count("\t") + 1 for line in text.lines(path, reading) if line.strip()]
    most, with_tabs = max(widths, default=1), len(widths) - widths.count(1)
    if count is None:
        if 2 * with_tabs <= len(widths):
            fix = f"If they separate references, add --num-refs {most}."
            reading.warn(f"{path} has tabs in {with_tabs:,} of {len(widths):,} lines, which are read as spaces. {fix}")
            return [sentences]
        reading.warn(f"{path} is read as {most} references between tabs. If it is one, add --num-refs 1.")
    elif not 1 < count <= most:
        raise RunError(f"--num-refs is {count}, and the lines of {path} have up to {most} between tabs. Leave it out.")
    rows = (sentence.split("\t", (count or most) - 1) for sentence in sentences)
    return list(itertools.zip_longest(*([cell.strip() for cell in row] for row in rows), fillvalue=""))
