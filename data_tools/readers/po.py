"""Read gettext's PO catalogues: each finished message is a record, with a column for each of its two languages."""

import gettext
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchyard.data_tools.readers import pairs, text
from batchyard.data_tools.readers.reading import Reading, Records
from batchyard.spec.errors import RunError

# The counts whose plural forms are paired with msgid and msgid_plural. A count of 2 would give some languages' dual.
_SINGULAR, _PLURAL = 1, 3


def records(path: Path, reading: Reading) -> Records:
    catalogue = _parsed(path, reading)
    source_lang = catalogue.metadata.get("X-Source-Language") or "en"
    target_lang = catalogue.metadata.get("Language") or pairs.other_language(source_lang, reading)
    target_lang = target_lang.replace("@latin", "-Latn").replace("@cyrillic", "-Cyrl")
    # If the header lacks a language, `data.columns` can still choose msgid and msgstr.
    found = (
        {source_lang: source, target_lang: target, "msgid": source, "msgstr": target}
        for source, target in _messages(catalogue, path, reading)
    )
    return pairs.in_wanted_languages(enumerate(found, 1), path, reading)


def _parsed(path: Path, reading: Reading) -> Any:
    import polib

    # Given a string, polib would also end a line at a Unicode separator inside a sentence.
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as plain:
        plain.writelines(text.blocks(path, reading))
        plain.flush()
        try:
            return polib.pofile(plain.name, encoding="utf-8")
        except OSError as error:
            line = "".join(re.findall(r"\(line (\d+)\)", str(error)))
            raise RunError(f"{path}, line {line}, is not valid PO. `msgfmt --check` says more.") from None


def _messages(catalogue: Any, path: Path, reading: Reading) -> Iterator[tuple[str, str]]:
    for entry in catalogue:
        if entry.obsolete or entry.fuzzy:
            reading.dropped["marked as obsolete" if entry.obsolete else "marked as fuzzy"] += 1
        elif not entry.msgid and "Content-Type:" in entry.msgstr:
            raise RunError(f"{path} has two headers, as catalogues joined with cat do. Name their folder instead.")
        elif entry.msgid_plural:
            forms = _plural_forms(catalogue)
            for source, form in zip((entry.msgid, entry.msgid_plural), forms, strict=True):
                yield source, entry.msgstr_plural.get(form, "")
            if further := len(entry.msgstr_plural.keys() - set(forms)):
                reading.dropped["further plural forms"] += further
        else:
            yield entry.msgid, entry.msgstr


def _plural_forms(catalogue: Any) -> tuple[int, int]:
    try:
        form_of = gettext.c2py(catalogue.metadata.get("Plural-Forms", "").partition("plural=")[2].strip("; "))
        return form_of(_SINGULAR), form_of(_PLURAL)
    except (ValueError, ZeroDivisionError):
        return 0, 1
