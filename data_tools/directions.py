"""Refuse pairs that clearly do not go from the spec's source language into its target language."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchyard.data_tools import inputs, languages
from batchyard.data_tools.readers import Reading, read_examples, text
from batchyard.data_tools.scripts import share_of
from batchyard.spec.errors import Problem, RunError

_SAMPLE_PAIRS, _SAMPLE_CHARACTERS, _LEAST_PAIRS = 1000, 200, 2
_NUMBER = re.compile(r"\S*\d\S*")
Pair = tuple[str, str]


def check_direction(key: str, reading: Reading) -> Iterator[Problem]:
    """Check the direction of one source of pairs, by its files' names and its first sentences."""
    source, tags = reading.source, (reading.data.source_lang, reading.data.target_lang)
    where, pairs = " and ".join(source.inputs), _first_pairs(reading)
    sides = [" ".join(pair[side] for pair in pairs) for side in (0, 1)]
    swap = f"Swap the two {'columns' if source.path else 'files'}, or data.source_lang and data.target_lang."
    name_them = "Set data.source_lang and data.target_lang to the data's languages."
    names = _differing_words(*source.inputs) if len(source.inputs) == 2 else ([], [])

    def problem(reason: str, fix: str) -> Problem:
        return Problem(key, None, reason, fix, check="languages")

    if pairs and not source.path and len({Path(name).resolve() for name in source.inputs}) == 1:
        yield problem(f"{source.source} is the same file on both sides", "Name its translation as the target.")
    elif _are_copies(pairs):
        yield problem(f"both sides of {where} have the same text", "Name its translation as the target.")
    elif _names_say(names, tags[::-1]) and not _names_say(names, tags):
        yield problem(f"the names {where} say {tags[1]} to {tags[0]}, and the spec {tags[0]} to {tags[1]}", swap)
    elif others := _other_languages(names, tags):
        yield problem(f"the names {where} say {' to '.join(others)}, and the spec {' to '.join(tags)}", name_them)
    elif _are_swapped(sides, scripts := [languages.script_of(tag) for tag in tags]):
        found = f"{tags[0]} is in the script of {tags[1]} ({scripts[1]}), and {tags[1]} in that of {tags[0]}"
        yield problem(f"in {where}, {found}", swap)
    elif source.path and (tag := _numbering(pairs, tags)):
        yield problem(f"in {where}, the column {tag} numbers the rows", "Name the columns with text as data.columns.")
    else:
        for tag, side in zip(tags, sides, strict=True):
            if script := _missing_script(tag, side):
                reason = f"in {where}, the {tag} side is not written in its script ({script})"
                yield Problem(key, None, reason, name_them, "languages", "warning")


def _first_pairs(reading: Reading) -> list[Pair]:
    """Read a source's first pairs, without counting aligned files' lines or ranking for `data.top`."""
    reading = dataclasses.replace(reading, source=reading.source.model_copy(update={"top": None}))
    if reading.source.path:
        rows: Iterator[Sequence[str]] = ((example.source, example.target) for example in read_examples(reading))
    else:
        files = (inputs.file_of(name, reading.root) for name in reading.source.inputs)
        rows = zip(*(text.lines(file, reading) for file in files), strict=False)
    try:
        cut = [[side.strip()[:_SAMPLE_CHARACTERS] for side in row] for row in itertools.islice(rows, _SAMPLE_PAIRS)]
    except RunError:
        # The check that reads the data reports this.
        return []
    return [(source, target) for source, target in cut if source and target]


def _are_copies(pairs: Sequence[Pair]) -> bool:
    # A sorted corpus may open with numbers and names, which are their own translations.
    sentences = [pair for pair in pairs if " " in pair[0] or not pair[0].isascii()]
    return len(sentences) >= _LEAST_PAIRS and all(source == target for source, target in pairs)


def _differing_words(*paths: str) -> tuple[list[str], list[str]]:
    """Return the words that each of two paths has and the other lacks, such as the last of `corpus.en-hr.en`.

    A word that is a suffix keeps its dot.
    """
    source, target = (
        Counter([*re.findall(r"\.?[^./]+", path), *re.findall(r"[^\W_]+", path)]) for path in map(str.lower, paths)
    )
    return list(source - target), list(target - source)


def _names_say(names: Sequence[list[str]], tags: Sequence[str]) -> bool:
    return all(
        languages.labels_for(tag, [word.lstrip(".") for word in words]) for words, tag in zip(names, tags, strict=True)
    )


def _other_languages(names: Sequence[list[str]], tags: Sequence[str]) -> list[str]:
    """Return the languages that both files' suffixes name, if they are not the spec's."""
    found = []
    for words, tag in zip(names, tags, strict=True):
        suffixes = [word[1:] for word in words if word.startswith(".") and word[1:] not in languages.ORDINARY_WORDS]
        # Almost any three letters are some language's code, so only languages with a two-letter code count.
        codes = [word for word in suffixes if languages.language_of(word) and len(languages.code_of(word)) == 2]
        if not (codes and (wanted := languages.language_of(tag))):
            return []
        # Many name a file by the country, as in `.se` for Swedish.
        is_country = str(wanted.maximize().territory).lower() in codes
        found.append(tag if is_country or _names_say([words], [tag]) else codes[0])
    return found if found != list(tags) else []


def _are_swapped(sides: Sequence[str], scripts: Sequence[str]) -> bool:
    own, other = ([*map(share_of, order, sides)] for order in (scripts, scripts[::-1]))
    gains = [theirs - ours for ours, theirs in zip(own, other, strict=True)]
    # One side may gain nothing, since Chinese also passes for Japanese.
    return min(other) > 0.5 and min(gains) >= 0 and max(gains) > 0.3


def _numbering(pairs: Sequence[Pair], tags: Sequence[str]) -> str | None:
    """Return the language, if any, for which a column `id` or `no` that numbers the rows was mistaken."""
    for side, tag in enumerate(tags):
        if languages.code_of(tag) in ("id", "no") and pairs and all(_NUMBER.fullmatch(pair[side]) for pair in pairs):
            return tag
    return None


def _missing_script(tag: str, side: str) -> str | None:
    """Return the script that a tag names, or its language's only one, if hardly any of the text is in it."""
    script = language.assume_script().script if (language := languages.language_of(tag)) else None
    return script if script and sum(map(str.isalpha, side)) >= 20 and share_of(script, side) < 0.05 else None
