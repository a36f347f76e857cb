"""Find the language that a tag, a column or a file name means, with its name and script, through langcodes."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

# Imported on first use: it takes tens of milliseconds, and some specs have no languages.
if TYPE_CHECKING:
    from langcodes import Language

# A language, perhaps with a word for what the column holds, or with a remark as in "English (UK)" and `sr@latin`.
_LABEL = re.compile(r"(?:(?:text|sentence)[-_ ])?(.+?)(?:[-_ ](?:text|sentence))?(?: ?[(@](.*?)\)?)?")
_TAG = re.compile(r"[a-z]{2,3}(?:[-_ ][a-z]{4})?(?:[-_](?:[a-z]{2}|\d{3}))?((?:[-_]\w{4,8})*)(?:-x-.+)?", re.ASCII)
_LONGEST_LABEL = 60
# As the name of a column or a file these seldom mean Indonesian, Tongan, Tsonga, Sardinian and so on.
ORDINARY_WORDS = frozenset({"id", "in", "to", "ts", "src", "tgt", "trg", "label"})
# Corpora use either code of each pair for the same text.
_SAME_CODES, _SAME_SCRIPTS = {"nb": "no"}, {"Hang": "Kore"}
# langcodes takes these for Serbian, Persian and Akan, and corpora have them side by side.
_KEPT_APART = {"cnr": "cnr", "hbs": "sh", "sh": "sh", "prs": "prs", "tw": "tw", "twi": "tw"}


@functools.lru_cache(maxsize=1024)
def language_of(label: str) -> Language | None:
    """Parse a tag or a language's name, with any script and region that it gives."""
    if len(label := label.strip().casefold()) > _LONGEST_LABEL or not (match := _LABEL.fullmatch(label)):
        return None
    word, remark = match.groups()
    language = _from_tag(word) or _from_name(word)
    if language and remark:
        return language.update_dict(_subtags_in(remark))
    return language


def code_of(label: str) -> str:
    """Return `hr` for `HR`, `hr-HR`, `hrv_Latn`, `Croatian` and `text_hr`, and an unknown label in lower case."""
    language = None if _is_ordinary(label) else language_of(label)
    return _code(language) if language else label.strip().casefold()


def script_of(tag: str) -> str:
    """Return the script that a tag names, or else its language's usual one, such as `Cyrl`. Empty if unknown."""
    return (_filled_in(language).script or "") if (language := language_of(tag)) else ""


def labels_for(tag: str, labels: Iterable[str]) -> list[str]:
    """Return the labels that best fit a tag: those of its language that name no other script or region."""
    if not (wanted := language_of(tag)):
        return [label for label in labels if _word_of(label) == _word_of(tag)]
    ranks = {}
    for label in labels:
        if not _is_ordinary(label) and (found := language_of(label)) and _fits(found, wanted):
            given = (wanted.script and found.script, wanted.territory and found.territory)
            # `no` may also number the rows.
            ranks[label] = (sum(map(bool, given)), _word_of(label) != "no")
    return [label for label, rank in ranks.items() if rank == max(ranks.values())]


def names_of(tags: Sequence[str], given: Mapping[str, str]) -> dict[str, str]:
    """Return what a prompt calls each tag: the name `given` for any spelling of it, or else its English name."""
    names = {tag: _name(tag) for tag in tags if tag not in given}
    # Translating from one form of a language into another takes more than its name.
    alike = [tag for tag in names if [*names.values()].count(names[tag]) > 1]
    for tag in names:
        known = (name for other, name in given.items() if other not in tags and _name(other) == _name(tag))
        names[tag] = _name(tag, in_full=True) if tag in alike else next(known, names[tag])
    return {tag: given.get(tag) or names[tag] for tag in tags}


def _name(tag: str, *, in_full: bool = False) -> str:
    """Return the English name of a tag's language, with its script if that is not the usual one."""
    if not (language := language_of(tag)) or language.language_name().startswith("Unknown language"):
        return tag
    bare = language.make(language.language)
    if in_full:
        return language.display_name()
    if (script := _written_in(language)) and script != _written_in(_filled_in(bare)):
        return bare.update_dict({"script": script}).display_name()
    return bare.display_name()


