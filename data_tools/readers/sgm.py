"""Read WMT's and IWSLT's test sets in SGM, which has a file for each language.

It is not XML: sentences hold a bare & or <. So its segments are found by a pattern, as sacreBLEU and Moses find them.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.sax.saxutils import unescape

from batchyard.data_tools.readers import text
from batchyard.data_tools.readers.reading import Reading, Records
from batchyard.spec.errors import RunError

_PART = re.compile(r"<doc\b([^>]*)>|<seg\b([^>]*?)(?:/>|>(.*?)(</seg\s*>|(?=<seg\b)|\Z))", re.I | re.S)
_ATTRIBUTE = re.compile(r"""(\w+)\s*=\s*["']?((?<=")[^"]*|(?<=')[^']*|\S+)""")
# A segment's document, its id, and how many earlier segments had the same two.
_Key = tuple[str, str, int]


def _attributes(written: str) -> dict[str, str]:
    return {name.lower(): value for name, value in _ATTRIBUTE.findall(written)}


def _segments(path: Path, reading: Reading) -> dict[_Key, str]:
    content = "".join(text.blocks(path, reading))
    found, document, repeats = dict[_Key, str](), dict[str, str](), Counter[object]()
    for part in _PART.finditer(content):
        if part[1] is not None:
            document = _attributes(part[1])
            continue
        if part[4] == "":
            line = content.count("\n", 0, part.start()) + 1
            raise RunError(f"{path}, line {line}, has a <seg> that is never closed. Fix it, or download it again.")
        place = (document.get("docid", ""), _attributes(part[2]).get("id", ""))
        key = (*place, repeats[document.get("sysid"), place])
        repeats[document.get("sysid"), place] += 1
        if key in found:
            reading.dropped["further references of a sentence"] += 1
        else:
            sentence = re.sub(r" *\n *", " ", part[3] or "")
            found[key] = unescape(sentence, {"&quot;": '"', "&apos;": "'"}).strip()
    return found


def sentences(path: Path, reading: Reading) -> Iterator[str]:
    return iter(_segments(path, reading).values())


def records(path: Path, reading: Reading) -> Records:
    """Read a single SGM file as running text, since it has only one language."""
    found = sentences(path, reading)
    if reading.data.task not in ("auto", "text"):
        raise RunError(f"{path} is SGM, which has one language. Give both files, as data.source and data.target.")
    return enumerate(({"text": sentence} for sentence in found), 1)


def aligned(paths: Sequence[Path], reading: Reading) -> Iterator[list[str]]:
    """Match the files' segments by document and id, since references may come in another order."""
    first, *others = sides = [_segments(path, reading) for path in paths]
    for path, other in zip(paths[1:], others, strict=True):
        if alone := first.keys() ^ other.keys():
            document, name, _ = min(alone)
            found = f"only one of {paths[0]} and {path} has segment {name} of the document {document}"
            raise RunError(f"{found}. Give the two files of one test set.")
    return ([side[key] for side in sides] for key in first)
