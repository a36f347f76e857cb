"""How each kind of encoder-decoder model is told which languages to translate between. It imports no torch."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchyard.data_tools import languages
from batchyard.runs import files
from batchyard.spec.errors import RunError
from batchyard.spec.memo import remembered

_MOST_LISTED = 12


@dataclass(frozen=True)
class Kind:
    # The pattern of its language tokens. The group is the language, as the tokenizer's `src_lang` takes it.
    tag: str
    # Whether the source gets its own language's token, and the output is made to open with the target's.
    tags_both: bool = False
    # Whether, where it has no tags, it reads an instruction. It may then be asked for more than translations.
    reads_instructions: bool = False


_NLLB, _T5 = Kind(r"([a-z]{3}_[A-Z][a-z]{3})|__([a-z]{2,3})__", tags_both=True), Kind(r"<2([\w-]+)>", False, True)
# By Transformers' `model_type`. M2M-100 shares NLLB's, and MADLAD-400 is a T5 with tags.
KINDS = {"marian": Kind(r">>([\w-]+)<<"), "m2m_100": _NLLB, "nllb-moe": _NLLB, "t5": _T5, "mt5": _T5, "umt5": _T5}


@dataclass(frozen=True)
class Tagging:
    """How a model is told the languages: by a prefix to the source, or by the tokenizer's and the first token."""

    prefix: str = ""
    src_lang: str | None = None
    first_token: str | None = None

    def __str__(self) -> str:
        return f"{self.src_lang} to {self.first_token}" if self.first_token else repr(self.prefix.strip())


def kind_of(config: Mapping[str, Any]) -> Kind:
    if kind := KINDS.get(name := str(config.get("model_type"))):
        return kind
    raise RunError(f"is an encoder-decoder of the type {name}, and those that translate here are {', '.join(KINDS)}.")


def tags_among(tokens: Iterable[str], kind: Kind) -> dict[str, str]:
    """Return the token of each language."""
    matches = filter(None, map(re.compile(kind.tag).fullmatch, tokens))
    return {match[match.lastindex or 0]: match[0] for match in matches}


@remembered
def saved_tags(folder: Path, kind: Kind) -> dict[str, str]:
    """Find the language tokens in a tokenizer's files. Models differ in which file has them."""
    names = ("vocab", "added_tokens", "special_tokens_map", "tokenizer_config", "tokenizer")
    tokens: list[Any] = [files.read_json(folder / f"{name}.json") for name in names]
    # The list grows as it is read, until it has every nested key and value.
    for item in tokens:
        tokens += [*item, *item.values()] if isinstance(item, dict) else item if isinstance(item, list) else ()
    return tags_among((item for item in tokens if isinstance(item, str)), kind)


def tagging(config: Mapping[str, Any], tags: Mapping[str, str], source: str, target: str) -> Tagging:
    """Return how to tell this model a direction. Raises `RunError` for a language that it has no tag for."""
    kind = kind_of(config)
    if kind.tags_both:
        return Tagging(src_lang=_label(source, tags, "source"), first_token=tags[_label(target, tags, "target")])
    if tags:
        return Tagging(prefix=tags[_label(target, tags, "target")] + " ")
    if kind.reads_instructions:
        names = languages.names_of([source, target], {})
        return Tagging(prefix=f"translate {names[source]} to {names[target]}: ")
    return Tagging()


def _label(language: str, tags: Mapping[str, str], side: str) -> str:
    fitting = [language] if language in tags else languages.labels_for(language, tags)
    if len(fitting) > 1:
        fitting = [one for one in fitting if languages.script_of(one) == languages.script_of(language)] or fitting
        # Prefer the plainer tag: `zho` to `zho_Hans`.
        shortest = min(map(len, fitting))
        fitting = [one for one in fitting if len(one) == shortest]
    if len(fitting) == 1:
        return fitting[0]
    known = fitting or sorted(tags, key=lambda one: (one[:2] != language[:2], one))
    listed = ", ".join(known[:_MOST_LISTED]) + ", …" * (len(known) > _MOST_LISTED)
    found = "several tags" if fitting else "no tag"
    raise RunError(f"has {found} for {language}. Set data.{side}_lang to one of its own: {listed or 'it has none'}.")