def _word_of(label: str) -> str:
    return match[1] if (match := _LABEL.fullmatch(label := label.strip().casefold()[:_LONGEST_LABEL])) else label


def _is_ordinary(label: str) -> bool:
    """Return whether a label only looks like a language tag, as `id`, `sentence_id`, `src_en` and `en_id` do."""
    parts = re.split("[-_ ]", _word_of(label))
    if parts[0] == "id":
        return parts[1:] not in (["id"], ["latn"], ["latn", "id"])
    return parts[0] in ORDINARY_WORDS or (parts[-1] == "id" and not label.strip().endswith("-ID"))


def _code(language: Language) -> str:
    return _SAME_CODES.get(str(language.language), str(language.language))


def _filled_in(language: Language) -> Language:
    """Add the likeliest script and region. The tag is parsed again, since `_KEPT_APART` codes have none."""
    return language.get(language.to_tag()).maximize()


def _written_in(language: Language) -> str | None:
    # Chinese is mostly tagged by a region that stands for a script.
    script = language.maximize().script if language.language == "zh" and language.territory else language.script
    return _SAME_SCRIPTS.get(script or "", script)


def _fits(one: Language, other: Language) -> bool:
    from langcodes.language_distance import LATIN_AMERICA

    scripts, regions = {_written_in(one), _written_in(other)} - {None}, {one.territory, other.territory} - {None}
    is_within = "419" in regions and regions <= LATIN_AMERICA
    return _code(one) == _code(other) and len(scripts) < 2 and (len(regions) < 2 or is_within)


def _from_tag(word: str) -> Language | None:
    from langcodes import Language, LanguageTagError

    if not (match := _TAG.fullmatch(word)):
        return None
    # Or `hr_score` would be a variant of Croatian.
    if match[1] and not _variants().issuperset(re.split("[-_]", match[1][1:])):
        return None
    try:
        # mBART writes XX for no region.
        language = Language.get(word.replace(" ", "-").replace("_", "-").removesuffix("-xx"))
    except LanguageTagError:
        return None
    if not (language.language and language.is_valid()):
        return None
    own_code = _KEPT_APART.get(re.split("[-_ ]", word)[0])
    return language.update_dict({"language": own_code}) if own_code else language.prefer_macrolanguage()


def _from_name(word: str) -> Language | None:
    """Look up a language by its name in any language. A script or region may follow, as in "Serbian Latin"."""
    if word.isascii() and len(word) < 4:
        return None
    if tags := [tag for spoken in ("en", "und") if (tag := _code_named(word, "language", spoken))]:
        # The better known has the shorter code: Malti is Maltese, and in English also a language of India.
        return _from_tag(min(tags, key=lambda tag: len(tag.partition("-")[0])).casefold())
    name, *rest = re.split("[-_ ]", word)
    if rest and all(map(_subtags_in, rest)) and (language := _from_name(name)):
        return language.update_dict(_subtags_in(",".join(rest)))
    return None


def _subtags_in(remark: str) -> dict[str, str]:
    """Return the script and the region in a remark such as "Cyrillic", "Brazil" or "Latin, RS"."""
    found: dict[str, Any] = {}
    for part in map(str.strip, remark.split(",")):
        code = _code_named(part, "script") or _code_named(part, "territory") or part
        if language := _from_tag(f"en-{code.casefold()}"):
            found |= language.to_dict()
    return {name: found[name] for name in ("script", "territory") if name in found}


def _code_named(name: str, kind: str, spoken: str = "en") -> str | None:
    """Look up a whole name in the language `spoken`, or with `und` in any. `find` would take "English notes" too."""
    from language_data.names import normalize_name

    codes = _names(kind, spoken).get(normalize_name(name.replace("_", " ")))
    return codes[0].decode() if codes else None


@functools.cache
def _names(kind: str, spoken: str) -> Any:
    from language_data.names import load_trie
    from language_data.util import data_filename

    return load_trie(data_filename(f"trie/{spoken}/name_to_{kind}.marisa"))


@functools.cache
def _variants() -> frozenset[str]:
    from langcodes.registry_parser import parse_registry

    return frozenset(entry["Subtag"] for entry in parse_registry() if entry["Type"] == "variant")
