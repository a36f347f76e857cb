"""The language table of format 1, by which its runs keep their columns and prompts. Never change this."""

import functools
import re
from collections.abc import Iterable

# By ISO 639-1 code: the English name, then ISO 639-3 codes and other names.
_LANGUAGES = {
    "bg": "Bulgarian bul български", "bs": "Bosnian bos bosanski", "ca": "Catalan cat català",
    "cs": "Czech ces čeština", "da": "Danish dan dansk", "de": "German deu ger deutsch njemački",
    "el": "Greek ell ελληνικά", "en": "English eng engleski englisch", "es": "Spanish spa español",
    "et": "Estonian est eesti", "eu": "Basque eus euskara", "fi": "Finnish fin suomi", "fr": "French fra français",
    "ga": "Irish gle gaeilge", "gl": "Galician glg galego", "hr": "Croatian hrv hrvatski",
    "hu": "Hungarian hun magyar", "is": "Icelandic isl íslenska", "it": "Italian ita italiano",
    "lt": "Lithuanian lit lietuvių", "lv": "Latvian lav lvs latviešu", "mk": "Macedonian mkd македонски",
    "mt": "Maltese mlt malti", "nl": "Dutch nld nederlands", "no": "Norwegian nor nb nob norsk",
    "pl": "Polish pol polski", "pt": "Portuguese por português", "ro": "Romanian ron română",
    "ru": "Russian rus русский", "sk": "Slovak slk slovenčina", "sl": "Slovene slv slovenian slovenščina",
    "sq": "Albanian sqi als shqip", "sr": "Serbian srp srpski", "sv": "Swedish swe svenska",
    "tr": "Turkish tur türkçe", "uk": "Ukrainian ukr українська",
}  # fmt: skip
_CODES = {name: code for code, names in _LANGUAGES.items() for name in names.casefold().split()}
# A language, with a script or a region after it, and perhaps a word for what the column holds.
_LABEL = re.compile(
    r"(?:(?:text|sentence)[-_ ])?([^\W_]+)"
    r"(?:[-_ ](?:latn|cyrl|grek))?(?:[-_](?!id$)[a-z]{2})?(?:[-_ ](?:text|sentence)| \(.*\))?"
)


@functools.lru_cache(maxsize=1024)
def code_of(label: str) -> str:
    """Return `hr` for `HR`, `hr-HR`, `hrv_Latn`, `Croatian` and `text_hr`, and an unknown label in lower case."""
    label = label.strip().casefold()
    word = match[1] if (match := _LABEL.fullmatch(label)) else label
    return _CODES.get(word, word)


def labels_for(tag: str, labels: Iterable[str]) -> list[str]:
    """Return the labels that name the tag's language, in any script or region."""
    return [label for label in labels if code_of(label) == code_of(tag)]


def name_of(tag: str) -> str:
    """Return the English name of a language in the table, and any other tag as it is."""
    return _LANGUAGES[code].split()[0] if (code := code_of(tag)) in _LANGUAGES else tag
