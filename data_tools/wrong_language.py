"""Find the outputs that are in another language than the one that was asked for, with py3langid."""

import functools
import importlib.metadata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import regex

from batchyard.data_tools import languages, scripts

# Languages that one sentence does not tell apart: a quarter of Croatian news sentences pass for Bosnian or Serbian.
_ALIKE = (
    {"hr", "bs", "sr"}, {"ms", "id"}, {"no", "nn"}, {"zh", "yue", "wuu"}, {"ar", "ary", "arz"}, {"en", "pcm"},
    {"he", "hbo"}, {"el", "grc"},
)  # fmt: skip
_LABELS = {"nb": "no", "fil": "tl", "cnr": "sr", "sh": "hr"}
# An output is wrong where another language is this many times likelier. Short ones fit many.
_ODDS = 4
# Names and terms in Latin letters may fill much of a sentence in another script.
_LEAST_SCRIPT_SHARE = 0.1
_SAMPLE_SENTENCES = 200
_NO_LANGUAGE = "zxx"


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def label_of(language: str) -> str | None:
    """Return the library's name for a language, or None for one that it does not know."""
    code = languages.code_of(language)
    known = {languages.code_of(label): label for label in _identifier().labels}
    return _LABELS.get(code) or (code if code in known.values() else known.get(code))


def language_of(sentences: Sequence[str]) -> str:
    """Return the language that most of these sentences are in, with their script."""
    sample = sentences[:: len(sentences) // _SAMPLE_SENTENCES + 1]
    label = Counter(_identifier().classify(sentence)[0] for sentence in sample).most_common(1)[0][0]
    written = (languages.script_of(label), "Latn", "Cyrl", "Arab")
    script = max(written, key=lambda script: scripts.share_of(script, " ".join(sample)))
    return label if script == written[0] else f"{label}-{script}"


def is_wrong(text: str, language: str) -> bool:
    """Return whether an output is in another language than `language`. One with no letters is never wrong."""
    if not regex.search(r"\p{Letter}", text):
        return False
    label, script = _wanted(language)
    if script and scripts.share_of(script, text) < _LEAST_SCRIPT_SHARE:
        return True
    alike = next((group for group in _ALIKE if label in group), {label})
    chances = _identifier().rank(text)
    right = sum(chance for name, chance in chances if name in alike)
    return max(chance for name, chance in chances if name not in {*alike, _NO_LANGUAGE}) > _ODDS * right


@functools.cache
def _wanted(language: str) -> tuple[str | None, str]:
    """Return a language's label and script. Serbian and Uzbek have two scripts, so none unless the tag names one."""
    label, parsed = label_of(language), languages.language_of(language)
    has_two = label in ("sr", "uz") and not (parsed and parsed.script)
    return label, "" if has_two else languages.script_of(language)


def signature(wanted: Sequence[str]) -> str:
    return f"lang:{'+'.join(sorted(set(wanted)))}|py3langid:{importlib.metadata.version('py3langid')}"
