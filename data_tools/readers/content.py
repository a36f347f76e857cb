"""Recognize a format by how a file begins, since its name says little: `.xml` is many formats, and `.txt` any."""

import re
from pathlib import Path

from batchyard.data_tools.readers import text
from batchyard.data_tools.readers.reading import Reading
from batchyard.spec.errors import RunError

_START = 20_000
_PROLOGUE = r"(?:\s|<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^>]*>)*+"
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
# An opening tag, except the inline ones that a sentence may begin with.
_TAG = r"<(?!(?:[abgisux]|br|em|strong|span|font|unk)\b)[a-z][\w:.-]*(?:\s[^<>]*)?>"

XLIFF = rf"{_PROLOGUE}<(\w+:)?xliff\b"
TMX = rf"{_PROLOGUE}<tmx\b"
WMT_XML = rf"{_PROLOGUE}<dataset\b.*<src\b"
SGM = rf"{_PROLOGUE}<(mteval|srcset|refset|tstset|doc)\b.*<seg\b|\s*<seg id="
PO = rf"(?:\s*#[^\n]*+)*+\s*(msgctxt|msgid)\s+{_STRING}\s*\n"
JSON = rf"\s*(\[\s*)?\{{\s*{_STRING}\s*:"
# Markup that a model would otherwise learn as text, with its name for the refusal.
_MARKUP = {
    rf"{_PROLOGUE}<html\b|\s*<!DOCTYPE html": "HTML, perhaps a web page that came in place of a download",
    rf"\s*(<\?xml|<!DOCTYPE|(<!--.*?-->\s*)?{_TAG}(?=[ \t]*\n|\s*{_TAG}).*</)": "XML or HTML of an unsupported kind",
    r"\{\\rtf": "RTF",
    r"\s*(WEBVTT\b|\d+\n[\d:,.]+ --> \d)": "subtitles with their times",
}
# Lines that are each wrapped in a tag. Only running text is refused for it: pairs may teach a model to keep tags.
_WRAPPED_LINES = rf"(\s*{_TAG}[^\n]*</[\w:.-]+>[ \t]*(\n|\Z)){{2}}"


def start_of(path: Path, reading: Reading) -> str:
    start = ""
    for block in text.blocks(path, reading):
        if len(start := start + block) >= _START:
            break
    return start[:_START]


def is_in(pattern: str, start: str) -> bool:
    """Tell whether the start of a file matches a format's pattern."""
    return bool(re.match(pattern, start, re.I | re.S))


def refuse_markup(path: Path, start: str, *, is_running_text: bool = False) -> None:
    kinds = _MARKUP | ({_WRAPPED_LINES: "XML or HTML"} if is_running_text else {})
    if kind := next((kind for pattern, kind in kinds.items() if is_in(pattern, start)), None):
        fix = 'Save only its text; or, to learn the markup too, write it as JSON Lines: {"text": ...}.'
        raise RunError(f"{path} is markup, not plain text: it is {kind}. {fix}")
